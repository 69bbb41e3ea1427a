//! Whether a waiting future spins or sleeps.

use std::time::{Duration, Instant};

/// What a future does while its operation is not complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Spin for up to 50 µs while that has lately paid, and otherwise sleep. HTTP, and calls with others
    /// under way, get 150 µs, during which other tasks run.
    #[default]
    Adaptive,
    /// Poll the device, yielding to the executor in between: the lowest latency, for a whole core.
    Spin,
    /// Sleep until the device raises an event: no CPU is spent, but each wake-up takes microseconds.
    Sleep,
    /// Spin until nothing has happened for this long, then sleep.
    SpinThenSleep(Duration),
}

/// How long a future that spins alone goes on between two yields. That is enough for a round trip,
/// as a reply that meets a yield waits it out.
pub(super) const BURST: Duration = Duration::from_micros(8);

/// Long enough for a peer that sleeps to wake up and answer.
const WINDOW: Duration = Duration::from_micros(50);
/// A reply that passes through several tasks at each end, as one of HTTP does, takes so many windows.
const PATIENCE: u32 = 3;
/// After a pause of this length, spinning needs so many wake-ups with no other such pause.
const PAUSE: Duration = Duration::from_micros(200);
const WAKE_UPS: u8 = 4;

/// The account of adaptive spinning, in nanoseconds. A spin that finds work earns what a sleep would
/// have cost, and one that does not pays for its window. In debt, each wake-up earns a little, so
/// that it is tried again.
const EARNED: i32 = 10_000;
const PAID: i32 = WINDOW.as_nanos() as i32;
const TRICKLE: i32 = PAID / 256;
const MOST_SAVED: i32 = 8 * PAID;

/// The kernel often wakes a peer on the core of its waker, where it cannot answer a spin. So a spin that
/// has found nothing yields the core: both then stay runnable, and the kernel soon parts them. If that
/// takes longer than this, somebody else wants the core, and yielding rests for a multiple of the loss.
pub(super) const QUICK_YIELD: Duration = Duration::from_micros(200);
const REST_FACTOR: u32 = 50;

pub(super) struct SpinPolicy {
    wait: Wait,
    window: Duration,
    is_allowed: bool,
    timed_out: bool,
    /// Since the clock was last read: a turn got somewhere, and a future has spun.
    pub progressed: bool,
    pub has_spun: bool,
    /// The count of doorbells at that time. Posting is a reason to spin too.
    doorbells: u64,
    last_tick: Instant,
    last_active: Instant,
    balance: i32,
    wake_ups: u8,
    is_yield_due: bool,
    no_yield_before: Instant,
}

impl SpinPolicy {
    pub fn new(wait: Wait, now: Instant) -> Self {
        Self {
            wait,
            window: match wait {
                Wait::Spin => Duration::MAX,
                Wait::SpinThenSleep(window) => window,
                Wait::Adaptive | Wait::Sleep => WINDOW,
            },
            is_allowed: matches!(wait, Wait::Spin | Wait::SpinThenSleep(_)),
            timed_out: false,
            progressed: false,
            has_spun: false,
            doorbells: 0,
            last_tick: now,
            last_active: now,
            balance: PAID,
            wake_ups: 0,
            is_yield_due: false,
            no_yield_before: now,
        }
    }

    /// It `is_patient` while a waiter yields between turns: it then spins for [`PATIENCE`] windows, at
    /// as many times the price.
    pub fn tick(&mut self, now: Instant, doorbells: u64, is_patient: bool) {
        self.last_tick = now;
        if self.is_active(doorbells) {
            if std::mem::take(&mut self.has_spun) {
                self.balance = MOST_SAVED.min(self.balance + EARNED);
            }
            (self.progressed, self.doorbells, self.last_active) = (false, doorbells, now);
        }
        let windows = if is_patient && self.is_adaptive() { PATIENCE } else { 1 };
        self.timed_out = now - self.last_active >= self.window * windows;
        if self.timed_out && std::mem::take(&mut self.has_spun) {
            self.balance = (self.balance - PAID * windows as i32).max(-PAID * windows as i32);
            self.decide();
        }
    }

    /// The poller was armed, and untouched, for this long.
    pub fn on_rest(&mut self, length: Duration) {
        if length >= PAUSE {
            self.wake_ups = 0;
            self.decide();
        }
    }

    /// Its descriptor has woken it.
    pub fn on_wake_up(&mut self) {
        self.wake_ups = self.wake_ups.saturating_add(1);
        self.balance += if self.balance <= 0 { TRICKLE } else { 0 };
        self.decide();
    }

    pub fn on_vain_burst(&mut self) {
        self.is_yield_due = self.is_adaptive() && self.last_tick >= self.no_yield_before;
    }

    /// Whether the thread is to yield its core once it has left the lock.
    #[inline]
    pub fn take_yield(&mut self) -> bool {
        std::mem::take(&mut self.is_yield_due)
    }

    pub fn on_slow_yield(&mut self, began: Instant, loss: Duration) {
        self.no_yield_before = began + (loss * REST_FACTOR).min(Duration::from_secs(1));
    }

    pub fn is_adaptive(&self) -> bool {
        self.wait == Wait::Adaptive
    }

    fn decide(&mut self) {
        if self.is_adaptive() {
            self.is_allowed = self.balance > 0 && self.wake_ups >= WAKE_UPS;
        }
    }

    #[inline]
    pub fn is_active(&self, doorbells: u64) -> bool {
        self.progressed || doorbells != self.doorbells
    }

    #[inline]
    pub fn may_spin(&self, doorbells: u64) -> bool {
        self.is_allowed && (!self.timed_out || self.is_active(doorbells))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of the time that is spent spinning, if each event comes so long after the wait for
    /// it began. A peer that is `starved` answers only once this end sleeps.
    fn spinning_share(gaps: &[u64], starved: bool) -> f64 {
        let (start, step) = (Instant::now(), Duration::from_micros(1));
        let (mut policy, mut now, mut spun) = (SpinPolicy::new(Wait::Adaptive, start), start, 0.0);
        for gap in gaps.iter().cycle().take(20_000).map(|&gap| Duration::from_micros(gap)) {
            let began = now;
            while policy.may_spin(0) && (starved || now - began < gap) {
                (now, spun, policy.has_spun) = (now + step, spun + step.as_secs_f64(), true);
                policy.tick(now, 0, false);
            }
            let left = if starved { gap } else { gap.saturating_sub(now - began) };
            if !left.is_zero() {
                now += left;
                policy.on_rest(left);
                policy.on_wake_up();
            }
            (policy.progressed, policy.has_spun) = (true, left.is_zero());
            policy.tick(now, 0, false);
        }
        spun / (now - start).as_secs_f64()
    }

    #[test]
    fn it_spins_for_a_quick_peer_and_not_between_paced_requests_or_against_its_peer() {
        assert!(spinning_share(&[5], false) > 0.99);
        assert_eq!(spinning_share(&[40, 1000], false), 0.0);
        assert!(spinning_share(&[100], false) < 0.01);
        assert!(spinning_share(&[5], true) < 0.05);
    }
}
