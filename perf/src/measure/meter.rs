//! The counters and the clock of the measured loops.

use super::outcome::{Flow, Latency};
use crate::settings::Settings;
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
    in_order: Option<RefCell<Vec<u64>>>,
    /// With `-O`, how many lanes each port has.
    lanes_of_port: Option<usize>,
    /// Each port's messages, and the time of the last.
    ports: [Cell<Option<(u64, Instant)>>; 2],
}

impl Meter {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let flags = &settings.flags;
        Ok(Self {
            sent: 0.into(),
            received: 0.into(),
            last_arrival: None.into(),
            // Without a receipt, the clock of a run that ends early goes back to the last arrival.
            times_arrivals: settings.is_lossy() && !settings.is_latency(),
            round_trips: Histogram::new_with_max(LONGEST_ROUND_TRIP, 3)?.into(),
            in_order: flags.output.report_unsorted.then(RefCell::default),
            lanes_of_port: flags.path.dualport.then_some(flags.queue_pairs.into()),
            ports: Default::default(),
        })
    }

    /// Counts delivered messages for the port of `lane`, if there are two.
    #[inline]
    pub fn count_on_port(&self, lane: usize, messages: usize) {
        if let Some(lanes) = self.lanes_of_port {
            let port = &self.ports[usize::from(lane >= lanes)];
            let before = port.get().map_or(0, |(count, _)| count);
            port.set(Some((before + messages as u64, Instant::now())));
        }
    }

    /// What each port has delivered since `started`. The counts start anew.
    pub(super) fn take_ports(&self, started: Instant) -> [Flow; 2] {
        self.ports.each_ref().map(|port| {
            let (messages, last) = port.take().unwrap_or((0, started));
            Flow { messages, nanoseconds: (last - started).as_nanos() as u64 }
        })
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
        self.in_order.iter().for_each(|samples| samples.borrow_mut().clear());
    }

    pub(super) fn latency(&self, size: usize, iterations: u64) -> Latency {
        let in_order = self.in_order.as_ref().map(RefCell::take).unwrap_or_default();
        Latency { size, iterations, round_trips: self.round_trips.borrow().clone(), in_order }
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
            let nanoseconds = (now - last).as_nanos() as u64;
            self.meter.round_trips.borrow_mut().saturating_record(nanoseconds);
            if let Some(samples) = &self.meter.in_order {
                samples.borrow_mut().push(nanoseconds);
            }
        }
    }
}
