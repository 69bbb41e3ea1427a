//! How long each size runs, and how fast.

use super::Settings;
use crate::cli::{LimiterKind, RateUnit};
use std::time::Duration;

const ENDLESS_PERIOD: Duration = Duration::from_secs(5);
/// The least that `--perform_warm_up` sends: a send queue of the default depth.
const LEAST_WARM_UP: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// Messages on each lane.
    Count(u64),
    /// Traffic flows for `margin`, is measured for `measured`, and flows for `margin` again.
    Time { margin: Duration, measured: Duration },
    /// A result after each `period`, for ever.
    Endless { period: Duration },
}

impl Settings {
    pub fn length(&self) -> Length {
        let flags = &self.flags;
        match flags.duration {
            _ if flags.run_infinitely => {
                Length::Endless { period: flags.duration.unwrap_or(ENDLESS_PERIOD) }
            }
            Some(duration) => {
                // A stock tool leaves out a quarter at each end, in whole seconds.
                let default = if self.invocation.is_linked { duration.as_secs() / 4 } else { 0 };
                let margin = flags.margin.unwrap_or(Duration::from_secs(default));
                Length::Time { margin, measured: duration.saturating_sub(2 * margin) }
            }
            None => Length::Count(flags.iters),
        }
    }

    pub fn is_timed(&self) -> bool {
        !matches!(self.length(), Length::Count(_))
    }

    /// The unmeasured messages between two verbline ends.
    pub fn warm_up(&self) -> u64 {
        let least = if self.flags.perform_warm_up { LEAST_WARM_UP } else { 0 };
        self.flags.warm_up.unwrap_or((self.flags.iters / 10).clamp(least, 10_000))
    }

    /// `--rate_limit` in messages of `size` bytes a second, if `limiter` enforces it.
    fn limit(&self, limiter: LimiterKind, size: usize) -> Option<f64> {
        let pace = &self.flags.pace;
        let limit = pace.rate_limit.filter(|_| pace.rate_limit_type == limiter)?;
        Some(match pace.rate_units {
            RateUnit::Mebibytes => limit * f64::from(1 << 20) / size.max(1) as f64,
            RateUnit::Gigabits => limit * 1e9 / 8.0 / size.max(1) as f64,
            RateUnit::Messages => limit,
        })
    }

    /// The most messages of `size` bytes that this end posts in a second, over all lanes.
    pub fn message_rate_limit(&self, size: usize) -> Option<f64> {
        self.limit(LimiterKind::Software, size)
    }

    /// The rate in Mb/s to which the card holds each queue pair.
    pub fn static_rate(&self) -> Option<u32> {
        self.limit(LimiterKind::Card, 1).map(|bytes| (bytes * 8.0 / 1e6).round() as u32)
    }
}
