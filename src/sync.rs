//! The locks and atomics that the crate uses, so that loom can stand in for them.

#[cfg(verbline_loom)]
use loom::sync as imp;
#[cfg(not(verbline_loom))]
use std::sync as imp;

pub(crate) use imp::{MutexGuard, atomic};

/// A mutex that outlives a panic: one failed task must not take the poller from the others.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(imp::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
