//! What the transport asks of the shell: sending packets, and what becomes of peers.

use super::{
    super::{Peer, PeerEvent, address::RailAddress},
    inbox::{Body, Run},
    peers::Health,
    state::{Shell, State},
};
use crate::{
    Error, ErrorKind, Result,
    buffers::Buffer,
    poller::Io,
    proto::endpoint::{
        Payload,
        transport::{Change, Ending, Host, Name, PeerIndex, Tail, Want},
    },
};
use std::time::Duration;

/// The host of one call into the transport.
pub struct Context<'a> {
    pub state: &'a mut State,
    pub io: &'a mut Io,
    /// A pack that is not full stays for more messages.
    pub keeps_pack: bool,
}

impl State {
    #[inline]
    pub fn host<'a>(&'a mut self, io: &'a mut Io) -> Context<'a> {
        Context { state: self, io, keeps_pack: false }
    }

    fn answer_pings(&mut self, io: &mut Io, index: PeerIndex, outcome: &Result<Duration>) {
        for (_, ping) in self.pings.range_mut((index, 0)..=(index, u64::MAX)) {
            ping.outcome.get_or_insert_with(|| outcome.clone());
            io.waiters.notify(&mut ping.waiters);
        }
        if std::mem::replace(&mut self.peers[index].health, Health::Responsive) == Health::Stalled {
            self.inbox.to_fetch.append(&mut self.held_up);
            io.run_soon(self.id);
        }
    }

    /// Fails all that depends on a peer. What has arrived from it can still be received.
    fn end_peer(&mut self, io: &mut Io, index: PeerIndex, ending: Ending) {
        let error = self.error_of(ending);
        self.outgoing.retire_of(io, index);
        self.take_assembly(index);
        let Self { incoming, inbox, peers, .. } = self;
        // The next session starts with no tag paused.
        peers[index].overflow.iter_mut().for_each(|it| it.resume_tags().for_each(drop));
        if incoming.end_peer(io, peers, (index, ending), false) {
            let is_void = |run: &Run<Body>| {
                let transfer = run.transfer().map(|key| &incoming.transfers[key]);
                transfer.is_some_and(|it| it.ending.is_some() && it.is_announced())
            };
            for key in inbox.purge(peers, is_void).iter().filter_map(Run::transfer) {
                incoming.remove(peers, key);
            }
        }
        if peers[index].awaited > 0 {
            for key in inbox.posted.waiting(|pattern| pattern.source == Some(index.0)) {
                inbox.settle(io, peers, key, Err(error.clone()));
            }
        }
        if self.peers.drop_send_state(index, io) && self.refusal.is_some() {
            self.loss.get_or_insert_with(|| error.clone());
        }
        self.answer_pings(io, index, &Err(error));
        let peer = &mut self.peers[index];
        (peer.ending, peer.gone) = (ending, ending != Ending::Restarted);
    }
}

