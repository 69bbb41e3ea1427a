//! The locks and atomics that the crate uses, so that loom can stand in for them.

// This mutex is std's without poisoning, so one task's panic does not take the poller from others.
#[cfg(not(verbline_loom))]
pub(crate) use {
    rustix_futex_sync::{Mutex, MutexGuard},
    std::sync::atomic,
};

#[cfg(verbline_loom)]
pub(crate) use loom::sync::{MutexGuard, atomic};

#[cfg(verbline_loom)]
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(verbline_loom)]
impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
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

/// Tells the compiler to lay out the branch that calls it as the rare one.
#[cold]
#[inline(always)]
pub(crate) fn unlikely() {}
