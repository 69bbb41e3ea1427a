//! Whether a waiting future spins or sleeps.

use std::time::{Duration, Instant};

/// What a future does while its operation is not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Poll the device, yielding to the executor in between: the lowest latency, for a whole core.
    Spin,
    /// Sleep until the device raises an event: no CPU is spent, but each wake-up takes microseconds.
    Sleep,
    /// Spin until nothing has happened for this long, then sleep. The default, with 100 µs.
    SpinThenSleep(Duration),
}

impl Default for Wait {
    fn default() -> Self {
        Self::SpinThenSleep(Duration::from_micros(100))
    }
}

/// The turns between two readings of the clock take longer than this if they make system calls.
const QUICK_TICK: Duration = Duration::from_micros(4);

pub(super) struct SpinPolicy {
    pub wait: Wait,
    /// A turn got somewhere since the clock was last read.
    pub progressed: bool,
    /// The count of doorbells at that time. Posting is a reason to spin too.
    doorbells: u64,
    last_tick: Instant,
    last_active: Instant,
    turns_are_quick: bool,
    timed_out: bool,
}

impl SpinPolicy {
    pub fn new(wait: Wait, now: Instant) -> Self {
        let (progressed, doorbells, turns_are_quick, timed_out) = Default::default();
        let (last_tick, last_active) = (now, now);
        Self { wait, progressed, doorbells, last_tick, last_active, turns_are_quick, timed_out }
    }

    pub fn tick(&mut self, now: Instant, doorbells: u64) {
        self.turns_are_quick = now - std::mem::replace(&mut self.last_tick, now) <= QUICK_TICK;
        if self.is_active(doorbells) {
            (self.progressed, self.doorbells, self.last_active) = (false, doorbells, now);
        }
        self.timed_out =
            matches!(self.wait, Wait::SpinThenSleep(spin) if now - self.last_active >= spin);
    }

    #[inline]
    pub fn is_active(&self, doorbells: u64) -> bool {
        self.progressed || doorbells != self.doorbells
    }

    #[inline]
    pub fn may_spin(&self, doorbells: u64) -> bool {
        match self.wait {
            Wait::Spin => true,
            Wait::Sleep => false,
            Wait::SpinThenSleep(_) => !self.timed_out || self.is_active(doorbells),
        }
    }

    /// The turns between two yields of a future that spins alone. Where turns take only nanoseconds
    /// there are enough for a round trip, as a reply that meets a yield waits it out.
    #[inline]
    pub fn burst(&self) -> usize {
        if self.turns_are_quick { 128 } else { 16 }
    }
}
