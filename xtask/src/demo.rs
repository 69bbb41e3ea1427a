//! Latency and message rate between two processes, on an active card or else on shared memory.
//! `VERBLINE_DEVICE` names another device.

use crate::{packages, workspace};
use anyhow::Result;
use xshell::{Shell, cmd};

pub fn run(sh: &Shell) -> Result<()> {
    let card = packages::active_card(sh)?;
    let device = sh.var("VERBLINE_DEVICE").ok().filter(|name| !name.is_empty()).or(card);
    let device = device.as_deref().unwrap_or("shm");
    cmd!(sh, "cargo build --release --package verbline-perf").run()?;
    let perf = workspace::target().join("release/verbline-perf");
    for arguments in [
        &["devices"][..],
        &["send-lat", "--pair", "-d", device, "-s", "8", "-D", "2"],
        &["send-bw", "--pair", "-d", device, "-s", "64", "-D", "2"],
    ] {
        println!("\n$ verbline-perf {}", arguments.join(" "));
        cmd!(sh, "{perf} {arguments...}").quiet().run()?;
    }
    Ok(())
}
