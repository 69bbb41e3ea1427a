//! One end of a run, from opening the device to printing the last result.

use crate::{
    benchmarks,
    control::{Channel, Control},
    measure::{Gauges, Ticker},
    report::{Report, warn},
    session::Session,
    settings::Settings,
};
use anyhow::{Context, Result};
use verbline::info::FabricKind;

pub fn run(settings: &Settings) -> Result<()> {
    // This first opening finds a wrong device before any waiting, and it sleeps meanwhile.
    let idle_device = settings.device().open()?;
    let mut builder = settings.device_like(&idle_device)?;
    let gauges = Gauges::read(settings, &idle_device)?;
    let mut channel = Channel::open(settings, &idle_device)?;
    let has_address = std::env::var_os("VERBLINE_ADDRESS").is_some() || settings.meets_by_cm();
    if idle_device.fabric() == FabricKind::Net && !has_address {
        builder = builder.address(channel.local_ip);
    }
    drop(idle_device);
    settings.flags.runtime.run(builder, async |device| {
        channel.poller = Some(device.poller().clone());
        let mut control = Control::greet(settings, channel, device).await?;
        let settings = &control.agree_on_plan().await?;
        if !settings.flags.pair_server {
            settings.warnings(device, control.is_stock).iter().for_each(|warning| warn(warning));
        }
        let report = Report::new(settings, device, &control)?;
        let ticker = Ticker::start().context("cannot start a thread")?;
        let (latest, afterlife) = Default::default();
        let mut session =
            Session { settings, device, control, report, ticker, latest, gauges, afterlife };
        match run_sizes(&mut session).await {
            Ok(()) => session.report.finish(),
            Err(error) => Err(session.control.part(error).await),
        }
    })
}

async fn run_sizes(session: &mut Session<'_>) -> Result<()> {
    let sizes = session.settings.sizes(session.control.mtu);
    // With a verbline peer, each size gets queues and buffers that fit it.
    let mut rounds =
        sizes.chunks(if session.control.is_stock { sizes.len() } else { 1 }).peekable();
    while let Some(sizes) = rounds.next() {
        session.afterlife =
            session.settings.flags.memory.wait_destroy.filter(|_| rounds.peek().is_none());
        benchmarks::run(session, sizes).await?;
    }
    Ok(())
}
