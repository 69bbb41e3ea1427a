//! What the transport asks of its user, and what it tells it.

/// Nanoseconds since a moment of the user's choice.
pub type Time = u64;

/// A peer's place in the table. It is given to another peer only after [`Link::may_forget`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerIndex(pub u32);

impl PeerIndex {
    #[inline]
    pub fn get(self) -> usize {
        self.0 as usize
    }
}

/// Who an endpoint is, and which of its lives this is. A later life has a higher incarnation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Name {
    pub identity: u64,
    pub incarnation: u64,
}

/// What the user needs of a peer now.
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// The peer was silent for the whole time-out.
    Silent,
    /// The peer had given up on this end.
    Reset,
    Goodbye,
    Restarted,
    /// This end said goodbye.
    #[default]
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
    /// Payloads were acknowledged, and [`Link::acknowledge`] asked for this.
    Acknowledged,
}

/// What the user is to do with a packet that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Drop,
    /// Deliver its payload, and then those from [`next_held`](super::Transport::next_held).
    Deliver(PeerIndex),
    /// It has this sequence number and is not in its turn: pass it to [`hold`](super::Transport::hold).
    Hold(PeerIndex, u32),
    /// It refers to the payloads of `count` packets that are in their turn. Try to copy them, and tell
    /// [`accept`](super::Transport::accept) or else [`ack_now`](super::Transport::ack_now).
    Fetch {
        index: PeerIndex,
        count: u8,
        flags: u8,
    },
}

/// The user's part of a peer's entry in the table.
pub trait Link: Sized {
    /// What the user needs only while the peer is active. It is lent from a pool.
    type Work: Default;
    /// What a data packet carries, which is kept until it is acknowledged.
    type Payload;
    /// A packet that has come ahead of its turn.
    type Packet;

    /// The link to the address in a hello, unless that is malformed.
    fn new(address: &[u8]) -> Option<Self>;

    /// The peer has restarted, at the address of `new`.
    fn move_to(&mut self, new: Self);

    fn want(&self, work: &Self::Work) -> Want;

    /// Called in the order of sending. Says whether to report [`Change::Acknowledged`].
    fn acknowledge(&mut self, work: &mut Self::Work, payload: &Self::Payload) -> bool;

    /// The session is over, and the payloads that were not acknowledged are about to be dropped.
    fn on_end(&mut self, _work: &mut Self::Work) {}

    /// Nothing is under way any more, and `work` goes back to the pool.
    fn on_idle(&mut self, _work: &mut Self::Work) {}

    /// Whether the peer is to send no new messages.
    fn is_pausing(&self) -> bool;

    /// Whether an idle peer with no session may lose its place in a full table.
    fn may_forget(&self) -> bool;
}

/// Makes payloads and sends packets.
pub trait Sender<L: Link> {
    /// Whether [`Self::transmit`] would take a packet now.
    fn has_room(&mut self) -> bool;

    /// The next payload; an urgent one if the peer has `paused` this end. With `None`, the next
    /// flush asks again.
    fn next_payload(
        &mut self,
        link: &mut L,
        work: &mut L::Work,
        paused: bool,
    ) -> Option<L::Payload>;

    /// Offers to send the next messages as one [`Tail::Reference`], from which the peer copies them
    /// itself. They may stand for up to `packets`. With no messages it is to be asked after an ack.
    fn prepare_reference(
        &mut self,
        _: &mut L,
        _: &mut L::Work,
        _packets: usize,
    ) -> Option<Referenced> {
        None
    }

    /// The next of those messages, whole.
    fn next_referenced(&mut self, _: &mut L, _: &mut L::Work) -> Option<L::Payload> {
        None
    }

    /// Sends `head` followed by `tail`, or drops them.
    fn transmit(&mut self, to: PeerIndex, link: &mut L, head: &[u8], tail: Tail<'_, L::Payload>);
}

/// What a reference names.
#[derive(Clone, Copy)]
pub struct Referenced {
    pub messages: usize,
    /// The data packets that each stands for, up to [`MAX_REFERENCED`](super::MAX_REFERENCED).
    pub fragments: usize,
}

/// What follows a packet's head.
pub enum Tail<'a, P> {
    Nothing,
    /// This end's address.
    Address,
    Payload(&'a P),
    /// What [`Sender::prepare_reference`] has just offered.
    Reference,
    /// That fragment, counted from 0, of a message whose reference was lost.
    Fragment(&'a P, usize),
}
