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
const LEAST_PATIENCE: Duration = Duration::from_micros(250);
const MOST_PATIENCE: Duration = Duration::from_millis(4);
/// How often a task that is in charge of the descriptor must show that it runs.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// What the reactor looks after, beside the poller's timers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Watched {
    Descriptor,
    /// The poller's [task](super::task), which waits for the descriptor.
    Task,
    /// The futures of a poller that is awake, and its task if that is in charge.
    Futures {
        has_task: bool,
    },
}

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
    next_check: Instant,
}

impl Watcher {
    pub fn new(reactor: Box<dyn Reactor>, waker: Waker) -> Self {
        let (patience, next_check) = (LEAST_PATIENCE, Instant::now());
        Self {
            reactor,
            is_fallback: false,
            waker,
            deadline: None,
            patience,
            turns_seen: 0,
            next_check,
        }
    }

    pub fn poll(&mut self, watched: Watched, deadline: Option<Instant>) -> Poll<io::Result<()>> {
        let wanted = match watched {
            Watched::Descriptor => deadline,
            Watched::Task => Some(deadline.map_or(self.next_check, |at| at.min(self.next_check))),
            Watched::Futures { has_task: true } => Some(Instant::now() + MOST_PATIENCE),
            Watched::Futures { has_task: false } => Some(Instant::now() + self.patience),
        };
        let readable = watched == Watched::Descriptor;
        self.deadline = self.deadline.into_iter().chain(wanted).min();
        let (mut outcome, cx) = (None, &mut Context::from_waker(&self.waker));
        contain(|| outcome = Some(self.reactor.poll_wait(cx, readable, self.deadline)));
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

    /// Whether the task is due to be checked.
    pub fn take_check(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_check;
        if is_due {
            self.next_check = now + CHECK_INTERVAL;
        }
        is_due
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
