//! Keeps the user's code out from under our locks.
//!
//! Each thread counts the locks that it holds. A `Drop` or a log event that falls due under one is
//! queued, and runs when the thread has left the last of them.

use std::{
    cell::{Cell, RefCell},
    marker::PhantomData,
    mem::{self, ManuallyDrop},
    panic::{AssertUnwindSafe, catch_unwind},
};

/// Added to the count while calls are queued, so that unlocking makes one comparison.
const QUEUED: u32 = 1 << 31;

type Calls = Vec<Box<dyn FnOnce()>>;

// Neither has a destructor, so both still work in other destructors and while the process exits.
thread_local! {
    static LOCKS: Cell<u32> = const { Cell::new(0) };
    static QUEUE: RefCell<ManuallyDrop<Calls>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// While one lives, [`until_unlocked`] queues its calls.
pub(crate) struct Section(PhantomData<*const ()>);

impl Section {
    #[inline]
    pub fn enter() -> Self {
        LOCKS.set(LOCKS.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for Section {
    #[inline]
    fn drop(&mut self) {
        LOCKS.set(LOCKS.get() - 1);
        if LOCKS.get() == QUEUED {
            run_queued();
        }
    }
}

#[cold]
fn run_queued() {
    LOCKS.set(0);
    QUEUE.with_borrow_mut(|queue| mem::take(&mut **queue)).into_iter().for_each(contain);
}

/// Whether this thread holds a lock of ours.
pub(crate) fn is_locked() -> bool {
    LOCKS.get() != 0
}

/// Runs `call` now if this thread holds no lock. Otherwise it runs after the last lock is left,
/// [contained](contain), as the caller by then is likely to be another operation.
pub(crate) fn until_unlocked(call: impl FnOnce() + 'static) {
    if !is_locked() {
        return call();
    }
    QUEUE.with_borrow_mut(|queue| queue.push(Box::new(call)));
    LOCKS.set(LOCKS.get() | QUEUED);
}

/// Runs the user's code, and stops its panic here. The panic hook has reported it by then.
pub(crate) fn contain(call: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(call)) {
        // The payload is the user's too.
        mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::rc::Rc;

    #[test]
    fn calls_wait_for_the_outermost_lock_and_survive_each_other() {
        let order = Rc::new(RefCell::new(Vec::new()));
        let (outer, inner) = (Section::enter(), Section::enter());
        for serial in 0..3 {
            let order = order.clone();
            until_unlocked(move || {
                order.borrow_mut().push((serial, is_locked()));
                std::panic::resume_unwind(Box::new(()));
            });
        }
        drop(inner);
        assert!(order.borrow().is_empty());
        drop(outer);
        assert_eq!(*order.borrow(), [(0, false), (1, false), (2, false)]);
    }
}
