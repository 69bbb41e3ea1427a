//! What the shell knows about each peer, beside the transport's state.

use super::super::{Peer, address::RailAddress};
use crate::{
    Error, ErrorKind, Result,
    address::Mtu,
    fabric::Route,
    poller::{Io, WaitList, WaitQueue},
    proto::{
        Mark,
        endpoint::{
            Outbox, Overflow, Record,
            transport::{Ending, PeerIndex, Time, Want},
        },
    },
};
use std::sync::Arc;

/// Emptied send states are kept for the next peer, up to so many.
const MAX_SPARE: usize = 1024;

/// Where one of this end's rails sends a peer's packets.
pub struct Destination {
    pub address: RailAddress,
    pub route: Option<Arc<Route>>,
}

/// A peer has one only while something is under way with it.
#[derive(Default)]
pub struct SendState {
    pub outbox: Outbox,
    /// Tells this use of it from earlier ones.
    pub serial: u32,
    /// Sends that wait for room in the backlog, and for a large message to be received.
    pub senders: WaitQueue,
    pub large_senders: WaitQueue,
    /// The tags that the peer has paused, each with the sends that wait for it.
    pub paused_tags: Vec<(u64, WaitQueue)>,
    pub flushers: WaitList,
    /// When a send was woken, if none has been accepted since.
    pub woken_at: Option<Time>,
    /// What was queued at the last review, and the oldest large message of that.
    pub reviewed: Option<(Mark, Option<u64>)>,
    /// The peer had not taken what was queued at the review before.
    pub is_clogged: bool,
    /// A send that waits may hold part of the pool.
    pub waits_in_pool: bool,
}

impl SendState {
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

/// Whether a peer that has announced a large message is there to send it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Responsive,
    Probed,
    Stalled,
}

pub struct PeerState {
    pub first: Destination,
    /// For further rails. It is boxed twice so that it costs others one word.
    further: Option<Box<Box<[Destination]>>>,
    pub send: Option<Box<SendState>>,
    pub overflow: Option<Box<Overflow>>,
    generation: u32,
    /// What its unexpected messages count for.
    pub unexpected: u32,
    /// Named receives, large messages and half-arrived ones that depend on it.
    pub awaited: u32,
    pub assembly: Option<u32>,
    /// The serial of the last send state that lost messages.
    pub dropped_serial: u32,
    pub health: Health,
    /// How its last session ended.
    pub ending: Ending,
    /// Calls that name it fail, until it is heard from or added again.
    pub gone: bool,
    /// Messages were dropped, and the user may not know.
    pub dropped: bool,
    /// The user has a handle to it.
    pub known: bool,
}

impl PeerState {
    /// The smallest of both ends' rails.
    #[inline]
    pub fn mtu(&self) -> Mtu {
        self.first.address.mtu
    }

    #[inline]
    pub fn destination(&mut self, rail: usize) -> &mut Destination {
        match (rail.checked_sub(1), &mut self.further) {
            (Some(place), Some(further)) => &mut further[place],
            _ => &mut self.first,
        }
    }

    #[inline]
    pub fn want(&self) -> Want {
        let (want, paused) = match &self.send {
            Some(send) => (send.outbox.want(), !send.paused_tags.is_empty()),
            None => (Want::Nothing, false),
        };
        want.max(if self.awaited > 0 || paused { Want::Answer } else { Want::Nothing })
    }

    /// Whether it may lack any of the user's messages.
    pub fn is_owed_messages(&self) -> bool {
        self.send.as_ref().is_some_and(|send| !send.outbox.backlog.is_settled())
    }
}

#[derive(Default)]
pub struct Peers {
    table: Vec<PeerState>,
    #[expect(clippy::vec_box, reason = "peers hold them as boxes")]
    spare: Vec<Box<SendState>>,
    last_serial: u32,
    last_generation: u32,
    /// Counts the times that a peer took something.
    pub progress: u64,
    /// Peers for the transport to look at, each with whether it must be sent a header.
    pub touched: Vec<(PeerIndex, bool)>,
}

impl Peers {
    /// A random first generation keeps other endpoints' handles out.
    pub fn new(first_generation: u32) -> Self {
        Self { last_generation: first_generation, ..Self::default() }
    }

    pub fn indices(&self) -> impl ExactSizeIterator<Item = PeerIndex> + use<> {
        (0..self.table.len() as u32).map(PeerIndex)
    }

    pub fn iter(&self) -> impl Iterator<Item = &PeerState> {
        self.table.iter()
    }

