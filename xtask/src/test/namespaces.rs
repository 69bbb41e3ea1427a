//! The net fabric between two network namespaces that a virtual cable joins, with io_uring and
//! without. It leaves nothing behind.

use super::{context::Context, suite::Run};
use crate::{packages, workspace};
use anyhow::{Context as _, Result, bail, ensure};
use std::{
    env,
    process::{Command, Stdio},
    thread,
    time::Duration,
};
use xshell::{Shell, cmd};

/// The chore with which this program calls itself inside new namespaces.
pub const BETWEEN_NAMESPACES: &str = "between-namespaces";
const IPV4: [&str; 2] = ["198.51.100.1", "198.51.100.2"];
const IPV6: [&str; 2] = ["2001:db8::1", "2001:db8::2"];

pub fn run(context: &Context) -> Result<()> {
    let Context { sh, report, .. } = context;
    packages::need(sh, &["iproute2"])?;
    let Some(unshare) = context.unshare("net between namespaces", &["--net", "--mount"])? else {
        return Ok(());
    };
    let (xtask, perf) = (env::current_exe()?, workspace::perf());
    // These are options of `env`. Each end takes its address from its cable.
    let unshare = [&["-u", "VERBLINE_ADDRESS"], &unshare[..]].concat();
    for (switch, name, words) in
        [("1", "with", "through io_uring"), ("0", "without", "epoll alone")]
    {
        let title = format!("between namespaces, {name} io_uring");
        let variables = [("VERBLINE_IO_URING", switch)];
        let devices = cmd!(sh, "{perf} devices").envs(variables).read()?;
        let engine =
            devices.lines().find(|line| line.starts_with("net (")).context("net is missing")?;
        if switch == "1" && engine.contains("epoll alone") {
            report.skip(&title, engine);
            continue;
        }
        ensure!(engine.contains(words), "VERBLINE_IO_URING={switch} does not fit {engine}");
        if context.names.is_empty() {
            let inside =
                cmd!(sh, "env").args(&unshare).arg(&xtask).arg(BETWEEN_NAMESPACES).arg(&perf);
            report.check(&format!("benchmarks {title}"), || {
                Ok(inside.envs(variables).quiet().run()?)
            });
        }
        let hosts = Run::of_ignored("binary(=net_hosts)").with(variables).under(&unshare);
        context.test(&format!("net {title}"), hosts)?;
    }
    Ok(())
}

pub fn between_namespaces(sh: &Shell, perf: &str) -> Result<()> {
    ensure!(
        cmd!(sh, "ip -brief link show up").read()?.is_empty(),
        "this is not a new network namespace"
    );
    // The namespaces' names live in a /run of this process's own, so they go when it ends.
    cmd!(sh, "mount -t tmpfs none /run").quiet().run()?;
    let ip = |line: &str| cmd!(sh, "ip").args(line.split(' ')).quiet().run();
    ip("netns add server")?;
    ip("netns add client")?;
    ip("-n server link add cable type veth peer name cable netns client")?;
    for (index, host) in ["server", "client"].into_iter().enumerate() {
        ip(&format!("-n {host} address add {}/24 dev cable", IPV4[index]))?;
        ip(&format!("-n {host} address add {}/64 dev cable nodad", IPV6[index]))?;
        ip(&format!("-n {host} link set lo up"))?;
        ip(&format!("-n {host} link set cable up"))?;
    }
    for address in [IPV4[0], IPV6[0]] {
        for test in ["send-bw", "conn-bw"] {
            across(sh, perf, address, &format!("{test} --size 0,1,64,4K,64K --iters 2000"))?;
            across(sh, perf, address, &format!("{test} --size 1M,5M --iters 20"))?;
        }
    }
    [
        "send-bw --size 64,32K --qp 16 --use-srq --bidirectional",
        "send-lat --size 8,1K --connection UD --iters 200",
        "write-bw --size 64,1M --iters 50",
        "read-bw --size 64,1M --iters 50",
    ]
    .iter()
    .try_for_each(|benchmark| across(sh, perf, IPV4[0], benchmark))
}

/// Runs a verified benchmark from the client to the server's `address`.
fn across(sh: &Shell, perf: &str, address: &str, benchmark: &str) -> Result<()> {
    let on = |host: &str| {
        cmd!(sh, "ip netns exec {host} timeout 300 {perf}").args(benchmark.split(' ')).args([
            "--device",
            "net",
            "--verify",
            "--json",
            "--wait",
            "spin-then-sleep",
        ])
    };
    let mut server =
        Command::from(on("server").args(["--source_ip", address])).stdout(Stdio::null()).spawn()?;
    while cmd!(sh, "ip netns exec server ss -Hltn sport = 18515").read()?.is_empty() {
        ensure!(server.try_wait()?.is_none(), "the server of '{benchmark}' did not start");
        thread::sleep(Duration::from_millis(50));
    }
    let Ok(output) = on("client").arg(address).read() else {
        // `timeout` passes this signal on, which it cannot do with that of `Child::kill`.
        _ = cmd!(sh, "kill").arg(server.id().to_string()).quiet().run();
        bail!("'{benchmark}' failed");
    };
    ensure!(server.wait()?.success(), "the server of '{benchmark}' failed");
    ensure!(output.contains("\"iterations\""), "'{benchmark}' gave no result");
    println!("ok: {benchmark} to {address}");
    Ok(())
}
