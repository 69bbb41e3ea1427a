//! What the process holds between rounds, and whether that grows.

use anyhow::{Context, Result, ensure};
use std::{fmt, fs};
use verbline::{Device, info::FabricKind};

/// What a flat figure may still gain, since queues and tables grow to their busiest moment.
const MEMORY_SLACK: u64 = 8 << 10;
const DESCRIPTOR_SLACK: u64 = 8;

/// Memory is in KiB.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    resident: u64,
    /// Private memory outside the pools, whether or not it has been touched.
    heap: u64,
    /// What the pools have registered. They grow up to their limit, and become resident slowly.
    pools: u64,
    /// How much of the address space they take: on shm, each is also mapped by its peer.
    pool_mappings: u64,
    descriptors: u64,
}

impl Footprint {
    pub const HEADING: &str = "resident KiB   heap KiB  pools KiB  descriptors";

    pub fn measure(devices: [&Device; 2]) -> Result<Self> {
        let status = fs::read_to_string("/proc/self/status").context("cannot read /proc")?;
        let field = |name: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            let value = value.and_then(|value| value.split_whitespace().next()?.parse().ok());
            value.with_context(|| format!("/proc/self/status lacks {name}"))
        };
        let mut this = Self {
            resident: field("VmRSS:")?,
            heap: field("VmData:")?,
            descriptors: fs::read_dir("/proc/self/fd")?.count() as u64,
            ..Self::default()
        };
        for device in devices {
            let pool = device.pool().usage().registered as u64 >> 10;
            this.pools += pool;
            match device.fabric() {
                FabricKind::Shm => this.pool_mappings += 2 * pool,
                _ => {
                    this.pool_mappings += pool;
                    this.heap = this.heap.saturating_sub(pool);
                }
            }
        }
        Ok(this)
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resident, heap, pools, descriptors, .. } = self;
        write!(f, "{resident:12} {heap:10} {pools:10} {descriptors:12}")
    }
}

/// The first quarter of the rounds is the warm-up. A figure has grown if its lowest in the last
/// quarter is clearly above its highest in the first, so a passing peak does not count.
pub fn ensure_flat(rounds: &[Footprint]) -> Result<()> {
    let quarter = rounds.len().div_ceil(4);
    let (first, last) = (&rounds[..quarter], &rounds[rounds.len() - quarter..]);
    let ensure_flat = |what, slack: u64, figure: fn(&Footprint) -> u64| {
        let before = first.iter().map(figure).max().unwrap_or_default();
        let after = last.iter().map(figure).min().unwrap_or_default();
        ensure!(after <= before + slack, "{what} grew after the warm-up, from {before} to {after}");
        Ok(())
    };
    let pool_mappings = last.iter().map(|round| round.pool_mappings).max().unwrap_or_default();
    // A new arena also maps some room that it never touches, to align itself.
    let padding = last[quarter - 1].pools.saturating_sub(first[quarter - 1].pools) / 4;
    ensure_flat("the descriptors", DESCRIPTOR_SLACK, |round| round.descriptors)?;
    ensure_flat("the heap's KiB", MEMORY_SLACK + padding, |round| round.heap)?;
    ensure_flat("the resident KiB", MEMORY_SLACK + pool_mappings, |round| round.resident)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(round: impl Fn(u64) -> Footprint) -> String {
        let rounds: Vec<_> = (0..12).map(round).collect();
        ensure_flat(&rounds).map_or_else(|error| error.to_string(), |()| "flat".into())
    }

    #[test]
    fn steady_growth_of_any_figure_fails() {
        let flat = Footprint::default();
        assert!(verdict(|at| Footprint { descriptors: 2 * at, ..flat }).contains("descriptors"));
        assert!(verdict(|at| Footprint { heap: 2000 * at, ..flat }).contains("heap"));
        assert!(verdict(|at| Footprint { resident: 2000 * at, ..flat }).contains("resident"));
    }

    #[test]
    fn a_warm_up_a_peak_and_a_pool_that_fills_pass() {
        let flat = Footprint::default();
        assert_eq!(verdict(|at| Footprint { heap: at.min(2) << 20, ..flat }), "flat");
        assert_eq!(verdict(|at| Footprint { descriptors: at / 11 * 100, ..flat }), "flat");
        let filling = |at| Footprint { resident: 2000 * at, pool_mappings: 22_000, ..flat };
        assert_eq!(verdict(filling), "flat");
    }
}