    /// Says that a peer is `at` these rails, for each of this end's `own`.
    pub fn locate(&mut self, index: PeerIndex, at: &[RailAddress], own: &[RailAddress], new: bool) {
        let mtu = at.iter().chain(own).map(|rail| rail.mtu).fold(Mtu::MAX, Ord::min);
        let destination = |rail: usize| Destination {
            address: RailAddress { mtu, ..at[rail % at.len()] },
            route: None,
        };
        let first = destination(0);
        let further = (own.len() > 1).then(|| Box::new((1..own.len()).map(destination).collect()));
        if !new {
            let peer = &mut self[index];
            return (peer.first, peer.further) = (first, further);
        }
        self.last_generation = self.last_generation.wrapping_add(1);
        let peer = PeerState {
            first,
            further,
            send: None,
            overflow: None,
            generation: self.last_generation,
            unexpected: 0,
            awaited: 0,
            assembly: None,
            dropped_serial: 0,
            health: Health::Responsive,
            ending: Ending::Dismissed,
            gone: false,
            dropped: false,
            known: false,
        };
        if let Some(old) = self.table.get_mut(index.get()) {
            return *old = peer;
        }
        if self.table.len() == self.table.capacity() {
            self.table.reserve_exact(self.table.len() / 8 + 4);
        }
        self.table.push(peer);
    }

    #[inline]
    pub fn handle(&self, index: PeerIndex) -> Peer {
        Peer { index, generation: self[index].generation }
    }

    #[inline]
    pub fn get(&mut self, peer: Peer) -> Option<&mut PeerState> {
        self.table.get_mut(peer.index.get()).filter(|found| found.generation == peer.generation)
    }

    #[inline]
    pub fn check(&mut self, peer: Peer) -> Result<&mut PeerState> {
        self.get(peer).ok_or_else(invalid_handle)
    }

    #[inline]
    pub fn send_state(&mut self, index: PeerIndex) -> &mut SendState {
        self.table[index.get()].send.get_or_insert_with(|| {
            let mut send = self.spare.pop().unwrap_or_default();
            self.last_serial = self.last_serial.wrapping_add(1).max(1);
            (send.serial, send.reviewed, send.is_clogged) = (self.last_serial, None, false);
            send
        })
    }

    /// Takes a peer's send state back, if that is empty and no woken send is about to use it.
    pub fn release_send_state(&mut self, index: PeerIndex, io: &mut Io) {
        if let Some(mut send) =
            self[index].send.take_if(|send| send.outbox.is_finished() && send.woken_at.is_none())
        {
            send.wake_all(io);
            if self.spare.len() < MAX_SPARE {
                self.spare.push(send);
            }
        }
    }

    /// Frees what was to be sent to a peer, and says whether messages were among it.
    pub fn drop_send_state(&mut self, index: PeerIndex, io: &mut Io) -> bool {
        let peer = &mut self[index];
        let is_owed = peer.is_owed_messages();
        if let Some(mut send) = peer.send.take() {
            send.wake_all(io);
            if is_owed {
                (peer.dropped, peer.dropped_serial) = (true, send.serial);
            }
        }
        is_owed
    }

    pub fn send_control(&mut self, index: PeerIndex, record: Record) {
        if !self[index].gone {
            self.send_state(index).outbox.control.push_back(record);
            self.touched.push((index, false));
        }
    }
}

impl std::ops::Index<PeerIndex> for Peers {
    type Output = PeerState;

    #[inline]
    fn index(&self, index: PeerIndex) -> &PeerState {
        &self.table[index.get()]
    }
}

impl std::ops::IndexMut<PeerIndex> for Peers {
    #[inline]
    fn index_mut(&mut self, index: PeerIndex) -> &mut PeerState {
        &mut self.table[index.get()]
    }
}

#[cold]
fn invalid_handle() -> Error {
    Error::invalid(
        "the peer handle is of another endpoint, or of a peer that was gone and has lost its \
         place in the table. Get a new one from `Endpoint::peer`",
    )
}

/// The error of an operation that a session's end cut short.
#[cold]
pub fn error_of(ending: Ending) -> Error {
    let (kind, message) = match ending {
        Ending::Silent => (
            ErrorKind::PeerLost,
            "the peer did not answer within the endpoint's `peer_timeout`: it died, the path to it \
             is cut, or it speaks another version of the endpoint protocol. `Endpoint::peer` lets you try it again",
        ),
        Ending::Reset => (
            ErrorKind::PeerLost,
            "the peer has taken this endpoint for lost, or has left with messages for it \
             undelivered. `Endpoint::peer` lets you try it again",
        ),
        Ending::Restarted => (
            ErrorKind::PeerLost,
            "the peer has restarted, and what was under way is lost. New messages reach it",
        ),
        Ending::Goodbye => (ErrorKind::Disconnected, "the peer has closed its endpoint"),
        Ending::Dismissed => (ErrorKind::Closed, "the peer was forgotten by this endpoint"),
        Ending::Faulty => (ErrorKind::Protocol, "the peer has broken the endpoint protocol"),
    };
    Error::new(kind, message)
}
