use super::{CmId, QueueId, SharedQueueId};
use crate::{Error, address::QueuePairAddress, info::DeviceEvent};
use std::net::SocketAddr;

/// What a driver reports apart from completions.
#[derive(Debug)]
pub(crate) enum Event {
    /// For the device's event streams. `DeviceFailed` also ends every queue of the poller.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    Device(DeviceEvent),
    /// What `DeviceFailed` and `PortDown` say of the primary, of another member of a composite.
    MemberFailed(u8, Error),
    MemberPortDown(u8, u8),
    /// The queue pair cannot go on, for this reason. The poller answers with `stop_queue`.
    /// Software fabrics report a closed (`Disconnected`) or dead (`PeerLost`) peer so, once what
    /// it had sent is delivered.
    QueueFailed(QueueId, Error),
    /// Nothing more arrives on the shared queue. Its queue pairs are reported by themselves.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    SharedQueueFailed(SharedQueueId, Error),
    /// A stopped queue pair takes no more receives from its shared queue.
    LastReceiveTaken(QueueId),
    Cm(CmId, CmEvent),
}

impl Event {
    /// Whether it names this queue pair, and so must not outlast its reset or destruction.
    pub fn is_about(&self, queue: QueueId) -> bool {
        matches!(self, Self::QueueFailed(id, _) | Self::LastReceiveTaken(id) if *id == queue)
    }
}

/// A step of the connection manager.
#[derive(Debug)]
pub(crate) enum CmEvent {
    /// On a listener: a peer asks, under a new id that must be closed in the end.
    Request { id: CmId, private_data: Vec<u8> },
    /// `cm_resolve` found the route.
    Resolved,
    /// The queue pair is connected, or a datagram look-up was answered. The private data is the
    /// accepting side's, and may be padded with zeros.
    Established { peer: QueuePairAddress, private_data: Vec<u8> },
    /// The peer said no, or nothing listens there.
    Rejected { error: Error, private_data: Vec<u8> },
    /// `cm_join` finished. Datagrams to `group` reach the members. On InfiniBand they must take `path`.
    Joined { group: QueuePairAddress, path: Option<super::Path> },
    /// The peer disconnected. Completions that came before it may not have been polled yet.
    Disconnected,
    /// The step failed, and the id is good only for closing.
    Failed(Error),
}

/// The two ends of a connection manager's id, as far as they are known.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CmAddresses {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}
