//! The results of one size.

use hdrhistogram::Histogram;
use std::time::Duration;

#[derive(Debug)]
pub enum Outcome {
    Latency(Latency),
    Bandwidth(Bandwidth),
}

#[derive(Debug)]
pub struct Latency {
    pub size: usize,
    pub iterations: u64,
    /// Whole round trips, in nanoseconds.
    pub round_trips: Histogram<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Bandwidth {
    pub size: usize,
    /// Those delivered, on all lanes and in both directions.
    pub messages: u64,
    pub lost: u64,
    /// Messages a second.
    pub rate: f64,
    pub peak_rate: f64,
}

impl Bandwidth {
    /// The bytes a second in perftest's unit of bandwidth.
    pub fn unit(gigabits: bool) -> f64 {
        if gigabits { 1e9 / 8.0 } else { f64::from(1 << 20) }
    }

    pub fn new(size: usize, messages: u64, lost: u64, time: Duration, peak_rate: f64) -> Self {
        let rate = messages as f64 / time.as_secs_f64().max(1e-9);
        Self { size, messages, lost, rate, peak_rate: peak_rate.max(rate) }
    }

    pub fn average_bytes(&self) -> f64 {
        self.rate * self.size as f64
    }

    pub fn peak_bytes(&self) -> f64 {
        self.peak_rate * self.size as f64
    }
}
