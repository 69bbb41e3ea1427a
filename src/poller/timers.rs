use super::{schedule::OwnerId, table::Tag, waiters::Registration};
use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    time::{Duration, Instant},
};

/// How soon something is tried again when nothing announces its change.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// Who is told that a time has come. None is ever cancelled: each checks whether it still cares.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Waiter(Registration),
    Owner(OwnerId),
    Queue(Tag),
    Retries,
}

#[derive(Default)]
pub(super) struct Timers(BinaryHeap<Reverse<(Instant, Timer)>>);

impl Timers {
    /// Adds a timer. Rather than grow, it first drops those that `is_live` refuses.
    pub fn add(&mut self, at: Instant, timer: Timer, is_live: impl Fn(Instant, Timer) -> bool) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|&Reverse((at, timer))| is_live(at, timer));
            self.0.reserve(self.0.len());
        }
        self.0.push(Reverse((at, timer)));
    }

    pub fn next(&self) -> Option<Instant> {
        self.0.peek().map(|Reverse((at, _))| *at)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<(Instant, Timer)> {
        self.next().filter(|at| *at <= now).and_then(|_| self.0.pop()).map(|Reverse(due)| due)
    }
}
