//! What memory needs from the poller above it: buffers come back only as completions are polled.

use crate::{
    fabric::Selector,
    sync::atomic::{AtomicBool, Ordering, fence},
};
use std::{
    sync::Arc,
    task::{Context, Poll},
};

/// A waiting future's place in its poller, which it must give back.
#[derive(Debug, Default)]
pub(crate) struct Ticket(pub Option<u32>);

/// When a wait for memory is worth another attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Until {
    /// The [`Notice`] is raised.
    Noticed,
    /// A moment has passed, as nothing announces the change.
    Later,
}

pub(crate) trait Progress: Send + Sync {
    /// Drives the poller until `attempt` succeeds.
    fn poll_attempt(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        until: Until,
        attempt: &mut dyn FnMut() -> bool,
    ) -> Poll<()>;

    fn abandon(&self, ticket: &mut Ticket);

    /// Calls `chore` now and then until it returns true.
    fn finish_later(&self, chore: Box<dyn FnMut() -> bool + Send>);
}

impl dyn Progress {
    pub(super) async fn wait<T>(&self, until: Until, mut attempt: impl FnMut() -> Option<T>) -> T {
        struct Waiting<'a>(&'a dyn Progress, Ticket);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.abandon(&mut self.1);
            }
        }

        let mut waiting = Waiting(self, Ticket::default());
        std::future::poll_fn(|cx| {
            let mut outcome = None;
            let _ = self.poll_attempt(cx, &mut waiting.1, until, &mut || {
                outcome = attempt();
                outcome.is_some()
            });
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Tells a poller, from any thread and with no lock, that something outside it has changed.
///
/// Either the raiser sees that the poller is asleep and rings, or the poller, which looks once more
/// after saying that it sleeps, sees the notice.
pub(crate) struct Notice {
    raised: AtomicBool,
    asleep: AtomicBool,
    selector: Arc<Selector>,
}

impl Notice {
    pub fn new(selector: Arc<Selector>) -> Self {
        Self { raised: AtomicBool::new(false), asleep: AtomicBool::new(false), selector }
    }

    pub fn raise(&self) {
        self.raised.swap(true, Ordering::Release);
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) {
            self.selector.ring();
        }
    }

    #[inline]
    pub fn take(&self) -> bool {
        self.raised.load(Ordering::Relaxed) && self.raised.swap(false, Ordering::Acquire)
    }

    pub fn fall_asleep(&self) {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn wake_up(&self) {
        self.asleep.store(false, Ordering::Relaxed);
    }
}
