//! The names by which a poller and its driver refer to queues and connections.

/// A queue pair, by a small index that the driver picks and may reuse after destroying it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueId(pub usize);

/// A shared receive queue, likewise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SharedQueueId(pub usize);

/// A listener, connection, look-up or membership of the connection manager. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CmId(pub u64);
