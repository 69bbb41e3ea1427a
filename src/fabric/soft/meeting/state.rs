//! The states of a handshake, and what is kept for each queue pair.

use super::{
    frame::{Frame, Purpose},
    line::Line,
};
use crate::{
    address::QueuePairAddress,
    fabric::{CmAddresses, CmId, Descriptor, QueueId, Service, TransportKind},
};
use std::net::SocketAddr;

pub(super) struct Listener {
    pub line: Line,
    /// What callers must want.
    pub serves: Purpose,
    /// The most requests that may be unanswered.
    pub backlog: usize,
    pub has_warned: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Callee {
    Listener(SocketAddr, Service),
    Queue(QueuePairAddress),
}

pub(super) struct Call {
    pub callee: Callee,
    pub queue: Option<QueueId>,
    pub hello: Frame,
    pub line: Option<Line>,
    pub said: bool,
    pub dials: u8,
}

/// A queue pair that has found its peer.
pub(crate) struct Met {
    pub queue: QueueId,
    pub peer: QueuePairAddress,
    /// In no selector. The next byte either way is the fabric's.
    pub socket: Descriptor,
    /// Only for a queue pair connected to itself: the other end of `socket`, a Unix socket pair.
    pub far_end: Option<Descriptor>,
}

pub(super) enum State {
    /// It has no socket: resolved, connected, failed or a membership.
    Idle,
    Resolved(Service),
    Listening(Listener),
    Calling(Call),
    /// Accepted by a listener, and has not said what it wants.
    Silent {
        line: Line,
        listener: CmId,
    },
    /// Reported as a request. It has no line if the caller has given up.
    Asking {
        line: Option<Line>,
        listener: CmId,
        hello: Frame,
    },
    /// Wants a queue pair by address, and waits for that one to connect.
    Parked {
        line: Line,
        queue: QueueId,
        caller: QueuePairAddress,
    },
}

pub(super) struct Entry {
    pub state: State,
    pub addresses: CmAddresses,
}

pub(super) struct Enrolled {
    pub address: QueuePairAddress,
    pub transport: TransportKind,
    /// Whom it connects to by address.
    pub peer: Option<QueuePairAddress>,
    /// Its connection, or its call by address.
    pub id: Option<CmId>,
    pub parked: Vec<CmId>,
}
