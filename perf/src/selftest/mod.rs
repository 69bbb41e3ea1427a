//! `verbline-perf selftest`: each feature of a card, between two ends, with checked bytes.

mod features;
mod line;

use crate::{cli::SelftestFlags, control::card_ip, devices, report::print};
use anyhow::{Context, Result, anyhow, ensure};
use async_io::{Timer, block_on};
use features::{End, Feature};
use futures_util::future::{Either, select};
use line::{GaveUp, Line};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream},
    pin::pin,
    time::{Duration, Instant},
};
use verbline::{Device, Wait, info::FabricKind};

/// A round that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(15);

enum Verdict {
    Pass { rounds: u64 },
    Fail(String),
    Skip(String),
}

pub fn run(flags: &SelftestFlags) -> Result<()> {
    let near = open(flags.device.as_deref(), flags.address)?;
    let port = flags.port;
    if let Some(host) = &flags.host {
        let stream = TcpStream::connect((host.as_str(), port))
            .with_context(|| format!("cannot reach `selftest --serve` at {host}, port {port}"))?;
        return play(near, stream, false, flags.duration, true);
    }
    if flags.serve {
        let any = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()]
            .map(|ip: IpAddr| (ip, port).into());
        let listener =
            TcpListener::bind(&any[..]).with_context(|| format!("cannot listen on port {port}"))?;
        print(format_args!("Waiting on port {}", listener.local_addr()?.port()))?;
        return play(near, listener.accept()?.0, true, flags.duration, true);
    }
    let far = match &flags.peer_device {
        Some(name) => open(Some(name), flags.peer_address)?,
        None => open(Some(near.0.name()), flags.address)?,
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (ours, theirs) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    let duration = flags.duration;
    // Its failures come over the line.
    std::thread::spawn(move || play(far, theirs, true, duration, false));
    play(near, ours, false, duration, true)
}

/// The device sleeps whenever it waits, so that every feature also needs its completion events.
fn open(name: Option<&str>, address: Option<IpAddr>) -> Result<(Device, Option<IpAddr>)> {
    let name = name.map_or_else(
        || Device::open_default().map(|it| it.name().to_owned()),
        |it| Ok(it.to_owned()),
    )?;
    let builder = Device::builder().name(name).wait(Wait::Sleep);
    let device = address.into_iter().fold(builder, |builder, ip| builder.address(ip)).open()?;
    let ip = address.or_else(|| card_ip(&device));
    Ok((device, ip))
}

fn play(
    (device, ip): (Device, Option<IpAddr>),
    stream: TcpStream,
    is_server: bool,
    duration: Duration,
    reports: bool,
) -> Result<()> {
    let met_at = stream.local_addr()?.ip().to_canonical();
    let ip =
        ip.or((device.fabric() != FabricKind::Verbs || !met_at.is_loopback()).then_some(met_at));
    block_on(async {
        let line = within_patience(Line::open(stream)).await?;
        let mut end = End { device, ip, line, is_server, round: 0 };
        let own = summary(&end.device);
        let other: String = within_patience(end.line.swap(&own)).await?;
        if reports {
            print(format_args!("this end:  {own}\nother end: {other}"))?;
            devices::describe(end.device.info(), false)?;
        }
        let mut failures = 0;
        for feature in Feature::ALL {
            let verdict =
                try_feature(&mut end, feature, duration / Feature::ALL.len() as u32).await?;
            failures += usize::from(matches!(verdict, Verdict::Fail(_)));
            let (word, text) = match verdict {
                Verdict::Pass { rounds } => ("pass", format!("{rounds} rounds")),
                Verdict::Fail(cause) => ("FAIL", cause),
                Verdict::Skip(reason) => ("skip", reason),
            };
            if reports {
                print(format_args!("{word}  {:24} {text}", feature.name()))?;
            }
        }
        ensure!(failures == 0, "features that failed: {failures}");
        Ok(())
    })
}

fn summary(device: &Device) -> String {
    let (system, info) = (rustix::system::uname(), device.info());
    let [kernel, machine] = [system.release(), system.machine()].map(|text| text.to_string_lossy());
    let (version, name) = (env!("CARGO_PKG_VERSION"), &info.name);
    let (port, gid, description) = (device.port(), device.gid_index(), &info.description);
    format!(
        "verbline {version}, Linux {kernel} {machine}, {name} port {port} GID {gid}: {description}"
    )
}

/// Runs rounds of it until either end's `share` of the time is over. An error is the line's own.
async fn try_feature(end: &mut End, feature: Feature, share: Duration) -> Result<Verdict> {
    let (began, own) = (Instant::now(), feature.obstacle(end).unwrap_or_default());
    let other: String = within_patience(end.line.swap(own)).await?;
    match (own, &*other) {
        ("", "") => {}
        ("", other) => return Ok(Verdict::Skip(format!("at the other end, {other}"))),
        (own, _) => return Ok(Verdict::Skip(own.to_owned())),
    }
    let mut rounds = 0;
    loop {
        end.round += 1;
        let own = within_patience(feature.run(end)).await.err();
        let own = own.filter(|error| !error.is::<GaveUp>()).map(|error| format!("{error:#}"));
        let other = within(2 * PATIENCE, end.line.end_round(own.clone())).await?;
        let causes: Vec<_> =
            own.into_iter().chain(other.map(|it| format!("at the other end: {it}"))).collect();
        if !causes.is_empty() {
            return Ok(Verdict::Fail(causes.join("; ")));
        }
        let goes_on = began.elapsed() < share;
        rounds += 1;
        if !(within_patience(end.line.swap(goes_on)).await? && goes_on) {
            return Ok(Verdict::Pass { rounds });
        }
    }
}

async fn within_patience<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    within(PATIENCE, work).await
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    match select(pin!(work), Timer::after(limit)).await {
        Either::Left((outcome, _)) => outcome,
        Either::Right(_) => Err(anyhow!("nothing came for {limit:?}")),
    }
}
