use super::SharedQueueId;
use crate::address::{Mtu, PKey, Psn, QKey, QueuePairAddress};
use std::{
    fmt,
    ops::{BitOr, BitOrAssign},
    time::Duration,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TransportKind {
    ReliableConnected,
    UnreliableConnected,
    UnreliableDatagram,
}

/// A local port and the entry of its GID table that packets come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PortChoice {
    pub number: u8,
    pub gid_index: u8,
}

/// How packets travel. Software fabrics use what has a meaning for them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub service_level: u8,
    pub traffic_class: u8,
    pub path_bits: u8,
    pub hop_limit: u8,
    /// InfiniBand's code for it, or 0 for the port's own rate.
    pub static_rate: u8,
    /// 0 unless the subnet administrator has given it, as it does for a group.
    pub flow_label: u32,
}

/// Enhanced connection establishment: a vendor's own features, such as selective repeat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ece {
    pub vendor: u32,
    pub options: u32,
}

/// Where a queue pair's completions go on a card. Its poller polls all of them either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompletionQueues {
    /// To a queue shared with the poller's other queue pairs, so that idle ones cost nothing.
    #[default]
    Shared,
    /// To one queue of its own.
    Own,
    /// To two queues of its own, for sends and for receives.
    Separate,
}

/// A queue pair to make, already checked against the device's capabilities.
#[derive(Clone, Debug)]
pub(crate) struct QueueSpec {
    pub transport: TransportKind,
    pub port: PortChoice,
    pub path: Path,
    /// At least 1. The layer above never has more outstanding, counting until it has polled.
    pub send_depth: usize,
    /// Likewise. Unused with `shared_receives`.
    pub receive_depth: usize,
    pub send_segments: usize,
    pub receive_segments: usize,
    /// A wish: the grant may be lower.
    pub inline_limit: usize,
    pub shared_receives: Option<SharedQueueId>,
    /// The peer has agreed to `mtu`, which therefore caps that of the connection manager's path.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    pub is_mtu_agreed: bool,
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    pub completion_queues: CompletionQueues,
    /// A send may succeed only once the peer has it, also where that costs a round trip of its own.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    pub confirms_delivery: bool,
    /// Only its driver posts to it, so the provider need not lock it.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    pub is_exclusive: bool,
    /// What two cards have agreed on for an earlier queue pair on the same path.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    pub ece: Option<Ece>,
    pub psn: Psn,
    pub qkey: QKey,
    /// `None` is the port's first full membership, or what the connection manager chooses.
    pub pkey: Option<PKey>,
    /// The port's active MTU caps it.
    pub mtu: Mtu,
    /// How many READs and atomics this end serves at once, and at most has outstanding.
    pub max_reads: u8,
    /// The wait for an acknowledgement before a retry; rounded up to what the device has.
    pub ack_timeout: Duration,
    /// 0 to 7.
    pub retries: u8,
    /// The pause that this end asks of a sender when it has no receive; rounded up likewise.
    pub rnr_delay: Duration,
    /// 0 to 6, or 7 for ever.
    pub rnr_retries: u8,
}

/// What a new queue pair got.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueGrant {
    /// Its number is unique among the driver's live queue pairs.
    pub address: QueuePairAddress,
    /// The most requests that may be outstanding, which may be fewer than were asked for.
    pub send_depth: usize,
    pub inline_limit: usize,
    /// An inline request's memory is free again as soon as it is posted.
    pub copies_inline: bool,
}

/// The two port spaces of the connection manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    /// RC connections.
    Connected,
    /// Look-ups of a UD queue pair's address.
    Datagram,
}

/// What peers may do to a window. Combine rights with `|`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Access(pub(crate) u8);

impl Access {
    /// RDMA READ.
    pub const READ: Self = Self(1);
    /// RDMA WRITE.
    pub const WRITE: Self = Self(2);
    /// Compare-and-swap and fetch-and-add.
    pub const ATOMIC: Self = Self(4);

    /// Whether every right of `other` is among these.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Access {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rights = [(Self::READ, "READ"), (Self::WRITE, "WRITE"), (Self::ATOMIC, "ATOMIC")];
        let held = rights.into_iter().filter(|&(right, _)| self.contains(right));
        write!(f, "Access({})", held.map(|(_, name)| name).collect::<Vec<_>>().join(" | "))
    }
}
