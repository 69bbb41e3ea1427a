//! An ordinary async program with default settings, on verbline or on TCP. Its server is a child process.
//!
//! `ordinary WORK --over tcp|default|DEVICE` prints one JSON object: the rate, the median time of a
//! round trip, and the CPU time of both processes for each message.

mod link;
mod runtime;
mod work;

use anyhow::{Context, Result};
use clap::Parser;
use link::Network;
use runtime::Runtime;
use rustix::process::{Signal, set_parent_process_death_signal};
use std::{
    env, fs,
    io::{BufRead, BufReader},
    net::SocketAddr,
    process::{self, Command, Stdio},
    time::{Duration, Instant},
};
use work::Work;

#[derive(Parser)]
struct Options {
    work: Work,
    /// tcp, default, or the name of a device
    #[arg(long, default_value = "default")]
    over: String,
    /// Use a byte stream, with one write for each message
    #[arg(long)]
    bytes: bool,
    /// Run on smol instead of tokio
    #[arg(long)]
    smol: bool,
    /// tokio's workers; 0 is its current-thread runtime [default: one for each core]
    #[arg(long)]
    workers: Option<usize>,
    #[arg(long, default_value = "127.0.0.1:0")]
    address: SocketAddr,
    #[arg(long, default_value_t = 64)]
    size: usize,
    #[arg(long, default_value_t = 700)]
    milliseconds: u64,
}

const SERVER: &str = "ORDINARY_SERVER";

/// The time that all threads of a process have run.
fn cpu_time(process: u32) -> Result<Duration> {
    let mut nanoseconds = 0;
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        // A thread may have ended meanwhile.
        let counts = fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
        nanoseconds += counts.split(' ').next().and_then(|run| run.parse().ok()).unwrap_or(0);
    }
    Ok(Duration::from_nanos(nanoseconds))
}

async fn serve(options: &Options, runtime: Runtime) -> Result<()> {
    let listener =
        Network::open(&options.over, options.bytes, runtime)?.listen(options.address).await?;
    println!("{}", listener.address);
    loop {
        runtime.detach(work::serve(listener.accept().await?));
    }
}

async fn measure(
    options: &Options,
    runtime: Runtime,
    server: u32,
    address: SocketAddr,
) -> Result<()> {
    let network = Network::open(&options.over, options.bytes, runtime)?;
    let mut links = Vec::new();
    for _ in 0..options.work.connections() {
        links.push(network.connect(address).await?);
    }
    let both = || Ok::<_, anyhow::Error>(cpu_time(server)? + cpu_time(process::id())?);
    let (cpu_before, start) = (both()?, Instant::now());
    let end = start + Duration::from_millis(options.milliseconds);
    let mut tally = work::Client { runtime, network, address, end, size: options.size }
        .run(options.work, links)
        .await?;
    let (seconds, cpu) = (start.elapsed().as_secs_f64(), both()? - cpu_before);
    tally.times.sort();
    let median = tally.times.get(tally.times.len() / 2).copied().unwrap_or_default();
    let result = serde_json::json!({
        "msg_rate_mpps": tally.messages as f64 / seconds / 1e6,
        "t_typical_us": median.as_secs_f64() * 1e6,
        "cpu_us": cpu.as_secs_f64() * 1e6 / tally.messages as f64,
    });
    println!("{result}");
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    let runtime = if options.smol { Runtime::Smol } else { Runtime::Tokio };
    if env::var_os(SERVER).is_some() {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        return runtime.block_on(options.workers, serve(&options, runtime));
    }
    let mut command = Command::new(env::current_exe()?);
    let mut server =
        command.args(env::args_os().skip(1)).env(SERVER, "1").stdout(Stdio::piped()).spawn()?;
    let mut lines =
        BufReader::new(server.stdout.take().context("the server has no output")?).lines();
    let address = lines.next().context("the server has failed")??.parse()?;
    // Only the server's workers are compared when its handlers compute.
    let workers = if options.work == Work::Compute { Some(0) } else { options.workers };
    let outcome = runtime.block_on(workers, measure(&options, runtime, server.id(), address));
    server.kill().and_then(|()| server.wait())?;
    outcome
}
