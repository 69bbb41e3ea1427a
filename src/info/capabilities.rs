/// A device's features and limits. A call that needs a missing feature fails as `Unsupported`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Reliable connected (RC) queue pairs.
    pub reliable_connected: bool,
    /// Unreliable connected (UC) queue pairs.
    pub unreliable_connected: bool,
    /// Unreliable datagram (UD) queue pairs.
    pub unreliable_datagram: bool,
    /// Connecting from a peer's queue pair address. iWARP connects only by IP address.
    pub connect_by_address: bool,
    /// Whether a datagram tells its [source](crate::queue::Received::source), so that it can be
    /// answered.
    pub datagram_sources: bool,
    /// Compare-and-swap and fetch-and-add.
    pub atomics: bool,
    /// Multicast groups.
    pub multicast: bool,
    /// Shared receive queues.
    pub shared_receive_queues: bool,
    /// Sends without a completion of their own. Without it, every send is signalled.
    pub selective_signalling: bool,
    /// Whether registered memory counts against the locked-memory limit.
    pub locks_memory: bool,
    /// The largest message of a connected queue pair, in bytes.
    pub max_message_size: usize,
    /// The deepest send or receive queue.
    pub max_queue_depth: usize,
    /// The deepest shared receive queue.
    pub max_shared_queue_depth: usize,
    /// The most buffers in one request.
    pub max_segments: usize,
    /// The most buffers in one READ.
    pub max_read_segments: usize,
    /// The most READs and atomics that a queue pair has outstanding, or serves at once.
    pub max_reads: u8,
}
