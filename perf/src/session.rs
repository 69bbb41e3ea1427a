//! One end of a run, from opening the device to the last word.

use crate::{
    benchmarks,
    control::{Channel, Control, perftest::Moment},
    measure::{Bandwidth, Outcome, Ticker},
    report::Report,
    settings::Settings,
};
use anyhow::{Context, Result};
use verbline::{Device, info::FabricKind};

pub struct Session<'a> {
    pub settings: &'a Settings,
    pub device: &'a Device,
    pub control: Control<'a>,
    pub report: Report<'a>,
    pub ticker: Ticker,
    /// The figures of the last size, which some stock tests ask for at their end.
    pub latest: Bandwidth,
}

pub fn run(settings: &Settings) -> Result<()> {
    // This first opening finds a wrong device before any waiting, and it sleeps meanwhile.
    let idle_device = settings.device().open()?;
    let mut channel = Channel::open(settings, &idle_device)?;
    let mut builder = settings.device().wait(settings.wait());
    let has_address = std::env::var_os("VERBLINE_ADDRESS").is_some() || settings.flags.rdma_cm;
    if idle_device.fabric() == FabricKind::Net && !has_address {
        builder = builder.address(channel.local_ip);
    }
    drop(idle_device);
    settings.flags.runtime.run(builder, async |device| {
        channel.poller = Some(device.poller().clone());
        let control = Control::greet(settings, channel, device).await?;
        let report = Report::new(settings, device, &control);
        let ticker = Ticker::start().context("cannot start a thread")?;
        let latest = Bandwidth::default();
        let mut session = Session { settings, device, control, report, ticker, latest };
        match session.run().await {
            Ok(()) => Ok(()),
            Err(error) => Err(session.control.part(error).await),
        }
    })
}

impl Session<'_> {
    async fn run(&mut self) -> Result<()> {
        let sizes = self.settings.sizes(self.control.mtu);
        if self.control.is_stock {
            benchmarks::run(self, &sizes).await?;
        } else {
            // Each size gets queues and buffers that fit it.
            for size in sizes {
                benchmarks::run(self, &[size]).await?;
            }
        }
        self.report.finish()
    }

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
