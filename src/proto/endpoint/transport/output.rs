//! What is sent to a peer, and when.

use super::{
    Link, MAX_REFERENCED, MAX_WINDOW, PeerIndex, Referenced, Sender, Tail, Time, Transport, Want,
    credits::FIRST_CREDIT,
    path::LEAST_PROBE_DELAY,
    peer::{Owed, Phase},
    state::{ActivePeer, STAMP_UNIT},
    wire::{ACK_NOW, ACK_SOON, Body, Head, Header, PAUSE, REPEAT_SEEN},
};

/// From this many probes on, a hello goes with each: a restarted peer can answer nothing else.
const PROBES_BEFORE_HELLO: u8 = 3;

impl<L: Link> Transport<L> {
    /// Sends what is due, to each peer in turn, while there is room. A peer with nothing left under
    /// way becomes idle, and any other gets its timer.
    #[inline]
    pub fn flush(&mut self, sender: &mut impl Sender<L>) {
        while let Some(&(index, head)) = self.last_packets.front() {
            if !sender.has_room() {
                return;
            }
            self.last_packets.pop_front();
            self.common.counters.sent += 1;
            sender.transmit(index, &mut self[index], head.bytes(), Tail::Nothing);
        }
        for _ in 0..self.due.len() {
            let Some(index) = self.due.pop_front() else { break };
            let mut it = self.activate(index);
            it.active.listed = it.serve(sender).is_none();
            if it.active.listed {
                self.due.push_back(index);
                self.set_timer(index);
                if !sender.has_room() {
                    break;
                }
            } else if it.is_idle() {
                it.link.on_idle(&mut it.active.work);
                let key = it.active.peer.take().and(it.peer.active.take());
                self.spare.extend(key);
                self.shrink();
            } else {
                self.set_timer(index);
            }
        }
    }

    /// The head of a data packet that the caller sends without a flush, if the peer can take it at once
    /// and the user's state `is_clear`. [`Self::end_lone`] must follow.
    #[inline(always)]
    pub fn begin_lone(
        &mut self,
        index: PeerIndex,
        is_clear: impl FnOnce(&L::Work) -> bool,
    ) -> Option<Head> {
        (self.peer(index).phase == Phase::Open).then_some(())?;
        let mut it = self.activate(index);
        let is_usual = !(it.active.watch.leaving || it.peer.paused || it.active.flight.has_lost());
        let has_room = it.active.flight.packets.len() < it.limit();
        (is_usual && has_room && is_clear(&it.active.work)).then_some(())?;
        let sequence = it.peer.next_sequence;
        Some(Head::new(it.data_header(ACK_SOON), Body::Data { sequence }))
    }

    /// Keeps the payload of that packet. It is on its way, so this adds nothing to its latency.
    #[inline(always)]
    pub fn end_lone(&mut self, index: PeerIndex, payload: impl FnOnce(&mut L::Work) -> L::Payload) {
        let mut it = self.activate(index);
        it.number(1);
        it.active.watch.unasked = 0;
        it.active.flight.push(payload(&mut it.active.work), it.common.last_stamp);
        // A timer that is nearly soon enough stays, as the delay varies with each round trip.
        let wait = it.active.timer.unwrap_or(Time::MAX).saturating_sub(it.common.now);
        if wait > LEAST_PROBE_DELAY && wait > 2 * it.peer.path.probe_delay() {
            self.touch(index);
        }
        self.read_acks();
    }
}

