//! What the host counts beside a run: the load of its CPUs, and the counters of the port.

use super::outcome::Extras;
use crate::settings::{Settings, device::read_port_file};
use anyhow::{Context, Result};
use std::time::Duration;
use verbline::Device;

/// A reading of those that the flags ask for.
#[derive(Debug)]
pub struct Gauges {
    /// The busy and the idle time of all CPUs, in the kernel's ticks.
    cpu: Option<[u64; 2]>,
    counters: Vec<(String, u64)>,
}

impl Gauges {
    pub fn read(settings: &Settings, device: &Device) -> Result<Self> {
        let cpu = settings.shows_cpu().then(|| {
            let stat = std::fs::read_to_string("/proc/stat").ok();
            stat.as_deref().and_then(cpu_times).context("--cpu_util: cannot read /proc/stat")
        });
        let counters = settings.flags.output.report_counters.iter().map(|name| {
            let text = read_port_file(device, name).context("-W")?;
            Ok((name.clone(), text.parse().with_context(|| format!("-W: {name} is no counter"))?))
        });
        Ok(Self { cpu: cpu.transpose()?, counters: counters.collect::<Result<_>>()? })
    }

    /// The reading at the end of a run. The kernel caches `hw_counters` for their `lifespan`, so this
    /// waits for that, and a tick more.
    pub fn read_at_end(settings: &Settings, device: &Device) -> Result<Self> {
        let reading = Self::read(settings, device)?;
        if !reading.counters.iter().any(|(name, _)| name.starts_with("hw_counters")) {
            return Ok(reading);
        }
        let lifespan: u64 = read_port_file(device, "hw_counters/lifespan")?.parse()?;
        std::thread::sleep(Duration::from_millis(lifespan + 20));
        Ok(Self { cpu: reading.cpu, ..Self::read(settings, device)? })
    }

    /// What has changed since `earlier`.
    pub fn since(self, earlier: &Self) -> Extras {
        let cpu_percent = self.cpu.zip(earlier.cpu).map(|(now, then)| {
            let [busy, idle] = [0, 1].map(|at| now[at].saturating_sub(then[at]) as f64);
            100.0 * busy / (busy + idle).max(1.0)
        });
        let rises = self.counters.into_iter().zip(&earlier.counters);
        let rises = rises.map(|((name, now), (_, then))| (name, now.saturating_sub(*then)));
        Extras { cpu_percent, counters: rises.collect(), ..Extras::default() }
    }
}

fn cpu_times(stat: &str) -> Option<[u64; 2]> {
    let times = stat.lines().next()?.split_whitespace().skip(1).map_while(|time| time.parse().ok());
    let [user, nice, system, idle, iowait, irq, softirq, ..] = times.collect::<Vec<u64>>()[..]
    else {
        return None;
    };
    Some([user + nice + system + irq + softirq, idle + iowait])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_load_is_the_busy_share_of_the_time_between_two_readings() {
        let reading =
            |stat, count| Gauges { cpu: cpu_times(stat), counters: vec![("a".into(), count)] };
        let earlier = reading("cpu  10 0 10 500 0 0 0 0\ncpu0 1 1 1 1 1 1 1 1", 7);
        let extras = reading("cpu  30 1 12 570 5 1 1 9", 12).since(&earlier);
        assert_eq!((extras.cpu_percent, extras.counters[0].1), (Some(25.0), 5));
    }
}
