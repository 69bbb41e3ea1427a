//! Calls that can block, such as resolving a name or a neighbour, run off the executor.

use crate::{buffers::Wakeup, reactor::MustRun, sync::Mutex};
use std::sync::Arc;

/// The result of a job, once it has run. Dropping this discards the result, and a job that
/// has not begun: a peer could else queue up slow calls faster than they run.
pub(crate) struct Offloaded<T>(Arc<Mutex<Option<T>>>);

impl<T: Send + 'static> Offloaded<T> {
    pub(super) fn done(value: T) -> Self {
        Self(Arc::new(Mutex::new(Some(value))))
    }

    /// Also gives the job to run, which raises `wakeup` at its end.
    pub(super) fn new(
        job: impl FnOnce() -> T + Send + 'static,
        wakeup: Arc<Wakeup>,
    ) -> (Self, MustRun) {
        let result = Arc::new(Mutex::new(None));
        let slot = Arc::downgrade(&result);
        let job = move || {
            let Some(slot) = slot.upgrade() else { return };
            let value = job();
            *slot.lock() = Some(value);
            drop(slot);
            wakeup.raise();
        };
        (Self(result), MustRun(Some(Box::new(job))))
    }

    pub(super) fn take(&self) -> Option<T> {
        self.0.lock().take()
    }
}
