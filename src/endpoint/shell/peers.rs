//! The shell's part of the transport's table of peers.

use super::{
    super::{
        Peer,
        address::{MAX_RAILS, RailAddress},
    },
    reference::Guard,
};
use crate::{
    Error, Result,
    address::Mtu,
    buffers::Buffer,
    fabric::Route,
    poller::{Io, WaitList, WaitQueue},
    proto::{
        Mark,
        endpoint::{
            Outbox, Overflow, Payload, Record,
            transport::{Ending, Link, PeerIndex, Time, Transport, Want},
        },
    },
};
use std::sync::Arc;

/// How often stalled and clogged peers, and sends that were woken in vain, are looked for while
/// there may be any.
pub const REVIEW_INTERVAL: Time = 10_000_000;

pub type Peers = Transport<PeerState>;

/// Where one of this end's rails sends a peer's packets.
#[derive(Clone)]
pub struct Destination {
    pub address: RailAddress,
    pub route: Option<Arc<Route>>,
}

pub struct PeerState {
    first: Destination,
    /// For this end's further rails, if either end has any.
    further: Option<Box<[Destination; MAX_RAILS - 1]>>,
    pub overflow: Option<Box<Overflow>>,
    /// What its unexpected messages count for.
    pub unexpected: u32,
    /// Named receives and large messages that depend on it. It must be active while there are any.
    pub awaited: u32,
    /// Its `Work` has an `assembly`. Each packet asks this, so it is kept at hand.
    pub is_assembling: bool,
    pub history: History,
}

/// What has become of a peer. A flush or a ping keeps a copy, and sees its outcome in what differs.
#[derive(Clone, Copy, Default)]
pub struct History {
    /// The outboxes that it has had, and those of them that lost messages.
    pub outboxes: u32,
    pub losses: u32,
    /// The pings that it has answered, and how long the last took.
    pub answers: u16,
    pub round_trip: Time,
    /// The sessions that have ended, and how the last did.
    pub endings: u16,
    pub ending: Ending,
    /// Calls that name it fail, until it is heard from or added again.
    pub is_gone: bool,
    /// Messages were lost, and the user may not know.
    pub has_untold_loss: bool,
    /// The user has a handle to it.
    pub is_known: bool,
}

/// What is under way with an active peer.
#[derive(Default)]
pub struct Work {
    pub outbox: Outbox,
    /// It vouches for the references in flight, and must go before their buffers do.
    pub guard: Option<Guard>,
    /// The size of the packs in the outbox.
    pub pack_len: usize,
    /// The tag of a message of which some fragments have come, and a buffer with room for just all.
    pub assembly: Option<(u64, Buffer)>,
    /// Sends that wait for room in the backlog, and for a large message to be received.
    pub senders: WaitQueue,
    pub large_senders: WaitQueue,
    /// The tags that the peer has paused, each with the sends that wait for it.
    pub paused_tags: Vec<(u64, WaitQueue)>,
    pub flushers: WaitList,
    /// A send or a flush may wait for acks.
    pub has_waiters: bool,
    /// When a send was woken, if none has been accepted since.
    pub woken_at: Option<Time>,
    /// What was queued at the last review, and the oldest large message of that.
    pub reviewed: Option<(Mark, Option<u64>)>,
    /// The peer had not taken what was queued at the review before.
    pub is_clogged: bool,
    /// A send that waits may hold part of the pool.
    pub waits_in_pool: bool,
}

impl Work {
    /// Whether a send that waits may do so for long.
    pub fn is_held_up(&self) -> bool {
        self.is_clogged || !self.paused_tags.is_empty()
    }

    pub fn wake_all(&mut self, io: &mut Io) {
        let paused = self.paused_tags.iter_mut().map(|(_, queue)| queue);
        for queue in paused.chain([&mut self.senders, &mut self.large_senders]) {
            io.waiters.notify_up_to(queue, u64::MAX);
        }
        io.waiters.notify(&mut self.flushers);
        self.woken_at = None;
    }
}

