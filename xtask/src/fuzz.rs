//! Runs the fuzz targets under AddressSanitizer.

use crate::{packages, tools};
use anyhow::{Context, Result, bail, ensure};
use std::num::NonZeroU32;
use xshell::{Shell, cmd};

pub fn run(sh: &Shell, arguments: &[&str]) -> Result<()> {
    const USAGE: &str = "usage: cargo xtask fuzz [SECONDS] [TARGET]";
    let (seconds, chosen) = match *arguments {
        [] => ("600", None),
        [seconds] => (seconds, None),
        [seconds, target] => (seconds, Some(target)),
        _ => bail!(USAGE),
    };
    seconds.parse::<NonZeroU32>().context(USAGE)?;
    let files = sh.read_dir("fuzz/targets")?;
    let mut targets: Vec<_> = files.iter().filter_map(|file| file.file_stem()?.to_str()).collect();
    targets.retain(|target| chosen.is_none_or(|chosen| chosen == *target));
    ensure!(!targets.is_empty(), "there is no such target in fuzz/targets");

    packages::need(sh, &["build-essential"])?;
    ensure!(tools::get_toolchain(sh, "nightly"), "the sanitizer needs nightly Rust, from rustup");
    let fuzz = tools::plugin(sh, "cargo-fuzz")?;
    for target in targets {
        cmd!(sh, "rustup run nightly {fuzz} fuzz run {target} --")
            .args([&format!("-max_total_time={seconds}"), "-timeout=60", "-len_control=0"])
            .run()?;
    }
    Ok(())
}
