use crate::sync::atomic::{AtomicBool, Ordering};
use std::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
};

/// A lock for a few instructions' work. Unlocking is a plain store, which halves the atomic
/// operations of a mutex and keeps a buffer as cheap as a `Vec`.
pub(super) struct BriefLock<T> {
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the flag lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for BriefLock<T> {}

pub(super) struct BriefGuard<'a, T>(&'a BriefLock<T>);

impl<T> BriefLock<T> {
    pub fn new(value: T) -> Self {
        Self { locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> BriefGuard<'_, T> {
        if !self.acquire() {
            self.wait_for_holder();
        }
        BriefGuard(self)
    }

    #[inline]
    pub fn try_lock(&self) -> Option<BriefGuard<'_, T>> {
        self.acquire().then(|| BriefGuard(self))
    }

    #[inline]
    fn acquire(&self) -> bool {
        self.locked.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    fn wait_for_holder(&self) {
        let mut tries = 0u32;
        while self.locked.load(Ordering::Relaxed) || !self.acquire() {
            crate::sync::back_off(tries);
            tries = tries.saturating_add(1);
        }
    }
}

impl<T> Deref for BriefGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for BriefGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for BriefGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.locked.store(false, Ordering::Release);
    }
}
