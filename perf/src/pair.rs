//! `--pair`: this process is the client, and starts itself again as the server.

use crate::{cli::ERROR_PREFIX, report::WAITING, run, settings::Settings};
use anyhow::{Context, Error, Result, anyhow};
use rustix::{
    process::{Signal, set_parent_process_death_signal},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use std::{
    fs,
    io::{BufRead, BufReader, Read},
    net::{Ipv4Addr, SocketAddr},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

pub fn run(settings: Settings) -> Result<()> {
    if settings.flags.pair_server { serve(settings) } else { lead(settings) }
}

fn serve(mut settings: Settings) -> Result<()> {
    // Had the client died already, announcing the port to it would fail.
    set_parent_process_death_signal(Some(Signal::KILL)).context("cannot follow the client")?;
    let flags = &mut settings.flags;
    flags.device = flags.server_device.take().or(flags.device.take());
    // The files are the client's.
    (flags.memory.mmap, flags.output.out_json) = (None, false);
    (flags.source_ip, flags.port) = (Some(Ipv4Addr::LOCALHOST.into()), 0);
    run::run(&settings)
}

fn lead(mut settings: Settings) -> Result<()> {
    let [client_cpu, server_cpu] = choose_cpus()?;
    // The server inherits this.
    pin_to(server_cpu)?;
    let mut server = Server::start(settings.invocation.is_linked)?;
    pin_to(client_cpu)?;
    let address = server.address()?;
    (settings.flags.server, settings.flags.port) = (Some(address.ip().to_string()), address.port());
    run::run(&settings)?;
    server.finish()
}

/// The CPU that this runs on and the next one allowed, of another core if there is any.
fn choose_cpus() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None).context("cannot list the CPUs")?;
    let core = |cpu: usize| {
        fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()
    };
    let first = current_cpu()
        .or_else(|| (0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)))
        .context("no CPU is allowed")?;
    let mut others =
        (first + 1..CpuSet::MAX_CPU).chain(0..first).filter(|&cpu| allowed.is_set(cpu));
    let apart = others.clone().find(|&cpu| core(cpu) != core(first));
    Ok([first, apart.or_else(|| others.next()).unwrap_or(first)])
}

/// rustix's `sched_getcpu` reads the vDSO where the kernel put it, and valgrind has unmapped that.
fn current_cpu() -> Option<usize> {
    let stat = fs::read_to_string("/proc/thread-self/stat").ok()?;
    // It is field 39. The second is the program's name, which may hold any character.
    stat.rsplit_once(')')?.1.split_whitespace().nth(39 - 3)?.parse().ok()
}

fn pin_to(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).with_context(|| format!("cannot move to CPU {cpu}"))
}

/// The server's process, which is killed on drop.
struct Server(Child);

impl Server {
    fn start(is_linked: bool) -> Result<Self> {
        let mut arguments = std::env::args_os();
        let child = Command::new(std::env::current_exe().context("cannot find this program")?)
            .arg0(arguments.next().unwrap_or_default())
            // The name of the test comes before any flag.
            .args(arguments.by_ref().take(usize::from(!is_linked)))
            .arg("--pair-server")
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        child.map(Self).context("cannot start the server")
    }

    fn address(&mut self) -> Result<SocketAddr> {
        let stdout = self.0.stdout.take().context("the server has no output")?;
        let mut lines = BufReader::new(stdout).lines().map_while(Result::ok);
        lines
            .find_map(|line| line.strip_prefix(WAITING)?.parse().ok())
            .ok_or_else(|| self.failure())
    }

    fn finish(mut self) -> Result<()> {
        let failure = self.failure();
        if self.0.wait()?.success() { Ok(()) } else { Err(failure) }
    }

    /// Waits for its last words.
    fn failure(&mut self) -> Error {
        let mut words = String::new();
        if let Some(mut stderr) = self.0.stderr.take() {
            let _ = stderr.read_to_string(&mut words);
        }
        match words.trim().trim_start_matches(ERROR_PREFIX) {
            "" => anyhow!("the server's process was killed"),
            words => anyhow!("{words}"),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
