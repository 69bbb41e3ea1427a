//! The states of a handshake, and what is kept for each queue pair.

use super::{
    frame::{Frame, Purpose},
    stream::HandshakeStream,
};
use crate::{
    address::QueuePairAddress,
    fabric::{CmAddresses, CmId, Descriptor, QueueId, Service, TransportKind},
};
use std::net::SocketAddr;

pub(super) struct Listener {
    pub stream: HandshakeStream,
    /// The purpose that a client's first frame must have.
    pub serves: Purpose,
    /// The most requests that may be unanswered.
    pub backlog: usize,
    pub has_warned: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Destination {
    Listener(SocketAddr, Service),
    Queue(QueuePairAddress),
}

pub(super) struct Attempt {
    pub destination: Destination,
    pub queue: Option<QueueId>,
    pub hello: Frame,
    pub stream: Option<HandshakeStream>,
    pub has_sent: bool,
    pub dials: u8,
}

/// A queue pair that has found its peer.
pub(crate) struct ConnectedSocket {
    pub queue: QueueId,
    pub peer: QueuePairAddress,
    /// No selector watches it, and the handshake has read nothing beyond its own frame.
    pub socket: Descriptor,
    /// Only for a queue pair connected to itself: the other end of `socket`, a Unix socket pair.
    pub far_end: Option<Descriptor>,
}

pub(super) enum State {
    /// It has no socket: resolved, connected, failed or a membership.
    Idle,
    Resolved(Service),
    Listening(Listener),
    Connecting(Attempt),
    /// Accepted by a listener, and its first frame has not come.
    AwaitingHello {
        stream: HandshakeStream,
        listener: CmId,
    },
    /// Reported as a request. It has no stream if the client has given up.
    Requested {
        stream: Option<HandshakeStream>,
        listener: CmId,
        hello: Frame,
    },
    /// Wants a queue pair by address, and waits for that one to connect.
    Parked {
        stream: HandshakeStream,
        queue: QueueId,
        client: QueuePairAddress,
    },
}

pub(super) struct Entry {
    pub state: State,
    pub addresses: CmAddresses,
}

pub(super) struct LocalQueue {
    pub address: QueuePairAddress,
    pub transport: TransportKind,
    /// Whom it connects to by address.
    pub peer: Option<QueuePairAddress>,
    /// Its connection, or its attempt to connect by address.
    pub id: Option<CmId>,
    pub parked: Vec<CmId>,
}
