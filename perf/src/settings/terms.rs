//! What two verbline ends tell each other of their settings.

use super::{Settings, length::Length};
use crate::cli::{LARGEST_COUNT, LARGEST_SIZE, LONGEST_TIME, Sizes, spelling};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::time::Duration;
use verbline::{Device, address::Mtu};

/// The sizes and the length of a run. An end that only lends its memory takes them from its peer,
/// since perftest's scripts often give them to the requester alone.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    sizes: Vec<usize>,
    iters: u64,
    warm_up: u64,
    duration: Option<Duration>,
    margin: Duration,
    is_endless: bool,
}

impl Settings {
    /// Whether either end only lends its memory.
    pub fn has_passive_end(&self) -> bool {
        self.is_one_sided() && self.sends() != self.peer_sends()
    }

    pub fn plan(&self, mtu: Mtu) -> Plan {
        let flags = &self.flags;
        Plan {
            sizes: self.sizes(mtu),
            iters: flags.iters,
            warm_up: self.warm_up(),
            duration: flags.duration,
            margin: match self.length() {
                Length::Time { margin, .. } => margin,
                _ => Duration::ZERO,
            },
            is_endless: flags.run_infinitely,
        }
    }

    /// These settings, with the sizes and the length of the peer's `plan`.
    pub fn following(&self, plan: Plan) -> Result<Self> {
        let Plan { sizes, iters, warm_up, duration, margin, is_endless } = plan;
        let is_sound = sizes.iter().max().is_some_and(|&size| size <= LARGEST_SIZE)
            && duration != Some(Duration::ZERO)
            && iters.max(warm_up) <= LARGEST_COUNT
            && duration.unwrap_or_default().max(margin).as_secs_f64() <= LONGEST_TIME;
        ensure!(is_sound, "the peer asked for a run that no flags can describe");
        let mut settings = self.clone();
        let flags = &mut settings.flags;
        (flags.size, flags.all) = (Some(Sizes(sizes)), false);
        (flags.iters, flags.warm_up) = (iters, Some(warm_up));
        (flags.duration, flags.margin, flags.run_infinitely) = (duration, Some(margin), is_endless);
        settings.check()?;
        Ok(settings)
    }

    /// What two verbline ends must agree on.
    pub fn terms(&self, device: &Device, mtu: Mtu) -> Vec<(String, String)> {
        let flags = &self.flags;
        let switch = |on| if on { "on" } else { "off" }.to_owned();
        let length = match self.length() {
            Length::Count(count) => format!("-n {count}"),
            Length::Time { margin, measured } => {
                format!("-D {} -f {}", (measured + 2 * margin).as_secs_f64(), margin.as_secs_f64())
            }
            Length::Endless { period } => format!("--run_infinitely -D {}", period.as_secs_f64()),
        };
        let sizes: Vec<_> = self.sizes(mtu).iter().map(usize::to_string).collect();
        let group = flags.path.group.filter(|_| flags.path.multicast);
        // In the order in which a difference is worth telling, as one often causes later ones.
        let mut terms = vec![
            ("the test", self.test.name.to_owned()),
            ("the fabric", device.fabric().to_string()),
            ("-g", group.map_or(switch(flags.path.multicast), |group| group.to_string())),
            ("-c", spelling(flags.connection)),
            ("-R", switch(flags.rdma_cm)),
            ("-q", flags.queue_pairs.to_string()),
            ("-O", switch(flags.path.dualport)),
            ("-b", switch(flags.bidirectional)),
            ("--reversed", switch(flags.reversed)),
            ("-A", spelling(flags.atomic_type)),
            ("--pages", flags.transfer.page_count().to_string()),
            ("--read-pages", switch(flags.transfer.read)),
            ("--verify", switch(flags.verify)),
        ];
        if !self.has_passive_end() {
            let warm_up = self.warm_up().to_string();
            terms.extend([
                ("the size", sizes.join(",")),
                ("the length", length),
                ("--warm-up", warm_up),
            ]);
        }
        terms.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
