//! Holding messages back: the software rate limiter, and the pause of `--latency_gap`.

use crate::control::yield_now;
use async_io::Timer;
use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// A timer is late by up to about this much, so the rest of a pause is spent spinning.
const TIMER_SLACK: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1 << 24);

pub async fn pause_until(deadline: Instant) {
    if deadline.saturating_duration_since(Instant::now()) > TIMER_SLACK {
        Timer::at(deadline - TIMER_SLACK).await;
    }
    while Instant::now() < deadline {
        yield_now().await;
    }
}

/// Lets the messages of one leg go in bursts. Each burst first waits out its own share of time, so
/// that the rate is at no moment above the limit, however short the leg.
#[derive(Debug)]
pub struct Pacer {
    per_second: f64,
    burst: u64,
    /// The leg's messages that no burst has had yet.
    left: Cell<u64>,
    /// What remains of the current burst.
    allowed: Cell<u64>,
    /// When that burst began.
    began: Cell<Option<Instant>>,
}

impl Pacer {
    pub fn new(per_second: f64, burst: u64, messages: u64) -> Self {
        Self { per_second, burst, left: messages.into(), allowed: 0.into(), began: None.into() }
    }

    /// The size of the next burst, and when it may go.
    fn next_burst(&self, now: Instant) -> (u64, Instant) {
        let (size, began) = (self.burst.min(self.left.get()), self.began.get().unwrap_or(now));
        self.began.set(Some(began));
        let pause = Duration::try_from_secs_f64(size as f64 / self.per_second);
        (size, began + pause.unwrap_or(LONGEST_PAUSE).min(LONGEST_PAUSE))
    }

    /// How many of `wanted` messages may go at `now`. They count as sent.
    pub fn admit(&self, wanted: usize, now: Instant) -> usize {
        let (size, due) = self.next_burst(now);
        if self.allowed.get() == 0 && now >= due {
            // A burst that is a little late keeps to the schedule. A stall is not made up for.
            self.began.set(Some(if now - due < TIMER_SLACK { due } else { now }));
            self.left.set(self.left.get() - size);
            self.allowed.set(size);
        }
        let admitted = self.allowed.get().min(wanted as u64);
        self.allowed.set(self.allowed.get() - admitted);
        admitted as usize
    }

    /// Waits until the next burst is due.
    pub async fn wait(&self) {
        pause_until(self.next_burst(Instant::now()).1).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_burst_waits_for_its_share_of_time_and_a_stall_earns_nothing() {
        let (pacer, start) = (Pacer::new(100.0, 4, 14), Instant::now());
        let steps = [(0, 0), (39, 0), (41, 3), (42, 1), (79, 0), (81, 3), (82, 1)];
        let after_a_stall = [(900, 3), (901, 1), (902, 0), (919, 0), (921, 2), (999, 0)];
        for (millis, admitted) in [&steps[..], &after_a_stall].concat() {
            assert_eq!(pacer.admit(3, start + Duration::from_millis(millis)), admitted, "{millis}");
        }
    }
}
