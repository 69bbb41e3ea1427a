//! What the reactor is asked to wait for, so that no wake-up depends on any one future.
//!
//! An armed poller has it wait for the descriptor. One that is awake has it wait for a short time
//! instead: if no future has turned the poller by then, the reactor's waker does, and arms it.

use crate::{
    defer::contain,
    fabric::Selector,
    reactor::{MustRun, ProgressThread, Reactor},
};
use std::{
    io,
    os::fd::AsFd,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

/// How long an awake poller may go unturned. It doubles while futures keep turning it, so that the
/// reactor seldom interrupts a busy core.
const LEAST_PATIENCE: Duration = Duration::from_millis(1);
const MOST_PATIENCE: Duration = Duration::from_millis(4);

/// A reactor is the user's code, so every call into it is [contained](contain).
pub(super) struct Watcher {
    reactor: Box<dyn Reactor>,
    /// The user's reactor has failed, and this one is ours.
    is_fallback: bool,
    waker: Waker,
    /// The deadline that the reactor has. It is only ever brought forward, as moving it costs a
    /// system call and an early wake-up does no harm.
    deadline: Option<Instant>,
    patience: Duration,
    turns_seen: u32,
}

impl Watcher {
    pub fn new(reactor: Box<dyn Reactor>, waker: Waker) -> Self {
        let patience = LEAST_PATIENCE;
        Self { reactor, is_fallback: false, waker, deadline: None, patience, turns_seen: 0 }
    }

    pub fn poll(&mut self, armed: bool, deadline: Option<Instant>) -> Poll<io::Result<()>> {
        let wanted = if armed { deadline } else { Some(Instant::now() + self.patience) };
        self.deadline = self.deadline.into_iter().chain(wanted).min();
        let (mut outcome, cx) = (None, &mut Context::from_waker(&self.waker));
        contain(|| outcome = Some(self.reactor.poll_wait(cx, armed, self.deadline)));
        let outcome = outcome.unwrap_or_else(|| Poll::Ready(Err(io::Error::other("it panicked"))));
        if outcome.is_ready() {
            self.deadline.take_if(|deadline| *deadline <= Instant::now());
        }
        outcome
    }

    pub fn offload(&mut self, job: MustRun) {
        contain(|| self.reactor.offload(Box::new(move || drop(job))));
    }

    /// Whether futures have turned the poller since this was last asked.
    pub fn is_driven(&mut self, turns: u32) -> bool {
        let driven = std::mem::replace(&mut self.turns_seen, turns) != turns;
        self.patience = if driven { MOST_PATIENCE.min(self.patience * 2) } else { LEAST_PATIENCE };
        driven
    }

    /// Replaces a reactor that has failed, as when its runtime is shut down. Says whether it could.
    #[cold]
    pub fn fall_back(&mut self, selector: &Selector) -> bool {
        let mut thread = ProgressThread::new();
        let attach = |descriptor| thread.attach(descriptor);
        let works = !std::mem::replace(&mut self.is_fallback, true)
            && selector.as_fd().try_clone_to_owned().and_then(attach).is_ok();
        if works {
            let failed = std::mem::replace(&mut self.reactor, Box::new(thread));
            contain(|| drop(failed));
        }
        works
    }
}
