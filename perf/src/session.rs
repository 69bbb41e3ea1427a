//! What the benchmarks of one end share: the device, the control channel and the report.

use crate::{
    control::{Control, perftest::Moment},
    measure::{Bandwidth, Outcome, Ticker},
    report::Report,
    settings::Settings,
};
use anyhow::Result;
use verbline::Device;

pub struct Session<'a> {
    pub settings: &'a Settings,
    pub device: &'a Device,
    pub control: Control<'a>,
    pub report: Report<'a>,
    pub ticker: Ticker,
    /// The figures of the last size, which some stock tests ask for at their end.
    pub latest: Bandwidth,
}

impl Session<'_> {
    /// Ends the use of the queue pairs, which must live until this returns.
    pub async fn conclude(&mut self) -> Result<()> {
        if !self.control.is_stock {
            return self.control.barrier().await;
        }
        if self.settings.is_passive() {
            self.control.channel.patience = None;
        }
        match self.control.follow(Moment::End, self.latest).await? {
            Some(theirs) if self.settings.is_passive() => {
                self.report.add(&Outcome::Bandwidth(theirs))
            }
            _ => Ok(()),
        }
    }

    /// How many buffers of `size` each lane can have, of `wanted`, if all take at most `bytes`.
    pub fn affordable(&self, wanted: usize, size: usize, bytes: usize) -> usize {
        let share = bytes.min(self.device.pool().usage().limit / 4) / self.settings.lanes();
        wanted.min((share / size.max(1)).max(2))
    }
}
