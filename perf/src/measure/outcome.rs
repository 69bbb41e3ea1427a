//! The results of one size.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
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
    /// With `-U`, the same in the order of the run.
    pub in_order: Vec<u64>,
}

/// What flags add to a result.
#[derive(Debug, Default)]
pub struct Extras {
    /// What this end sent, and what the peer did.
    pub directions: Option<[Bandwidth; 2]>,
    pub ports: Option<[Bandwidth; 2]>,
    pub cpu_percent: Option<f64>,
    /// Each counter's name, and how much it rose.
    pub counters: Vec<(String, u64)>,
}

/// Messages, and the time that they took.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Flow {
    pub messages: u64,
    pub nanoseconds: u64,
}

impl Flow {
    /// Adds a flow that came after this one.
    pub fn extend(&mut self, later: Self) {
        self.messages = self.messages.saturating_add(later.messages);
        self.nanoseconds = self.nanoseconds.saturating_add(later.nanoseconds);
    }

    /// The sum of two flows that began together.
    pub fn beside(self, other: Self) -> Self {
        let messages = self.messages.saturating_add(other.messages);
        Self { messages, nanoseconds: self.nanoseconds.max(other.nanoseconds) }
    }

    /// Its bandwidth, if each message has `size` bytes.
    pub fn of(self, size: usize) -> Bandwidth {
        Bandwidth::new(size, self.messages, 0, Duration::from_nanos(self.nanoseconds), 0.0)
    }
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

    /// The sum of two directions.
    pub fn plus(&self, other: &Self) -> Self {
        Self {
            size: self.size,
            messages: self.messages.saturating_add(other.messages),
            lost: self.lost + other.lost,
            rate: self.rate + other.rate,
            peak_rate: self.peak_rate + other.peak_rate,
        }
    }

    pub fn average_bytes(&self) -> f64 {
        self.rate * self.size as f64
    }

    pub fn peak_bytes(&self) -> f64 {
        self.peak_rate * self.size as f64
    }
}
