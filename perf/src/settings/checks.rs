//! The flags that a test refuses, and those that have no effect on it.

use super::{ATOMIC_SIZE, Settings};
use crate::cli::{Operation, Test, TransportName, spelling};
use anyhow::{Result, bail};
use verbline::address::Mtu;

impl Settings {
    pub(super) fn check(&self) -> Result<()> {
        use Operation::{Atomic, Connection, Read, Send, Tagged, Write};
        let (Test { name, operation, .. }, flags) = (self.test, &self.flags);
        let (latency, transport) = (self.is_latency(), flags.connection);
        let has_transport = match operation {
            Send => true,
            Tagged => transport == TransportName::Ud,
            Write => transport != TransportName::Ud,
            Read | Atomic | Connection => transport == TransportName::Rc,
        };
        if !has_transport {
            bail!("{name} does not run on {}", spelling(transport));
        }
        let watches_memory = latency && operation == Write;
        let sizes = self.sizes(Mtu::MAX);
        for (wrong, flag) in [
            (latency && flags.bidirectional, "-b"),
            (latency && flags.queue_pairs > 1, "-q"),
            (latency && flags.post_list.is_some(), "-l"),
            (latency && flags.iters < 2, "-n below 2"),
            (!latency && flags.report_histogram, "-H"),
            (self.is_one_sided() && flags.use_srq, "--use-srq"),
            (operation == Atomic && sizes != [ATOMIC_SIZE], "a size other than 8"),
            (watches_memory && sizes.contains(&0), "a size of 0"),
            (watches_memory && flags.events, "-e, because a WRITE raises no event"),
        ] {
            if wrong {
                bail!("{name} does not take {flag}");
            }
        }
        if flags.rdma_cm && self.is_lossy() {
            bail!("-R needs -c RC");
        }
        if flags.post_list > Some(self.send_depth()) {
            bail!("-l is above the send depth of {}: raise -t", self.send_depth());
        }
        Ok(())
    }

    /// The flags that were given, but tune what this test's protocol chooses by itself.
    pub fn ignored_flags(&self) -> Vec<&'static str> {
        let flags = &self.flags;
        let tuning = [
            (flags.mtu.is_some(), "-m"),
            (flags.inline_size.is_some(), "-I"),
            (flags.cq_mod.is_some(), "-Q"),
            (flags.service_level.is_some(), "-S"),
            (flags.traffic_class.is_some(), "--tclass"),
            (flags.use_srq, "--use-srq"),
        ];
        let ignored = tuning.into_iter().filter(|(given, _)| *given && self.is_protocol());
        ignored.map(|(_, flag)| flag).collect()
    }
}
