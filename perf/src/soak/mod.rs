//! `verbline-perf soak`: random, checked traffic on every layer, for as long as one likes.
//!
//! Both ends are in this process. Each workload has a thread, and all share the two devices. A
//! workload runs one session after another; between rounds all rest, and the process is measured.

mod choices;
mod ends;
mod footprint;
mod protocols;
mod queue_pairs;
mod stream;
mod tally;
mod tasks;
mod workload;

use crate::{cli::SoakFlags, control::card_ip, report::print};
use anyhow::{Context, Result, bail, ensure};
use ends::Ends;
use footprint::Footprint;
use std::{
    net::{IpAddr, Ipv4Addr},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{Receiver, RecvTimeoutError, Sender, channel},
    },
    thread,
    time::{Duration, Instant},
};
use tally::Tally;
use verbline::{Device, info::FabricKind};
use workload::Workload;

const POOL_LIMIT: usize = 128 << 20;
/// Fewer would not tell warming up from growing.
const LEAST_ROUNDS: u32 = 12;
const LONGEST_ROUND: Duration = Duration::from_secs(10);
/// A stall is counted in ticks, so that a process which was stopped for a while has none.
const TICK: Duration = Duration::from_millis(100);
const STALL_TICKS: u32 = 600;

pub fn run(flags: &SoakFlags) -> Result<()> {
    let seed = flags.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let near = open(flags.device.as_deref())?;
    let far = open(Some(flags.peer_device.as_deref().unwrap_or(near.name())))?;
    print(format_args!("Soaking {} and {} with seed {seed}", near.name(), far.name()))?;
    let ends = Ends { far_ip: ip_of(&far), near, far };
    soak(&ends, flags.duration, seed).with_context(|| format!("the soak with seed {seed} failed"))
}

fn open(name: Option<&str>) -> Result<Device> {
    let builder = Device::builder().pool_limit(POOL_LIMIT);
    let device = name.into_iter().fold(builder, |builder, name| builder.name(name)).open()?;
    if device.fabric() != FabricKind::Net {
        return Ok(device);
    }
    let builder = Device::builder().name(device.name()).pool_limit(POOL_LIMIT);
    Ok(builder.address(Ipv4Addr::LOCALHOST.into()).open()?)
}

fn ip_of(device: &Device) -> Option<IpAddr> {
    match device.fabric() {
        FabricKind::Verbs => card_ip(device),
        _ => Some(Ipv4Addr::LOCALHOST.into()),
    }
}

fn soak(ends: &Ends, duration: Duration, seed: u64) -> Result<()> {
    let (mut random, mut workers) = (fastrand::Rng::with_seed(seed), Vec::new());
    for workload in Workload::ALL {
        let random = random.fork();
        match workload.obstacle(ends) {
            None => workers.push(Worker::start(workload, ends, random)?),
            Some(obstacle) => print(format_args!("SKIPPED {workload}: {obstacle}"))?,
        }
    }
    ensure!(!workers.is_empty(), "these devices can run no workload");
    print(format_args!(
        "seconds  sessions    messages        MiB  cancelled  {}",
        Footprint::HEADING
    ))?;
    let (start, mut footprints) = (Instant::now(), Vec::new());
    while start.elapsed() < duration || footprints.len() < LEAST_ROUNDS as usize {
        let round = (duration / LEAST_ROUNDS).min(duration.saturating_sub(start.elapsed()));
        let end = Instant::now() + round.min(LONGEST_ROUND);
        // A worker that has failed says so below.
        workers.iter().for_each(|worker| _ = worker.round_ends.send(end));
        workers.iter().try_for_each(Worker::finish_round)?;
        let footprint = Footprint::measure([&ends.near, &ends.far])?;
        let sum = |count: fn(&Tally) -> &AtomicU64| -> u64 {
            workers.iter().map(|worker| count(&worker.tally).load(Relaxed)).sum()
        };
        print(format_args!(
            "{:7} {:9} {:11} {:10} {:10}  {footprint}",
            start.elapsed().as_secs(),
            sum(|tally| &tally.sessions),
            sum(|tally| &tally.messages),
            sum(|tally| &tally.bytes) >> 20,
            sum(|tally| &tally.cancelled),
        ))?;
        footprints.push(footprint);
    }
    footprint::ensure_flat(&footprints)?;
    for Worker { workload, tally, .. } in workers {
        print(format_args!("{workload}: {tally}"))?;
    }
    await_buffers(ends)?;
    print("Passed: nothing was damaged, lost, repeated, reordered or leaked")
}

/// A thread that runs a workload's sessions. It ends when this is dropped.
struct Worker {
    workload: Workload,
    tally: Arc<Tally>,
    round_ends: Sender<Instant>,
    outcomes: Receiver<Result<()>>,
}

impl Worker {
    fn start(workload: Workload, ends: &Ends, random: fastrand::Rng) -> Result<Self> {
        let ((round_ends, rounds), (report, outcomes)) = (channel(), channel());
        let mut runner = workload.runner(ends.clone(), random);
        let tally = runner.tally();
        thread::Builder::new().name(workload.to_string()).spawn(move || {
            rounds.iter().try_for_each(|end| report.send(runner.run_until(end))).is_ok()
        })?;
        Ok(Self { workload, tally, round_ends, outcomes })
    }

    /// Waits until it rests, and is its watchdog meanwhile.
    fn finish_round(&self) -> Result<()> {
        let Self { workload, tally, .. } = self;
        let progress = || (tally.sessions.load(Relaxed), tally.messages.load(Relaxed));
        let (mut seen, mut ticks) = (progress(), 0);
        while ticks < STALL_TICKS {
            match self.outcomes.recv_timeout(TICK) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Disconnected) => bail!("the thread of {workload} panicked"),
                Err(RecvTimeoutError::Timeout) if progress() == seen => ticks += 1,
                Err(RecvTimeoutError::Timeout) => (seen, ticks) = (progress(), 0),
            }
        }
        let (session, seconds) = (seen.0, (TICK * STALL_TICKS).as_secs());
        bail!("session {session} of {workload} has stalled: no message came for {seconds} s")
    }
}

/// Once every handle is gone, so must every buffer be.
fn await_buffers(ends: &Ends) -> Result<()> {
    let in_use = || ends.near.pool().usage().in_use + ends.far.pool().usage().in_use;
    // A dropped connection may linger for a minute.
    for _ in 0..2 * STALL_TICKS {
        if in_use() == 0 {
            return Ok(());
        }
        thread::sleep(TICK);
    }
    bail!("buffers have leaked: {} bytes never came back to the pools", in_use())
}