impl PeerState {
    /// A peer with these rails, of which there is at least one. All get the smallest of their MTUs.
    pub fn at(rails: &[RailAddress]) -> Self {
        let mtu = rails.iter().map(|rail| rail.mtu).fold(Mtu::MAX, Ord::min);
        let address = |rail: usize| RailAddress { mtu, ..rails[rail % rails.len()] };
        let to = |rail| Destination { address: address(rail), route: None };
        let further = (rails.len() > 1).then(|| Box::new(std::array::from_fn(|rail| to(rail + 1))));
        let (overflow, unexpected, awaited, is_assembling, history) = Default::default();
        Self { first: to(0), further, overflow, unexpected, awaited, is_assembling, history }
    }

    #[inline]
    pub fn mtu(&self) -> Mtu {
        self.first.address.mtu
    }

    #[inline(always)]
    pub fn destination(&mut self, rail: usize) -> &mut Destination {
        if rail == 0 { &mut self.first } else { &mut self.further()[rail - 1] }
    }

    fn further(&mut self) -> &mut [Destination] {
        let like_first = |_| Destination { route: None, ..self.first };
        &mut **self.further.get_or_insert_with(|| Box::new(std::array::from_fn(like_first)))
    }
}

impl Link for PeerState {
    type Work = Work;
    type Payload = Payload;
    type Packet = Buffer;

    fn new(address: &[u8]) -> Option<Self> {
        RailAddress::from_wire(address).map(|rails| Self::at(&rails))
    }

    fn move_to(&mut self, new: Self) {
        (self.first, self.further) = (new.first, new.further);
    }

    #[inline]
    fn want(&self, work: &Work) -> Want {
        let awaits = self.awaited > 0 || self.is_assembling || !work.paused_tags.is_empty();
        // A send that was woken must still find those that wait behind it.
        work.outbox.want().max(if awaits || work.woken_at.is_some() {
            Want::Answer
        } else {
            Want::Nothing
        })
    }

    #[inline]
    fn acknowledge(&mut self, work: &mut Work, payload: &Payload) -> bool {
        work.outbox.acknowledge(payload);
        work.has_waiters
    }

    fn on_end(&mut self, work: &mut Work) {
        work.guard = None;
    }

    fn on_idle(&mut self, work: &mut Work) {
        work.guard = None;
        self.history.outboxes = self.history.outboxes.wrapping_add(1);
        (work.pack_len, work.has_waiters, work.reviewed, work.is_clogged) = Default::default();
    }

    #[inline]
    fn is_pausing(&self) -> bool {
        self.overflow.as_ref().is_some_and(|overflow| overflow.pauses_peer())
    }

    fn may_forget(&self) -> bool {
        (self.history.is_gone || !self.history.is_known) && self.unexpected == 0
    }
}

impl Peers {
    #[inline]
    pub fn handle(&self, index: PeerIndex) -> Peer {
        Peer { index, generation: self.identify(index).map_or(0, |(_, generation)| generation) }
    }

    #[inline]
    pub fn get(&mut self, peer: Peer) -> Option<&mut PeerState> {
        (self.identify(peer.index)?.1 == peer.generation).then(|| &mut self[peer.index])
    }

    #[inline]
    pub fn history(&mut self, peer: Peer) -> Result<&mut History> {
        self.get(peer).map(|peer| &mut peer.history).ok_or_else(invalid_handle)
    }

    /// Whether it may lack any of the user's messages.
    pub fn is_owed_messages(&mut self, index: PeerIndex) -> bool {
        self.active(index).is_some_and(|it| !it.work.outbox.backlog.is_settled())
    }

    /// Whether it has left a probe unanswered, as it does when it is stopped or dead.
    pub fn is_stalled(&self, index: PeerIndex) -> bool {
        self.ping_age(index) >= Some(REVIEW_INTERVAL)
    }

    pub fn send_control(&mut self, index: PeerIndex, record: Record) {
        if !self[index].history.is_gone {
            self.touch(index).outbox.control.push_back(record);
        }
    }
}

#[cold]
fn invalid_handle() -> Error {
    Error::invalid(
        "the peer handle is of another endpoint, or of a peer that was gone and has lost its \
         place in the table. Get a new one from `Endpoint::peer`",
    )
}
