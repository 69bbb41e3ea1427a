//! One end's settings: the flags, checked against each other, with their defaults.

use crate::cli::{
    Benchmark, Flags, Metric, Operation, Test, TransportName, WaitName, doubling, spelling,
};
use anyhow::{Result, bail};
use verbline::{Device, DeviceBuilder, Wait, address::Mtu};

pub const ATOMIC_SIZE: usize = 8;

#[derive(Debug)]
pub struct Settings {
    pub test: Test,
    pub flags: Flags,
}

impl Settings {
    pub fn new(benchmark: Benchmark) -> Result<Self> {
        let (test, mut flags) = benchmark.into_parts();
        if test.operation == Operation::Tagged && flags.connection == TransportName::Rc {
            // An endpoint is reliable, but on datagrams.
            flags.connection = TransportName::Ud;
        }
        let settings = Self { test, flags };
        settings.check()?;
        Ok(settings)
    }

    fn check(&self) -> Result<()> {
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

    pub fn is_client(&self) -> bool {
        self.flags.server.is_some()
    }

    pub fn is_latency(&self) -> bool {
        self.test.metric == Metric::Latency
    }

    pub fn is_one_sided(&self) -> bool {
        matches!(self.test.operation, Operation::Write | Operation::Read | Operation::Atomic)
    }

    /// Whether it measures a layer above the queue pairs.
    pub fn is_protocol(&self) -> bool {
        self.test.operation != Operation::Send && !self.is_one_sided()
    }

    /// Whether the transport may drop messages.
    pub fn is_lossy(&self) -> bool {
        self.flags.connection != TransportName::Rc && !self.is_protocol()
    }

    /// Whether each message is answered by one from the other end.
    pub fn is_ping_pong(&self) -> bool {
        self.is_latency() && !matches!(self.test.operation, Operation::Read | Operation::Atomic)
    }

    pub fn sends(&self) -> bool {
        self.is_client() || self.flags.bidirectional || self.is_ping_pong()
    }

    pub fn peer_sends(&self) -> bool {
        !self.is_client() || self.flags.bidirectional || self.is_ping_pong()
    }

    /// Whether this end only lends its memory.
    pub fn is_passive(&self) -> bool {
        self.is_one_sided() && !self.sends()
    }

    /// The queue pairs or connections.
    pub fn lanes(&self) -> usize {
        self.flags.queue_pairs.into()
    }

    pub fn sizes(&self, mtu: Mtu) -> Vec<usize> {
        let is_datagram = self.flags.connection == TransportName::Ud && !self.is_protocol();
        let fit = |size: usize| if is_datagram { size.min(mtu.bytes()) } else { size };
        match &self.flags.size {
            Some(sizes) => sizes.0.clone(),
            None if self.flags.all => doubling(2, fit(8 << 20)).collect(),
            None if self.test.operation == Operation::Atomic => vec![ATOMIC_SIZE],
            None if self.is_latency() => vec![2],
            None => vec![fit(64 << 10)],
        }
    }

    pub fn warm_up(&self) -> u64 {
        self.flags.warm_up.unwrap_or((self.flags.iters / 10).min(10_000))
    }

    pub fn send_depth(&self) -> usize {
        self.flags.tx_depth.unwrap_or(128)
    }

    /// The requests that are posted together, of `depth` that may be under way.
    pub fn batch(&self, depth: usize) -> usize {
        self.flags.post_list.unwrap_or((depth / 2).clamp(1, 64)).min(depth)
    }

    pub fn wait_name(&self) -> WaitName {
        if self.flags.events { WaitName::Sleep } else { self.flags.wait }
    }

    pub fn wait(&self) -> Wait {
        match self.wait_name() {
            WaitName::Sleep => Wait::Sleep,
            // On a card, a target has nothing to poll for.
            WaitName::Spin if !self.is_passive() => Wait::Spin,
            WaitName::Spin | WaitName::SpinThenSleep => Wait::default(),
        }
    }

    /// The device, port and GID that the flags name.
    pub fn device(&self) -> DeviceBuilder {
        let mut builder = Device::builder();
        if let Some(name) = &self.flags.device {
            builder = builder.name(name);
        }
        if let Some(port) = self.flags.ib_port {
            builder = builder.port(port);
        }
        if let Some(index) = self.flags.gid_index {
            builder = builder.gid_index(index);
        }
        builder
    }

    /// What two verbline ends must agree on.
    pub fn terms(&self, device: &Device, mtu: Mtu) -> Vec<(String, String)> {
        let flags = &self.flags;
        let switch = |on| if on { "on" } else { "off" }.to_owned();
        let length = match flags.duration {
            Some(duration) => format!("-D {}", duration.as_secs_f64()),
            None => format!("-n {}", flags.iters),
        };
        let sizes: Vec<_> = self.sizes(mtu).iter().map(usize::to_string).collect();
        // In the order in which a difference is worth telling, as one often causes later ones.
        let terms = [
            ("the test", self.test.name.to_owned()),
            ("the fabric", device.fabric().to_string()),
            ("-c", spelling(flags.connection)),
            ("the size", sizes.join(",")),
            ("the length", length),
            ("--warm-up", self.warm_up().to_string()),
            ("-q", flags.queue_pairs.to_string()),
            ("-b", switch(flags.bidirectional)),
            ("-A", spelling(flags.atomic_type)),
            ("--verify", switch(flags.verify)),
        ];
        terms.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
