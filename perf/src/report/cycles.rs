//! The rate of the CPU's cycle counter, for `-C`.

use anyhow::{Context, Result};
use std::time::{Duration, Instant};

const CALIBRATION: Duration = Duration::from_millis(50);

pub fn per_nanosecond() -> Result<f64> {
    let sample = || Some((counter()?, Instant::now()));
    let rate = sample().and_then(|(first, started)| {
        std::thread::sleep(CALIBRATION);
        let (last, ended) = sample()?;
        Some(last.wrapping_sub(first) as f64 / (ended - started).as_nanos() as f64)
    });
    rate.context("-C: this program reads no cycle counter on this kind of CPU. Leave it out")
}

#[allow(unsafe_code, unreachable_code, reason = "each kind of CPU has its own instruction")]
fn counter() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets a process read this register, and that touches no memory.
    return Some(unsafe {
        let ticks;
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack));
        ticks
    });
    None
}
