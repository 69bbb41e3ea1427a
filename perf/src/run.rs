//! One end of a run, from opening the device to printing the last result.

use crate::{
    benchmarks,
    control::{Channel, Control},
    measure::{Bandwidth, Ticker},
    report::Report,
    session::Session,
    settings::Settings,
};
use anyhow::{Context, Result};
use verbline::info::FabricKind;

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
        match run_sizes(&mut session).await {
            Ok(()) => Ok(()),
            Err(error) => Err(session.control.part(error).await),
        }
    })
}

async fn run_sizes(session: &mut Session<'_>) -> Result<()> {
    let sizes = session.settings.sizes(session.control.mtu);
    if session.control.is_stock {
        benchmarks::run(session, &sizes).await?;
    } else {
        // Each size gets queues and buffers that fit it.
        for size in sizes {
            benchmarks::run(session, &[size]).await?;
        }
    }
    session.report.finish()
}
