//! Calls that can block, such as resolving a name or a neighbour, run off the executor.

use super::Engine;
use crate::{reactor::MustRun, sync::Mutex};
use std::sync::Arc;

/// The result of a job, once it has run. Dropping this discards the result, and a job that
/// has not begun: a peer could else queue up slow calls faster than they run.
pub(crate) struct Offloaded<T>(Arc<Mutex<Option<T>>>);

impl<T> Offloaded<T> {
    pub(super) fn done(value: T) -> Self {
        Self(Arc::new(Mutex::new(Some(value))))
    }

    pub(super) fn take(&self) -> Option<T> {
        self.0.lock().take()
    }
}

impl Engine {
    /// Has `job` run after the lock is left. Its end raises the notice.
    pub fn offload<T: Send + 'static>(
        &mut self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Offloaded<T> {
        let result = Arc::new(Mutex::new(None));
        let (slot, notice) = (Arc::downgrade(&result), self.notice.clone());
        self.jobs.push(MustRun(Some(Box::new(move || {
            let Some(slot) = slot.upgrade() else { return };
            let value = job();
            *slot.lock() = Some(value);
            drop(slot);
            notice.raise();
        }))));
        self.waiters.chores_due = true;
        Offloaded(result)
    }

    /// A job's result. If it has none yet, the future that is parking waits for it; an agent asks
    /// for that with [`Self::wake_agent_on_notice`].
    pub fn take_offloaded<T>(&mut self, job: &Offloaded<T>) -> Option<T> {
        self.enlist_for_notice();
        job.take()
    }

    /// Wakes the future that is parking when memory comes back to a spent pool, or a job is done.
    pub fn enlist_for_notice(&mut self) {
        self.waiters.enlist(&mut self.notice_waiters);
    }
}
