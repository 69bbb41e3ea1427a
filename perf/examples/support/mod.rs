//! What the yardsticks have in common.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Pins this thread to the allowed CPU at `index`, if there is one.
pub fn pin_to_core(index: usize) -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let Some(cpu) = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(index) else {
        return Ok(());
    };
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)
}
