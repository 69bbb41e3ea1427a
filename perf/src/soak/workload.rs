//! The workloads, and what each keeps from one session to the next.

use super::{
    choices::Choices,
    ends::Ends,
    protocols::{self, Kept},
    queue_pairs,
    tally::Tally,
};
use anyhow::{Context, Result};
use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    Sends,
    Windows,
    Connections,
    Endpoints,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sends => "sends",
            Self::Windows => "windows",
            Self::Connections => "connections",
            Self::Endpoints => "endpoints",
        })
    }
}

impl Workload {
    pub const ALL: [Self; 4] = [Self::Sends, Self::Windows, Self::Connections, Self::Endpoints];

    pub fn obstacle(self, ends: &Ends) -> Option<&'static str> {
        let both = [ends.near.capabilities(), ends.far.capabilities()];
        match self {
            Self::Endpoints if both.iter().all(|has| has.unreliable_datagram) => None,
            Self::Endpoints => Some("a device has no UD queue pairs"),
            _ if !both.iter().all(|has| has.reliable_connected) => {
                Some("a device has no RC queue pairs")
            }
            Self::Connections if ends.far_ip.is_none() => Some("no GID gives an IP address"),
            _ => None,
        }
    }

    pub fn runner(self, ends: Ends, random: fastrand::Rng) -> Runner {
        Runner { workload: self, kept: Kept::default(), ends, random, tally: Arc::default() }
    }
}

pub struct Runner {
    workload: Workload,
    kept: Kept,
    ends: Ends,
    random: fastrand::Rng,
    tally: Arc<Tally>,
}

impl Runner {
    pub fn tally(&self) -> Arc<Tally> {
        self.tally.clone()
    }

    /// Runs sessions until `end`, and at least one.
    pub fn run_until(&mut self, end: Instant) -> Result<()> {
        let Self { workload, kept, ends, random, tally } = self;
        loop {
            let choices = Choices { random: random.fork(), tally };
            let session = async {
                match workload {
                    Workload::Sends => queue_pairs::sends(ends, choices).await,
                    Workload::Windows => queue_pairs::windows(ends, choices).await,
                    Workload::Connections => protocols::connections(ends, kept, choices).await,
                    Workload::Endpoints => protocols::endpoints(ends, kept, choices).await,
                }
            };
            futures_executor::block_on(session).with_context(|| {
                format!("session {} of {workload}", tally.sessions.load(Relaxed))
            })?;
            tally.sessions.fetch_add(1, Relaxed);
            if Instant::now() >= end {
                return Ok(());
            }
        }
    }
}
