//! What the protocol asks of the world around it.

/// Nanoseconds since a moment of the host's choice.
pub type Time = u64;

/// A peer's place in the table. It is given to another peer only after [`Host::may_forget`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerIndex(pub u32);

impl PeerIndex {
    #[inline]
    pub fn get(self) -> usize {
        self.0 as usize
    }
}

/// Who an endpoint is, and which of its lives this is. A later life has a higher incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    pub identity: u64,
    pub incarnation: u64,
}

/// What the host needs of a peer now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Want {
    Nothing,
    /// It waits for something, so it must hear if the peer dies.
    Answer,
    /// It has payloads, which a peer's pause holds back.
    Send,
    /// It has payloads that go through a pause.
    SendUrgently,
}

/// Why a session is over. What was not acknowledged may or may not have arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The peer was silent for the whole time-out.
    Silent,
    /// The peer had given up on this end.
    Reset,
    Goodbye,
    Restarted,
    /// This end said goodbye.
    Dismissed,
    /// The peer broke the protocol.
    Faulty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// A session has begun.
    Opened,
    Ended(Ending),
    /// A peer with no session is back in a new life.
    Restarted,
    /// A ping was answered after this long.
    Answered(Time),
}

/// The I/O, and the meaning of payloads. No call may come back into the protocol.
///
/// `Payload` is what a data packet carries, which the protocol keeps until it is acknowledged.
/// `Packet` is one that has arrived.
pub trait Host<Payload, Packet> {
    /// Whether [`Self::transmit`] would take a packet now.
    fn has_room(&mut self) -> bool;

    /// Sends `head` followed by `tail`, or drops them.
    fn transmit(&mut self, peer: PeerIndex, head: &[u8], tail: Tail<'_, Payload>);

    fn want(&self, peer: PeerIndex) -> Want;

    /// The next payload; an urgent one if the peer has `paused` this end.
    fn next_payload(&mut self, peer: PeerIndex, paused: bool) -> Option<Payload>;

    /// Called in the order of sending.
    fn acknowledged(&mut self, peer: PeerIndex, payload: &Payload);

    /// Takes a data packet, header and all, once and in order. False ends the session.
    fn deliver(&mut self, peer: PeerIndex, packet: Packet) -> bool;

    /// Readies a packet that came early for being kept, beside `held` others.
    fn hold(&mut self, packet: Packet, held: usize) -> Packet;

    /// Whether the peer is to send no new messages.
    fn is_pausing(&self, peer: PeerIndex) -> bool;

    /// Whether these bytes of a hello are an address that can be answered.
    fn is_address(&self, address: &[u8]) -> bool;

    /// Says where a peer is. With `new`, the index has just been given to it.
    fn locate(&mut self, peer: PeerIndex, address: &[u8], new: bool);

    /// Whether a peer with no session may lose its place in a full table.
    fn may_forget(&self, peer: PeerIndex) -> bool;

    /// Nothing is under way with the peer any more.
    fn idle(&mut self, _peer: PeerIndex) {}

    fn changed(&mut self, peer: PeerIndex, change: Change);
}

/// What follows a packet's head.
pub enum Tail<'a, P> {
    Nothing,
    /// This end's address.
    Address,
    Payload(&'a P),
}
