//! A leg, which is the unit of measuring, and the work that is done in it.

use super::{
    meter::Meter,
    outcome::Flow,
    pacer::{Pacer, pause_until},
};
use crate::payload::Pattern;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::{
    ops::Range,
    time::{Duration, Instant},
};

/// A stretch of messages on each lane.
#[derive(Debug)]
pub struct Leg<'a> {
    /// The numbers of the messages, which count on from leg to leg.
    pub numbers: Range<u64>,
    /// Whether the receiver answers the last message, so that the sender's clock covers it.
    pub has_receipt: bool,
    pub meter: &'a Meter,
    pub pacer: Option<Pacer>,
    /// The pause before each message of a latency test.
    pub(super) gap: Option<Duration>,
}

impl Leg<'_> {
    /// The pause of `--latency_gap`, if there is one.
    #[inline]
    pub fn gap(&self) -> Option<impl Future<Output = ()>> {
        self.gap.map(|gap| Box::pin(pause_until(Instant::now() + gap)))
    }

    pub fn patterns(&self, lane: usize) -> impl Iterator<Item = Pattern> + use<> {
        self.numbers.clone().map(move |number| Pattern { lane, number })
    }
}

/// One end's part in one size of a benchmark.
pub trait Workload {
    /// Moves the messages of `leg`, and counts them on its meter.
    async fn run(&self, leg: &Leg<'_>) -> Result<()>;

    /// Looks at what the peer's one-sided requests left behind, once it has finished `leg`.
    async fn inspect(&self, _leg: &Leg<'_>) -> Result<()> {
        Ok(())
    }

    /// The most messages that a leg may have.
    fn longest_leg(&self) -> u64 {
        u64::MAX
    }
}

/// What one end did in a leg.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub sent: u64,
    pub received: u64,
    pub nanoseconds: u64,
    /// The best rate of delivered messages between two ticks.
    pub peak_rate: f64,
    /// With `-O`, what was delivered on each port, until its last message.
    pub ports: [Flow; 2],
}
