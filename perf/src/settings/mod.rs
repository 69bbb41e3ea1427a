//! One end's settings: the flags, checked against each other, with their defaults.

mod checks;
mod terms;

use crate::cli::{Benchmark, Flags, Metric, Operation, Test, TransportName, WaitName, doubling};
use anyhow::Result;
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
}