impl Host<Payload, Buffer> for Context<'_> {
    #[inline]
    fn has_room(&mut self) -> bool {
        self.state.rails.has_room()
    }

    #[inline]
    fn transmit(&mut self, index: PeerIndex, head: &[u8], tail: Tail<'_, Payload>) {
        let State { rails, peers, .. } = self.state;
        let (address, record, parts) = match tail {
            Tail::Nothing => (None, &None, &[][..]),
            Tail::Address => (Some(RailAddress::to_wire(&rails.addresses)), &None, &[][..]),
            Tail::Payload(payload) => (None, &payload.record, &payload.parts[..]),
        };
        let write = |to: &mut Buffer| {
            to.extend_from_slice(head);
            address.iter().for_each(|address| to.extend_from_slice(address));
            record.iter().for_each(|record| record.write(to));
        };
        rails.transmit::<false>(self.io, (index, &mut peers[index]), write, parts);
    }

    #[inline]
    fn want(&self, index: PeerIndex) -> Want {
        self.state.peers[index].want()
    }

    #[inline]
    fn next_payload(&mut self, index: PeerIndex, paused: bool) -> Option<Payload> {
        let room = self.state.packet_room(index);
        self.state.peers[index].send.as_mut()?.outbox.next_payload(room, (paused, !self.keeps_pack))
    }

    #[inline]
    fn acknowledged(&mut self, index: PeerIndex, payload: &Payload) {
        self.state.peers.progress += 1;
        if let Some(send) = &mut self.state.peers[index].send {
            send.outbox.acknowledge(payload);
            self.io.waiters.notify(&mut send.flushers);
            if self.io.waiters.any_parked() {
                self.state.wake_sender(self.io, index, false);
            }
        }
    }

    #[inline]
    fn deliver(&mut self, index: PeerIndex, packet: Buffer) -> bool {
        self.state.deliver(self.io, index, packet).is_some()
    }

    fn hold(&mut self, mut packet: Buffer, held: usize) -> Buffer {
        if self.state.is_short || held >= self.state.settings.rails[0].spec.receive_depth / 2 {
            self.io.allocator.move_out(&mut packet);
        }
        packet
    }

    #[inline]
    fn is_pausing(&self, index: PeerIndex) -> bool {
        self.state.peers[index].overflow.as_ref().is_some_and(|overflow| overflow.pauses_peer())
    }

    fn is_address(&self, address: &[u8]) -> bool {
        RailAddress::from_wire(address).is_some()
    }

    fn locate(&mut self, index: PeerIndex, address: &[u8], new: bool) {
        let State { peers, rails, .. } = self.state;
        let Some(at) = RailAddress::from_wire(address) else { return };
        let mtu_before = (!new).then(|| peers[index].mtu());
        peers.locate(index, &at, &rails.addresses, new);
        // Packs that were made for its last life would not fit.
        if mtu_before > Some(peers[index].mtu()) && peers.drop_send_state(index, self.io) {
            peers[index].ending = Ending::Restarted;
        }
    }

    fn may_forget(&self, index: PeerIndex) -> bool {
        let peer = &self.state.peers[index];
        (peer.gone || !peer.known) && peer.unexpected == 0 && peer.want() == Want::Nothing
    }

    fn idle(&mut self, index: PeerIndex) {
        self.state.peers.release_send_state(index, self.io);
    }

    fn changed(&mut self, index: PeerIndex, change: Change) {
        let Self { state, io, .. } = self;
        let (handle, peer) = (state.peers.handle(index), &mut state.peers[index]);
        let event = match change {
            Change::Answered(nanoseconds) => {
                return state.answer_pings(io, index, &Ok(Duration::from_nanos(nanoseconds)));
            }
            Change::Opened => {
                (peer.known, peer.gone) = (true, false);
                PeerEvent::Seen(handle)
            }
            Change::Restarted => {
                peer.gone = false;
                PeerEvent::Restarted(handle)
            }
            Change::Ended(ending) => {
                state.end_peer(io, index, ending);
                match ending {
                    Ending::Dismissed => return,
                    Ending::Goodbye => PeerEvent::SaidGoodbye(handle),
                    Ending::Restarted => PeerEvent::Restarted(handle),
                    Ending::Silent | Ending::Reset | Ending::Faulty => PeerEvent::Lost(handle),
                }
            }
        };
        state.events.push(event);
        io.waiters.notify(&mut state.events.waiters);
    }
}

impl Shell {
    /// Stages all that may be sent now, and sees to the timer.
    pub fn stage_packets(&mut self, io: &mut Io, keeps_pack: bool) {
        let Self { transport, state } = self;
        for (index, needs_header) in state.peers.touched.drain(..) {
            if needs_header { transport.ack_now(index) } else { transport.touch(index) }
        }
        transport.flush(state.clock.now, &mut Context { state, io, keeps_pack });
        state.run_by(io, transport.deadline());
        if state.rails.is_resolving() {
            io.run_on_wakeup(state.id);
        }
    }

    #[inline]
    pub fn has_packets_due(&self) -> bool {
        self.transport.needs_flush() || !self.state.peers.touched.is_empty()
    }

    pub fn add_peer(&mut self, io: &mut Io, name: Name, at: &[RailAddress]) -> Result<Peer> {
        self.state.check_running()?;
        let added = self.transport.add(name, &RailAddress::to_wire(at), &mut self.state.host(io));
        let message = "the endpoint's table of peers is full: `forget` some, or raise `max_peers`";
        let index = added.ok_or_else(|| Error::new(ErrorKind::OutOfResources, message))?;
        let peer = &mut self.state.peers[index];
        peer.dropped &= !std::mem::take(&mut peer.gone);
        peer.known = true;
        io.run_soon(self.state.id);
        Ok(self.state.peers.handle(index))
    }

    pub fn forget(&mut self, io: &mut Io, peer: Peer) {
        if self.state.peers.get(peer).is_some() && self.state.aborted.is_none() {
            self.dismiss(io, peer.index);
            self.state.rails.ring_doorbell(io);
            io.run_soon(self.state.id);
        }
    }

    /// Ends a session at once. A peer that may lack messages must not take that for a goodbye.
    pub fn dismiss(&mut self, io: &mut Io, index: PeerIndex) {
        self.transport.read_acks(&mut self.state.host(io));
        match &self.state.peers[index] {
            peer if peer.gone => {}
            peer if peer.is_owed_messages() => {
                self.transport.reset(index, &mut self.state.host(io))
            }
            _ => self.transport.dismiss(index, &mut self.state.host(io)),
        }
    }
}
