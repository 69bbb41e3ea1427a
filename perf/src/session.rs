//! What the benchmarks of one end share: the device, the control channel and the report.

use crate::{
    control::{Control, perftest::Moment},
    measure::{Bandwidth, Extras, Gauges, Outcome, Ticker},
    report::Report,
    settings::Settings,
};
use anyhow::Result;
use async_io::Timer;
use std::time::Duration;
use verbline::Device;

pub struct Session<'a> {
    pub settings: &'a Settings,
    pub device: &'a Device,
    pub control: Control<'a>,
    pub report: Report<'a>,
    pub ticker: Ticker,
    /// The figures of the last size, which some stock tests ask for at their end.
    pub latest: Bandwidth,
    /// The reading at the start of the measurement.
    pub gauges: Gauges,
    /// How long the current queue pairs stay after their use.
    pub afterlife: Option<Duration>,
}

impl Session<'_> {
    /// Ends the use of the queue pairs, which must live until this returns.
    pub async fn conclude(&mut self) -> Result<()> {
        self.take_leave().await?;
        if let Some(time) = self.afterlife {
            Timer::after(time).await;
        }
        Ok(())
    }

    async fn take_leave(&mut self) -> Result<()> {
        if !self.control.is_stock {
            return self.control.barrier().await;
        }
        if self.settings.is_passive() {
            self.control.channel.patience = None;
        }
        match self.control.follow(Moment::End, self.latest).await? {
            Some(theirs) if self.settings.is_passive() => {
                let extras = self.read_gauges()?;
                self.report.add(&Outcome::Bandwidth(theirs), &extras)
            }
            _ => Ok(()),
        }
    }

    pub fn restart_gauges(&mut self) -> Result<()> {
        self.gauges = Gauges::read(self.settings, self.device)?;
        Ok(())
    }

    /// What they have counted since their restart.
    pub fn read_gauges(&self) -> Result<Extras> {
        Ok(Gauges::read_at_end(self.settings, self.device)?.since(&self.gauges))
    }

    /// How many buffers of `size` each lane can have, of `wanted`, if all take at most `bytes`.
    pub fn affordable(&self, wanted: usize, size: usize, bytes: usize) -> usize {
        let share = bytes.min(self.device.pool().usage().limit / 4) / self.settings.lanes();
        wanted.min((share / size.max(1)).max(2))
    }
}
