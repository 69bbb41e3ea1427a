//! What the shell knows about each peer, beside the protocol's state.

use super::{
    super::{
        Peer,
        address::LaneAddress,
        protocol::{Ending, PeerIndex, Want},
        record::Record,
    },
    outbox::Outbox,
};
use crate::{Error, ErrorKind, Result, address::Mtu, fabric::Route, poller::Engine};
use std::sync::Arc;

/// Emptied outboxes are kept for the next peer, up to so many.
const SPARE_OUTBOXES: usize = 1024;

/// Where one of this end's lanes sends a peer's packets.
pub struct Target {
    pub address: LaneAddress,
    pub route: Option<Arc<Route>>,
}

pub struct Contact {
    pub first_target: Target,
    /// Those of further lanes. It is boxed twice so that it costs others one word.
    pub further_targets: Option<Box<Box<[Target]>>>,
    pub outbox: Option<Box<Outbox>>,
    generation: u32,
    /// What its unexpected messages count for.
    pub waiting: u32,
    /// Named receives, large messages and half-arrived ones that depend on it.
    pub awaited: u32,
    pub assembly: Option<u32>,
    /// The serial of the last outbox that was dropped with messages in it.
    pub dropped_serial: u32,
    /// While it is asked to pause: how many packets of messages it has sent since.
    pub pause: Option<u8>,
    pub on_paused_list: bool,
    /// How its last session ended.
    pub ending: Ending,
    /// Calls that name it fail, until it is heard from or added again.
    pub gone: bool,
    /// Messages were dropped, and the user may not know.
    pub dropped: bool,
    /// The user has a handle to it.
    pub known: bool,
}

impl Contact {
    /// The smallest of both ends' lanes.
    #[inline]
    pub fn mtu(&self) -> Mtu {
        self.first_target.address.mtu
    }

    #[inline]
    pub fn target(&mut self, lane: usize) -> &mut Target {
        match (lane.checked_sub(1), &mut self.further_targets) {
            (Some(place), Some(further)) => &mut further[place],
            _ => &mut self.first_target,
        }
    }

    #[inline]
    pub fn want(&self) -> Want {
        let awaited = if self.awaited > 0 { Want::Answer } else { Want::Nothing };
        self.outbox.as_ref().map_or(awaited, |outbox| outbox.want().max(awaited))
    }
}

pub struct Contacts {
    table: Vec<Contact>,
    #[expect(clippy::vec_box, reason = "they are lent as boxes")]
    spare: Vec<Box<Outbox>>,
    outboxes_lent: usize,
    /// Counts the times that a peer took something.
    pub progress: u64,
    last_serial: u32,
    last_generation: u32,
    /// Peers for the protocol to look at, and those that it must tell that their pause is over.
    pub touched: Vec<PeerIndex>,
    pub resumed: Vec<PeerIndex>,
}

impl Contacts {
    /// A random first generation keeps other endpoints' handles out.
    pub fn new(first_generation: u32) -> Self {
        let (table, spare, touched, resumed) = Default::default();
        let (outboxes_lent, last_serial, last_generation) = (0, 0, first_generation);
        Self {
            table,
            spare,
            outboxes_lent,
            progress: 0,
            last_serial,
            last_generation,
            touched,
            resumed,
        }
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Says where a peer is, for each of this end's `lanes`, whose smallest MTU is `mtu`.
    pub fn locate(&mut self, index: PeerIndex, at: &[LaneAddress], lanes: (usize, Mtu), new: bool) {
        let (lanes, mtu) = lanes;
        let mtu = at.iter().map(|lane| lane.mtu).fold(mtu, Ord::min);
        let target = |lane: usize| Target {
            address: LaneAddress { mtu, ..at[lane % at.len()] },
            route: None,
        };
        let further_targets = (lanes > 1).then(|| Box::new((1..lanes).map(target).collect()));
        if !new {
            let contact = &mut self[index];
            (contact.first_target, contact.further_targets) = (target(0), further_targets);
            return;
        }
        self.last_generation = self.last_generation.wrapping_add(1);
        let contact = Contact {
            first_target: target(0),
            further_targets,
            outbox: None,
            generation: self.last_generation,
            waiting: 0,
            awaited: 0,
            assembly: None,
            dropped_serial: 0,
            pause: None,
            on_paused_list: false,
            ending: Ending::Dismissed,
            gone: false,
            dropped: false,
            known: false,
        };
        if let Some(old) = self.table.get_mut(index.get()) {
            return *old = contact;
        }
        if self.table.len() == self.table.capacity() {
            self.table.reserve_exact(self.table.len() / 8 + 4);
        }
        self.table.push(contact);
    }

    #[inline]
    pub fn handle(&self, index: PeerIndex) -> Peer {
        Peer { index, generation: self[index].generation }
    }

    #[inline]
    pub fn get(&mut self, peer: Peer) -> Option<&mut Contact> {
        self.table.get_mut(peer.index.get()).filter(|found| found.generation == peer.generation)
    }

    #[inline]
    pub fn check(&mut self, peer: Peer) -> Result<&mut Contact> {
        self.get(peer).ok_or_else(|| {
            Error::invalid(
                "the peer handle is of another endpoint, or of a peer that was gone and has lost \
                 its place in the table. Get a new one from `Endpoint::peer`",
            )
        })
    }

    #[inline]
    pub fn outbox(&mut self, index: PeerIndex) -> &mut Outbox {
        self.table[index.get()].outbox.get_or_insert_with(|| {
            let mut outbox = self.spare.pop().unwrap_or_default();
            self.last_serial = self.last_serial.wrapping_add(1).max(1);
            outbox.serial = self.last_serial;
            self.outboxes_lent += 1;
            outbox
        })
    }

    pub fn has_outboxes(&self) -> bool {
        self.outboxes_lent > 0
    }

    pub fn owes_messages(&self) -> bool {
        self.table.iter().flat_map(|contact| &contact.outbox).any(|outbox| outbox.has_messages())
    }

    /// Wakes those that wait for an outbox to move on, and takes it back if it is empty.
    #[inline]
    pub fn note_progress(&mut self, index: PeerIndex, engine: &mut Engine) {
        self.progress += 1;
        let lent = &mut self.table[index.get()].outbox;
        lent.iter_mut().for_each(|outbox| engine.notify(&mut outbox.waiters));
        if let Some(outbox) = lent.take_if(|outbox| outbox.is_finished()) {
            self.outboxes_lent -= 1;
            if self.spare.len() < SPARE_OUTBOXES {
                self.spare.push(outbox);
            }
        }
    }

    /// Frees what was to be sent to a peer, and says whether messages were among it.
    pub fn drop_outbox(&mut self, index: PeerIndex, engine: &mut Engine) -> bool {
        let contact = &mut self.table[index.get()];
        let Some(mut outbox) = contact.outbox.take() else { return false };
        self.outboxes_lent -= 1;
        engine.notify(&mut outbox.waiters);
        if outbox.has_messages() {
            (contact.dropped, contact.dropped_serial) = (true, outbox.serial);
        }
        outbox.has_messages()
    }

    pub fn send_control(&mut self, index: PeerIndex, record: Record) {
        self.outbox(index).push_control(record);
        self.touched.push(index);
    }
}

impl std::ops::Index<PeerIndex> for Contacts {
    type Output = Contact;

    #[inline]
    fn index(&self, index: PeerIndex) -> &Contact {
        &self.table[index.get()]
    }
}

impl std::ops::IndexMut<PeerIndex> for Contacts {
    #[inline]
    fn index_mut(&mut self, index: PeerIndex) -> &mut Contact {
        &mut self.table[index.get()]
    }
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
