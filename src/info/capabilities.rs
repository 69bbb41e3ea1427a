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
    /// Immediate data on sends and WRITEs.
    pub immediate_data: bool,
    /// Whether an RC send that finds no receive is tried again. On iWARP it ends the connection.
    pub rnr_retry: bool,
    /// Whether an RC send or WRITE completes only once the peer has it. On iWARP it completes when TCP
    /// has it, and only a later READ shows that it has arrived.
    pub acknowledged_sends: bool,
    /// Whether a queue pair's ack timeout bounds the wait for a lost peer.
    pub ack_timeout: bool,
    /// Whether a queue pair keeps its number when it is [reset](crate::queue::QueuePair::reset).
    pub reset_in_place: bool,
    /// Compare-and-swap and fetch-and-add.
    pub atomics: bool,
    /// Memory windows of type 2, through which the card itself serves a [lease](crate::transfer::Lease).
    pub memory_windows: bool,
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
    /// The most buffers in one send or WRITE.
    pub max_segments: usize,
    /// The most buffers in one receive.
    pub max_receive_segments: usize,
    /// The most buffers in one READ.
    pub max_read_segments: usize,
    /// The most READs and atomics that a queue pair has outstanding, or serves at once.
    pub max_reads: u8,
}
