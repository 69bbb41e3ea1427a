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
    /// Memory now held by messages that are not yet posted, or not yet read. It is the pool's,
    /// unless that was short.
    pub pool_bytes: usize,
}