impl<L: Link> ActivePeer<'_, L> {
    /// `None` if the sender ran out of room, or held a payload back.
    #[inline]
    fn serve(&mut self, sender: &mut impl Sender<L>) -> Option<()> {
        if self.may_send() {
            self.resend(sender)?;
            self.send_new(sender)?;
        }
        if self.is_idle() {
            // An idle peer is not greeted, though its own greeting is answered.
            self.active.watch.probe_due = false;
            if self.peer.phase == Phase::Unpaired {
                self.peer.owed = Owed::Nothing;
            }
        }
        if self.active.watch.probe_due || self.peer.owed == Owed::Now {
            sender.has_room().then(|| self.send_control(sender))?;
        }
        Some(())
    }

    #[inline]
    fn may_send(&self) -> bool {
        self.peer.phase == Phase::Open && !self.active.watch.leaving
    }

    #[inline]
    fn has_window(&self) -> bool {
        self.active.flight.in_flight() < self.peer.path.window()
    }

    /// Whether both the receiver and the network have room for a new packet.
    #[inline]
    fn has_credit(&self) -> bool {
        let credit = usize::from(self.peer.credit).min(MAX_WINDOW);
        self.active.flight.packets.len() < credit && self.has_window()
    }

    /// How many packets may be under way while none is lost or held.
    #[inline]
    fn limit(&self) -> usize {
        usize::from(self.peer.credit).min(self.peer.path.window())
    }

    #[inline]
    fn resend(&mut self, sender: &mut impl Sender<L>) -> Option<()> {
        while self.active.flight.has_lost() && self.has_window() {
            sender.has_room().then_some(())?;
            let (header, flight) = (self.data_header(ACK_NOW), &mut self.active.flight);
            let oldest = self.peer.next_sequence.wrapping_sub(flight.packets.len() as u32);
            let (place, tail) = flight.resend(self.common.last_stamp)?;
            let head =
                Head::new(header, Body::Data { sequence: oldest.wrapping_add(place as u32) });
            sender.transmit(self.index, self.link, head.bytes(), tail);
            self.common.counters.resent += 1;
        }
        Some(())
    }

    #[inline]
    fn send_new(&mut self, sender: &mut impl Sender<L>) -> Option<()> {
        while self.has_more() && self.has_credit() {
            sender.has_room().then_some(())?;
            // A reference takes one place in the peer's ring, and so may go beyond the credit.
            let room = MAX_REFERENCED.min(MAX_WINDOW - self.active.flight.packets.len());
            let (work, paused) = (&mut self.active.work, self.peer.paused);
            match (!paused).then(|| sender.prepare_reference(self.link, work, room)).flatten() {
                Some(Referenced { messages: 0, .. }) => break,
                Some(referenced) => self.send_reference(sender, referenced)?,
                None => {
                    let payload = sender.next_payload(self.link, work, paused)?;
                    let sequence = self.number(1);
                    let head = Head::new(self.new_data_header(1), Body::Data { sequence });
                    sender.transmit(self.index, self.link, head.bytes(), Tail::Payload(&payload));
                    self.active.flight.push(payload, self.common.last_stamp);
                }
            }
        }
        Some(())
    }

    #[inline(never)]
    fn send_reference(&mut self, sender: &mut impl Sender<L>, what: Referenced) -> Option<()> {
        let count = what.messages * what.fragments;
        let body = Body::Reference { sequence: self.number(count), count: count as u8 };
        for _ in 0..what.messages {
            let message = sender.next_referenced(self.link, &mut self.active.work)?;
            // They are stamped ahead of the reference, so its echo without their ack shows their loss.
            self.active.flight.push_referenced(message, what.fragments, self.common.last_stamp);
        }
        let head = Head::new(self.new_data_header(count), body);
        sender.transmit(self.index, self.link, head.bytes(), Tail::Reference);
        Some(())
    }

    #[inline]
    fn has_more(&self) -> bool {
        self.want() >= if self.peer.paused { Want::SendUrgently } else { Want::Send }
    }

    /// Gives the first sequence number of `count` packets that are about to join the flight.
    #[inline(always)]
    fn number(&mut self, count: usize) -> u32 {
        if self.active.flight.packets.is_empty() {
            self.active.watch.since = self.common.now;
            self.peer.expire_credit(self.common.now);
        }
        let first = self.peer.next_sequence;
        self.peer.next_sequence = first.wrapping_add(count as u32);
        first
    }

    /// The header for `count` new packets. It asks for an ack four times in each window, and at the end.
    #[inline(always)]
    fn new_data_header(&mut self, count: usize) -> Header {
        let unasked = usize::from(self.active.watch.unasked) + count;
        let asks = unasked >= self.limit() / 4;
        let flags = if self.has_more() { ACK_NOW * u8::from(asks) } else { ACK_SOON };
        self.active.watch.unasked = if flags == 0 { unasked as u8 } else { 0 };
        self.data_header(flags)
    }

    #[inline(always)]
    fn data_header(&mut self, flags: u8) -> Header {
        self.common.counters.data_sent += 1;
        // An echo without the list of held packets would make them look lost.
        self.header(flags, self.active.reorder.held() == 0)
    }

    /// The header of a packet that is about to leave, with a new stamp.
    #[inline(always)]
    fn header(&mut self, flags: u8, answers: bool) -> Header {
        let Self { peer, link, active, common, .. } = self;
        common.counters.sent += 1;
        common.last_stamp =
            (common.last_stamp + STAMP_UNIT).max(common.now.next_multiple_of(STAMP_UNIT));
        let mut header = Header::addressed(peer.remote_index, peer.remote_token);
        header.flags = flags | if link.is_pausing() { PAUSE } else { 0 };
        let held = if active.reorder.held() == 0 { 0 } else { active.reorder.len() };
        header.credit = common.credits.grant(held);
        header.ack = peer.expected.into();
        header.stamp = ((common.last_stamp / STAMP_UNIT) as u32).into();
        if answers {
            header.echo = std::mem::take(&mut peer.echo).into();
            header.flags |= if std::mem::take(&mut peer.repeat_seen) { REPEAT_SEEN } else { 0 };
            peer.owed = Owed::Nothing;
        }
        header
    }

    /// Sends an ack, a probe, a hello or a goodbye.
    fn send_control(&mut self, sender: &mut impl Sender<L>) {
        let (held, watch) = (self.active.reorder.held(), &mut self.active.watch);
        let probing = std::mem::take(&mut watch.probe_due);
        let doubtful = probing && watch.probes >= PROBES_BEFORE_HELLO;
        let body = if probing && watch.leaving { Body::Goodbye } else { Body::Ack { held } };
        if probing {
            watch.since = self.common.now;
        }
        let open = self.peer.phase == Phase::Open;
        if open {
            let head = Head::new(self.header(if probing { ACK_NOW } else { 0 }, true), body);
            sender.transmit(self.index, self.link, head.bytes(), Tail::Nothing);
        }
        if !open || (doubtful && sender.has_room()) {
            let mut header = self.header(0, true);
            (header.index, header.ack) = (self.index.0.into(), self.peer.token.into());
            header.credit = header.credit.min(FIRST_CREDIT);
            if self.peer.phase == Phase::Unpaired {
                header.token = 0.into();
            }
            let head = Head::new(header, Body::Hello(self.common.names_for(self.peer)));
            sender.transmit(self.index, self.link, head.bytes(), Tail::Address);
        }
    }
}
