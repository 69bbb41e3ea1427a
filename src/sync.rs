//! The locks and atomics that the crate uses, so that loom can stand in for them.

use crate::defer::Section;
use std::ops::{Deref, DerefMut};

#[cfg(not(verbline_loom))]
use rustix_futex_sync as raw;
#[cfg(not(verbline_loom))]
pub(crate) use std::sync::atomic;

#[cfg(verbline_loom)]
use loom::sync as raw;
#[cfg(verbline_loom)]
pub(crate) use loom::sync::atomic;

/// A mutex without poisoning, under which [none of the user's code runs](crate::defer).
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(raw::Mutex<T>);

pub(crate) struct MutexGuard<'a, T> {
    // In this order: the deferred calls run after the unlock.
    guard: raw::MutexGuard<'a, T>,
    _section: Section,
}

impl<T> Mutex<T> {
    #[cfg(not(verbline_loom))]
    pub const fn new(value: T) -> Self {
        Self(raw::Mutex::new(value))
    }

    #[cfg(verbline_loom)]
    pub fn new(value: T) -> Self {
        Self(raw::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let guard = self.0.lock();
        #[cfg(verbline_loom)]
        let guard = guard.unwrap_or_else(std::sync::PoisonError::into_inner);
        MutexGuard { guard, _section: Section::enter() }
    }

    #[cfg(not(verbline_loom))]
    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().map(|guard| MutexGuard { guard, _section: Section::enter() })
    }

    #[cfg(verbline_loom)]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(self.lock())
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// Pauses between tries at a brief lock. In the end it sleeps, so that a holder of lower priority
/// on the same core gets to run.
pub(crate) fn back_off(tries: u32) {
    match tries {
        #[cfg(verbline_loom)]
        0.. => loom::thread::yield_now(),
        #[cfg(not(verbline_loom))]
        0..100 => std::hint::spin_loop(),
        #[cfg(not(verbline_loom))]
        100..110 => std::thread::yield_now(),
        #[cfg(not(verbline_loom))]
        110.. => std::thread::sleep(std::time::Duration::from_micros(20)),
    }
}

/// The process in which something was made. A forked child shares its parent's queues and rings,
/// and may have copied a held lock, so what it drops must touch none of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

static FORKS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);

impl Process {
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, atomic::Ordering::Relaxed);
        }
        static WATCH: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only adds to an atomic, which is safe in a child after `fork`.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Self(FORKS.load(atomic::Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(atomic::Ordering::Relaxed)
    }
}

/// A static that starts anew in a forked child, which may have copied a lock while it was held.
pub(crate) struct PerProcess<T>(std::sync::atomic::AtomicPtr<(Process, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(std::sync::atomic::AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&'static self) -> &'static T {
        use std::sync::atomic::Ordering::{AcqRel, Acquire};
        loop {
            let known = self.0.load(Acquire);
            // SAFETY: it is null, or was leaked below.
            match unsafe { known.as_ref() } {
                Some((process, value)) if process.is_current() => return value,
                _ => {
                    let new = Box::into_raw(Box::new((Process::current(), T::default())));
                    _ = self.0.compare_exchange(known, new, AcqRel, Acquire);
                }
            }
        }
    }
}

/// Assigns to a `slot` that is empty, and would leak an old value. A plain assignment looks for something
/// to drop first, and so keeps the new value in memory meanwhile.
#[inline(always)]
pub(crate) fn fill<T>(slot: &mut Option<T>, value: Option<T>) {
    debug_assert!(slot.is_none());
    std::mem::forget(std::mem::replace(slot, value));
}

/// Tells the compiler to lay out the branch that calls it as the rare one.
#[cold]
#[inline(always)]
pub(crate) fn unlikely() {}
