//! The counters and the clock of the measured loops.

use anyhow::Result;
use hdrhistogram::Histogram;
use std::{
    cell::{Cell, RefCell},
    time::Instant,
};

/// An hour, in nanoseconds.
const LONGEST_ROUND_TRIP: u64 = 3_600_000_000_000;

#[derive(Debug)]
pub struct Meter {
    pub(super) sent: Cell<u64>,
    pub(super) received: Cell<u64>,
    /// Kept only if asked for, as reading the clock costs about as much as a message.
    pub(super) last_arrival: Cell<Option<Instant>>,
    times_arrivals: bool,
    round_trips: RefCell<Histogram<u64>>,
}

impl Meter {
    pub(super) fn new(times_arrivals: bool) -> Result<Self> {
        let round_trips = RefCell::new(Histogram::new_with_max(LONGEST_ROUND_TRIP, 3)?);
        let (sent, received, last_arrival) = Default::default();
        Ok(Self { sent, received, last_arrival, times_arrivals, round_trips })
    }

    #[inline]
    pub fn count_sent(&self, messages: usize) {
        self.sent.set(self.sent.get() + messages as u64);
    }

    #[inline]
    pub fn count_received(&self, messages: usize) {
        self.received.set(self.received.get() + messages as u64);
        if self.times_arrivals {
            self.last_arrival.set(Some(Instant::now()));
        }
    }

    pub fn stopwatch(&self) -> Stopwatch<'_> {
        Stopwatch { meter: self, last: None }
    }

    /// Forgets the warm-up.
    pub(super) fn reset(&self) {
        self.sent.set(0);
        self.received.set(0);
        self.round_trips.borrow_mut().reset();
    }

    pub(super) fn into_round_trips(self) -> Histogram<u64> {
        self.round_trips.into_inner()
    }
}

/// Times a loop from each lap to the next, so that no part of the loop goes uncounted.
#[derive(Debug)]
pub struct Stopwatch<'a> {
    meter: &'a Meter,
    last: Option<Instant>,
}

impl Stopwatch<'_> {
    #[inline]
    pub fn lap(&mut self) {
        let now = Instant::now();
        if let Some(last) = self.last.replace(now) {
            self.meter.round_trips.borrow_mut().saturating_record((now - last).as_nanos() as u64);
        }
    }
}
