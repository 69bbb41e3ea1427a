//! The figures that the table and the JSON both show.

use super::setup::Setup;
use crate::{
    measure::{Bandwidth, Latency},
    settings::Settings,
};

/// Latencies: half the round trip of a ping-pong, and all of any other.
pub struct Times<'a> {
    latency: &'a Latency,
    per_nanosecond: f64,
}

impl<'a> Times<'a> {
    pub fn in_microseconds(settings: &Settings, latency: &'a Latency) -> Self {
        Self { latency, per_nanosecond: if settings.is_ping_pong() { 0.0005 } else { 0.001 } }
    }

    /// In microseconds, or with `-C` in cycles.
    pub fn as_shown(setup: &Setup<'_>, latency: &'a Latency) -> Self {
        let mut times = Self::in_microseconds(setup.settings, latency);
        times.per_nanosecond *= setup.cycles.map_or(1.0, |cycles| cycles * 1000.0);
        times
    }

    pub fn average(&self) -> f64 {
        self.latency.round_trips.mean() * self.per_nanosecond
    }

    pub fn in_order(&self) -> impl Iterator<Item = f64> {
        self.latency.in_order.iter().map(|&time| time as f64 * self.per_nanosecond)
    }

    pub fn percentile(&self, percent: f64) -> f64 {
        self.latency.round_trips.value_at_percentile(percent) as f64 * self.per_nanosecond
    }

    /// In the order of perftest's columns, under their names in JSON.
    pub fn summary(&self) -> [(&'static str, f64); 7] {
        let round_trips = &self.latency.round_trips;
        [
            ("t_min_us", self.percentile(0.0)),
            ("t_max_us", self.percentile(100.0)),
            ("t_typical_us", self.percentile(50.0)),
            ("t_avg_us", self.average()),
            ("t_stdev_us", round_trips.stdev() * self.per_nanosecond),
            ("p99_us", self.percentile(99.0)),
            ("p99_9_us", self.percentile(99.9)),
        ]
    }

    /// Each latency that occurred, and how often, from the shortest.
    pub fn histogram(&self) -> impl Iterator<Item = (f64, u64)> {
        self.latency.round_trips.iter_recorded().map(|step| {
            (step.value_iterated_to() as f64 * self.per_nanosecond, step.count_at_value())
        })
    }
}

/// As perftest counts them: over all queue pairs, but in one direction.
pub fn iterations(settings: &Settings, bandwidth: &Bandwidth) -> u64 {
    bandwidth.messages.saturating_add(bandwidth.lost) >> u8::from(settings.flags.bidirectional)
}
