//! The protocol's host: all of the shell's state but the protocol itself.

use super::{
    super::{
        PeerEvent,
        address::LaneAddress,
        protocol::{Change, Ending, Host, PeerIndex, Tail, Want, wire::DATA_HEADER_LEN},
    },
    contacts::{Contacts, error_of},
    delivery::Assembly,
    inbox::{Content, Inbox, Item},
    incoming::{Stage, Transfers},
    lanes::Lanes,
    outbox::{Payload, Room},
    outgoing::Outgoing,
    parts::Kept,
};
use crate::{
    Error, Result,
    poller::{Engine, EventLog, WaitList},
};
use slab::Slab;
use std::{collections::BTreeMap, time::Duration};

/// A ping that is under way.
#[derive(Default)]
pub struct Ping {
    pub outcome: Option<Result<Duration>>,
    pub waiters: WaitList,
}

pub struct Office {
    pub lanes: Lanes,
    pub contacts: Contacts,
    pub inbox: Inbox,
    pub assemblies: Slab<Assembly>,
    pub transfers: Transfers,
    pub outgoing: Outgoing,
    pub pings: BTreeMap<(PeerIndex, u64), Ping>,
    pub events: EventLog<PeerEvent>,
    /// Why it takes no more calls.
    pub refusal: Option<Error>,
    /// The first loss of messages since it began to close.
    pub loss: Option<Error>,
    /// How many of a message's buffers fit into a packet.
    pub packet_parts: usize,
    /// The pool memory of one packet.
    pub packet_size: usize,
    /// So many early packets may stay in pool buffers.
    pub held_in_pool: usize,
    /// A pack that is not full stays for more messages.
    pub keep_open: bool,
}

impl Office {
    #[inline]
    pub fn room(&self, index: PeerIndex) -> Room {
        Room {
            bytes: self.contacts[index].mtu().bytes() - DATA_HEADER_LEN,
            parts: self.packet_parts,
        }
    }

    /// The error of what a session's end cut short. An endpoint that has stopped gives its cause.
    pub fn error_of(&self, ending: Ending) -> Error {
        let own = self.refusal.clone().filter(|_| ending == Ending::Dismissed);
        own.unwrap_or_else(|| error_of(ending))
    }

    fn answer_pings(&mut self, index: PeerIndex, outcome: &Result<Duration>, engine: &mut Engine) {
        for (_, ping) in self.pings.range_mut((index, 0)..=(index, u64::MAX)) {
            ping.outcome.get_or_insert_with(|| outcome.clone());
            engine.notify(&mut ping.waiters);
        }
    }

    /// Fails all that depends on a peer. What has arrived from it can still be received.
    fn end_peer(&mut self, index: PeerIndex, ending: Ending, engine: &mut Engine) {
        let error = self.error_of(ending);
        if self.contacts.drop_outbox(index, engine) && self.refusal.is_some() {
            self.loss.get_or_insert_with(|| error.clone());
        }
        self.outgoing.end_peer(index, engine);
        self.drop_assembly(index);
        if self.transfers.end_peer((index, ending), false, &mut self.contacts, engine) {
            let transfers = &self.transfers.all;
            let is_void = |item: &Item| {
                matches!(item.content, Content::Offer(key)
                    if transfers[key].ending.is_some() && transfers[key].stage == Stage::Offered)
            };
            for item in self.inbox.purge(is_void, &mut self.contacts) {
                let Content::Offer(key) = item.content else { continue };
                self.transfers.remove(key, &mut self.contacts);
            }
        }
        if self.contacts[index].awaited > 0 {
            for key in self.inbox.posted.waiting(|pattern| pattern.source == Some(index.0)) {
                self.inbox.settle(key, Err(error.clone()), &mut self.contacts, engine);
            }
        }
        self.answer_pings(index, &Err(error), engine);
        let contact = &mut self.contacts[index];
        (contact.ending, contact.gone) = (ending, ending != Ending::Restarted);
    }
}

/// The office and the engine together, for the length of one call into the protocol.
pub struct Desk<'a>(pub &'a mut Office, pub &'a mut Engine);

impl Host for Desk<'_> {
    type Payload = Payload;
    type Packet = Kept;

    #[inline]
    fn has_room(&mut self) -> bool {
        self.0.lanes.has_room()
    }

    #[inline]
    fn transmit(&mut self, peer: PeerIndex, head: &[u8], tail: Tail<'_, Payload>) {
        self.0.lanes.transmit((peer, &mut self.0.contacts[peer]), head, tail, self.1);
    }

    #[inline]
    fn want(&self, peer: PeerIndex) -> Want {
        self.0.contacts[peer].want()
    }

    #[inline]
    fn next_payload(&mut self, peer: PeerIndex, paused: bool) -> Option<Payload> {
        let room = self.0.room(peer);
        self.0.contacts[peer].outbox.as_mut()?.next_payload(room, paused, self.0.keep_open)
    }

    #[inline]
    fn acknowledged(&mut self, peer: PeerIndex, payload: Payload) {
        if let Some(outbox) = &mut self.0.contacts[peer].outbox {
            outbox.acknowledge(payload);
            self.0.contacts.note_progress(peer, self.1);
        }
    }

    #[inline]
    fn deliver(&mut self, peer: PeerIndex, packet: Kept) -> bool {
        self.0.deliver(peer, packet, self.1)
    }

    fn hold(&mut self, mut packet: Kept, held: usize) -> Kept {
        if held >= self.0.held_in_pool {
            packet.move_to_heap();
        }
        packet
    }

    #[inline]
    fn is_pausing(&self, peer: PeerIndex) -> bool {
        self.0.contacts[peer].pause.is_some()
    }

    fn is_address(&self, address: &[u8]) -> bool {
        LaneAddress::from_wire(address).is_some()
    }

    fn locate(&mut self, peer: PeerIndex, address: &[u8], new: bool) {
        let Self(office, engine) = self;
        let Some(lanes) = LaneAddress::from_wire(address) else { return };
        let mtu_before = (!new).then(|| office.contacts[peer].mtu());
        office.contacts.locate(peer, &lanes, office.lanes.shape(), new);
        // Packs that were made for its last life would not fit.
        if mtu_before > Some(office.contacts[peer].mtu())
            && office.contacts.drop_outbox(peer, engine)
        {
            office.contacts[peer].ending = Ending::Restarted;
        }
    }

    fn may_forget(&self, peer: PeerIndex) -> bool {
        let contact = &self.0.contacts[peer];
        (contact.gone || !contact.known) && contact.waiting == 0 && contact.want() == Want::Nothing
    }

    fn changed(&mut self, index: PeerIndex, change: Change) {
        let Self(office, engine) = self;
        let (peer, contact) = (office.contacts.handle(index), &mut office.contacts[index]);
        let event = match change {
            Change::Answered(nanoseconds) => {
                return office.answer_pings(index, &Ok(Duration::from_nanos(nanoseconds)), engine);
            }
            Change::Met => {
                (contact.known, contact.gone) = (true, false);
                PeerEvent::Seen(peer)
            }
            Change::Reborn => {
                contact.gone = false;
                PeerEvent::Restarted(peer)
            }
            Change::Ended(ending) => {
                office.end_peer(index, ending, engine);
                match ending {
                    Ending::Dismissed => return,
                    Ending::Goodbye => PeerEvent::SaidGoodbye(peer),
                    Ending::Restarted => PeerEvent::Restarted(peer),
                    Ending::Silent | Ending::Reset | Ending::Faulty => PeerEvent::Lost(peer),
                }
            }
        };
        office.events.push(event);
        engine.notify(&mut office.events.waiters);
    }
}
