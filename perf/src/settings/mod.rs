//! One end's settings: the flags, checked against each other, with their defaults.

mod checks;
pub mod device;
mod effects;
pub mod length;
pub mod terms;

use crate::cli::{
    Benchmark, Flags, Invocation, Metric, Operation, Test, TransportName, WaitName, doubling,
};
use anyhow::Result;
use verbline::{Wait, address::Mtu};

pub const ATOMIC_SIZE: usize = 8;

#[derive(Clone, Debug)]
pub struct Settings {
    pub test: Test,
    pub flags: Flags,
    pub invocation: Invocation,
}

impl Settings {
    pub fn new(benchmark: Benchmark, invocation: Invocation) -> Result<Self> {
        let (test, mut flags) = benchmark.into_parts();
        if test.operation == Operation::Tagged && flags.connection == TransportName::Rc {
            // An endpoint is reliable, but on datagrams.
            flags.connection = TransportName::Ud;
        }
        if flags.path.multicast && test.operation == Operation::Send {
            flags.connection = TransportName::Ud;
        }
        let settings = Self { test, flags, invocation };
        settings.check()?;
        Ok(settings)
    }

    pub fn is_client(&self) -> bool {
        self.flags.server.is_some()
    }

    /// Whether this end sends when only one does.
    pub fn leads(&self) -> bool {
        self.is_client() != self.flags.reversed
    }

    /// Whether the handshake goes through rdma_cm.
    pub fn meets_by_cm(&self) -> bool {
        self.flags.rdma_cm || self.flags.path.handshake_by_cm
    }

    /// Whether the lanes' buffers are registered apart from the pool.
    pub fn has_own_memory(&self) -> bool {
        self.flags.memory.mr_per_qp || self.flags.memory.mmap.is_some()
    }

    pub fn shows_cpu(&self) -> bool {
        self.flags.output.cpu_util && self.is_timed()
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
        self.is_latency()
            && !matches!(self.test.operation, Operation::Read | Operation::Atomic | Operation::Call)
    }

    pub fn sends(&self) -> bool {
        self.leads() || self.flags.bidirectional || self.is_ping_pong()
    }

    pub fn peer_sends(&self) -> bool {
        !self.leads() || self.flags.bidirectional || self.is_ping_pong()
    }

    /// Whether this end only lends its memory.
    pub fn is_passive(&self) -> bool {
        self.is_one_sided() && !self.sends()
    }

    /// The queue pairs or connections.
    pub fn lanes(&self) -> usize {
        usize::from(self.flags.queue_pairs) << u8::from(self.flags.path.dualport)
    }

    pub fn sizes(&self, mtu: Mtu) -> Vec<usize> {
        let is_datagram = self.flags.connection == TransportName::Ud && !self.is_protocol();
        let fit = |size: usize| if is_datagram { size.min(mtu.bytes()) } else { size };
        match &self.flags.size {
            _ if self.flags.all => doubling(2, fit(8 << 20)).collect(),
            Some(sizes) => sizes.0.clone(),
            None if self.test.operation == Operation::Atomic => vec![ATOMIC_SIZE],
            None if self.is_latency() => vec![2],
            None => vec![fit(64 << 10)],
        }
    }

    pub fn send_depth(&self) -> usize {
        self.flags.tx_depth.unwrap_or(128)
    }

    pub fn signal_interval(&self) -> usize {
        self.flags.cq_mod.unwrap_or(64)
    }

    /// The requests that are posted together, of `depth` that may be under way.
    pub fn batch(&self, depth: usize) -> usize {
        self.flags.post_list.unwrap_or((depth / 2).clamp(1, 64)).min(depth)
    }

    pub fn wait_name(&self) -> WaitName {
        if self.flags.events { WaitName::Sleep } else { self.flags.wait }
    }

    pub fn wait(&self) -> Wait {
        let lends =
            self.is_passive() || (self.test.operation == Operation::Transfer && !self.sends());
        match self.wait_name() {
            WaitName::Sleep => Wait::Sleep,
            // On a card, a target has nothing to poll for.
            WaitName::Spin if !lends => Wait::Spin,
            WaitName::Spin | WaitName::SpinThenSleep => Wait::default(),
        }
    }
}
