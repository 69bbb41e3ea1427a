//! `--use_hugepages`. The pool takes reserved huge pages whenever there are any, so the flag only
//! has to make sure that it got them.

use anyhow::{Context, Result, ensure};
use verbline::Device;

const HUGE_PAGE_KIB: usize = 2048;

pub fn check(device: &Device) -> Result<()> {
    let maps = std::fs::read_to_string("/proc/self/smaps");
    let huge = huge_kib(&maps.context("--use_hugepages: cannot read /proc/self/smaps")?);
    let pool = device.pool().usage().registered >> 10;
    ensure!(
        huge >= pool,
        "--use_hugepages: the pool has {pool} KiB, and only {huge} KiB are on huge pages. Raise \
         vm.nr_hugepages, and `ulimit -l` if that is low"
    );
    Ok(())
}

fn huge_kib(maps: &str) -> usize {
    let field = |name: &'static str| {
        let value =
            move |line: &str| line.strip_prefix(name)?.trim_end_matches("kB").trim().parse().ok();
        maps.lines().filter_map(value)
    };
    let mappings = field("Size:").zip(field("KernelPageSize:"));
    mappings.filter(|&(_, page): &(usize, usize)| page >= HUGE_PAGE_KIB).map(|(size, _)| size).sum()
}
