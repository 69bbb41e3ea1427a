//! What is sent to a peer, and when.

use super::{
    Link, MAX_WINDOW, PeerIndex, Sender, Tail, Time, Transport, Want,
    credits::FIRST_CREDIT,
    path::LEAST_PROBE_DELAY,
    peer::{Active, Owed, Phase},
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

    /// Has `send` transmit a data packet behind the head that it is given, without a flush, if the peer
    /// can take it at once and the user's state `is_clear`. There is room for a packet.
    #[inline(always)]
    pub fn send_now(
        &mut self,
        index: PeerIndex,
        is_clear: impl FnOnce(&L::Work) -> bool,
        send: impl FnOnce(&mut L, &mut L::Work, &[u8]) -> L::Payload,
    ) -> Option<()> {
        (self.peer(index).phase == Phase::Open).then_some(())?;
        let mut it = self.activate(index);
        let is_usual = !(it.active.watch.leaving || it.peer.paused || it.active.flight.has_lost());
        (is_usual && it.has_credit() && is_clear(&it.active.work)).then_some(())?;
        it.send_data(ACK_SOON, send);
        // The packet is on its way, and the rest adds nothing to its latency. A timer that is nearly
        // soon enough stays, as the delay varies with each round trip.
        let wait = it.active.timer.unwrap_or(Time::MAX).saturating_sub(it.common.now);
        if wait > LEAST_PROBE_DELAY && wait > 2 * it.peer.path.probe_delay() {
            self.touch(index);
        }
        self.read_acks();
        Some(())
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

    #[inline]
    fn resend(&mut self, sender: &mut impl Sender<L>) -> Option<()> {
        while self.active.flight.has_lost() && self.has_window() {
            sender.has_room().then_some(())?;
            let (header, flight) = (self.data_header(ACK_NOW), &mut self.active.flight);
            let oldest = self.peer.next_sequence.wrapping_sub(flight.packets.len() as u32);
            let (place, payload) = flight.resend(self.common.last_stamp)?;
            let head =
                Head::new(header, Body::Data { sequence: oldest.wrapping_add(place as u32) });
            sender.transmit(self.index, self.link, head.bytes(), Tail::Payload(payload));
            self.common.counters.resent += 1;
        }
        Some(())
    }

    #[inline]
    fn send_new(&mut self, sender: &mut impl Sender<L>) -> Option<()> {
        let least = if self.peer.paused { Want::SendUrgently } else { Want::Send };
        let mut has_more = self.want() >= least;
        while has_more && self.has_credit() {
            sender.has_room().then_some(())?;
            let payload =
                sender.next_payload(self.link, &mut self.active.work, self.peer.paused)?;
            has_more = self.want() >= least;
            let ask_interval = usize::from(self.peer.credit).min(self.peer.path.window()) / 4;
            let asks = usize::from(self.active.watch.unasked) + 1 >= ask_interval;
            let flags = if has_more { ACK_NOW * u8::from(asks) } else { ACK_SOON };
            let index = self.index;
            self.send_data(flags, |link, _, head| {
                sender.transmit(index, link, head, Tail::Payload(&payload));
                payload
            });
        }
        Some(())
    }

    #[inline(always)]
    fn send_data(
        &mut self,
        flags: u8,
        send: impl FnOnce(&mut L, &mut L::Work, &[u8]) -> L::Payload,
    ) {
        let sequence = self.peer.next_sequence;
        let head = Head::new(self.data_header(flags), Body::Data { sequence });
        self.peer.next_sequence = sequence.wrapping_add(1);
        let Active { flight, watch, work, .. } = self.active;
        if flight.packets.is_empty() {
            watch.since = self.common.now;
            self.peer.expire_credit(self.common.now);
        }
        watch.unasked = if flags == 0 { watch.unasked + 1 } else { 0 };
        flight.push(send(self.link, work, head.bytes()), self.common.last_stamp);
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
