use crate::info::FabricKind;

/// What a [`Connection`](super::Connection) has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionCounters {
    /// Messages that a send has taken.
    pub messages_sent: u64,
    /// The bytes in them.
    pub bytes_sent: u64,
    /// Messages that the program has read.
    pub messages_received: u64,
    /// The bytes in them.
    pub bytes_received: u64,
    /// Work requests, the protocol's own among them. One may carry many messages.
    pub requests: u64,
    /// The chains in which they were posted.
    pub doorbells: u64,
    /// Times that it had something to send and no credit.
    pub credit_waits: u64,
    /// Times that it has moved to another path, or back to one that had failed.
    pub path_changes: u64,
    /// Times that it has taken TCP although both ends have cards and may use them.
    pub fallbacks: u64,
    /// Frames that a failed path had lost, and the next carried again.
    pub frames_resent: u64,
    /// Memory now held by messages that are not yet posted, or not yet read. It is the pool's,
    /// unless that was short.
    pub pool_bytes: usize,
}

/// What one card or fabric has carried for a device's connections, those that have ended included. See
/// [`Device::counters`](crate::Device::counters).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathCounters {
    /// `Net` stands for TCP.
    pub fabric: FabricKind,
    /// The card, or else the fabric's name.
    pub device: String,
    /// The connections that are on it now.
    pub connections: usize,
    /// Times that a connection has begun on it or moved to it.
    pub taken: u64,
    /// Times that one has moved away, because it failed or a better one had come.
    pub left: u64,
    /// Times that it was taken although both ends have cards and may use them. Only TCP has any.
    pub fallbacks: u64,
    /// Frames that it has carried again, as a failed path had lost them.
    pub frames_resent: u64,
    /// Messages that a send has taken while their connection was on it.
    pub messages_sent: u64,
    /// The bytes in them.
    pub bytes_sent: u64,
    /// Messages that the program has read meanwhile.
    pub messages_received: u64,
    /// The bytes in them.
    pub bytes_received: u64,
}

impl PathCounters {
    pub(super) fn new(fabric: FabricKind, device: &str) -> Self {
        Self {
            fabric,
            device: device.into(),
            connections: 0,
            taken: 0,
            left: 0,
            fallbacks: 0,
            frames_resent: 0,
            messages_sent: 0,
            bytes_sent: 0,
            messages_received: 0,
            bytes_received: 0,
        }
    }
}
