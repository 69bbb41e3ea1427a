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

/// A ticket that gives itself back.
pub(super) struct Patience<'a>(&'a Arc<dyn Progress>, Ticket);

impl<'a> Patience<'a> {
    #[inline]
    pub fn new(progress: &'a Arc<dyn Progress>) -> Self {
        Self(progress, Ticket::default())
    }

    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        until: Until,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Poll<T> {
        let mut outcome = None;
        let _ = self.0.poll_attempt(cx, &mut self.1, until, &mut || {
            outcome = attempt();
            outcome.is_some()
        });
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    pub async fn wait<T>(mut self, until: Until, mut attempt: impl FnMut() -> Option<T>) -> T {
        std::future::poll_fn(|cx| self.poll(cx, until, &mut attempt)).await
    }
}

impl Drop for Patience<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.1.0.is_some() {
            self.0.abandon(&mut self.1);
        }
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
    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn take(&self) -> bool {
        self.is_raised() && self.raised.swap(false, Ordering::Acquire)
    }

    pub fn fall_asleep(&self) {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn wake_up(&self) {
        self.asleep.store(false, Ordering::Relaxed);
    }
}
