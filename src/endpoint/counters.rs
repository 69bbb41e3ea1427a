/// What an [`Endpoint`](super::Endpoint) has done since it was built, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointCounters {
    /// Messages queued.
    pub messages_sent: u64,
    /// Messages that have arrived or, if large, were announced.
    pub messages_received: u64,
    /// Large messages that came over a data queue pair, straight into their buffers.
    pub large_direct: u64,
    /// Large messages that came as datagrams instead.
    pub large_in_pieces: u64,
    /// Packets of all kinds.
    pub packets_sent: u64,
    /// Those of them that carried data, for the first time or again.
    pub data_packets_sent: u64,
    /// Those of them that carried data again, after a loss.
    pub packets_resent: u64,
    /// Packets of all kinds, also those that were dropped.
    pub packets_received: u64,
    /// Dropped as short, malformed or of another version.
    pub junk_packets: u64,
    /// Dropped because they had come before.
    pub repeated_packets: u64,
    /// Dropped as meant for another endpoint, or for a session that is over.
    pub foreign_packets: u64,
    /// Greetings dropped because the table of peers was full.
    pub refused_packets: u64,
    /// The peers in its table now.
    pub peers: usize,
    /// What the messages that wait for a receive now count for, against
    /// [`unexpected_limit`](super::EndpointBuilder::unexpected_limit).
    pub unexpected_bytes: usize,
}
