//! What an arriving packet does.

use super::{
    Change, Ending, Link, MAX_WINDOW, PeerIndex, Time, Transport, Want,
    peer::{Active, Owed, Phase},
    wire::{self, ACK_NOW, ACK_SOON, Body, Header, PAUSE, REPEAT_SEEN},
};

impl<L: Link> Transport<L> {
    /// Takes any bytes from anybody. A data packet comes back if it is in its turn, and then others
    /// may follow from [`Self::next_held`]. Answers wait for [`Self::flush`].
    #[inline(always)]
    pub fn receive(&mut self, packet: L::Packet) -> Option<(PeerIndex, L::Packet)> {
        self.common.counters.received += 1;
        self.read_acks();
        let Some((header, Body::Data { sequence }, _)) = wire::parse(packet.as_ref()) else {
            self.receive_control(packet.as_ref());
            return None;
        };
        let (index, now) = (self.session_of(&header)?, self.now());
        self.unread_acks = Some((index, header, now));
        let (peer, _) = &mut self.table[index.get()];
        peer.echo = header.stamp.get();
        if sequence != peer.expected {
            self.hold(index, sequence, packet);
            return None;
        }
        peer.expected = sequence.wrapping_add(1);
        if header.flags & ACK_NOW != 0 {
            self.ack_now(index);
        } else if header.flags & ACK_SOON != 0 && peer.owed == Owed::Nothing {
            peer.owed = Owed::Soon;
            self.deferred.push(index);
        }
        Some((index, packet))
    }

    /// The packet that came early, and whose turn it is after the one that was just delivered.
    #[inline(always)]
    pub fn next_held(&mut self, index: PeerIndex) -> Option<L::Packet> {
        (self.common.credits.held > 0).then_some(())?;
        let packet = self.active(index)?.reorder.advance()?;
        let it = self.listed(index);
        it.common.credits.held -= 1;
        (it.peer.expected, it.peer.owed) = (it.peer.expected.wrapping_add(1), Owed::Now);
        Some(packet)
    }

    #[cold]
    fn hold(&mut self, index: PeerIndex, sequence: u32, packet: L::Packet) {
        let it = self.listed(index);
        it.peer.owed = Owed::Now;
        match usize::try_from(sequence.wrapping_sub(it.peer.expected) as i32) {
            Ok(MAX_WINDOW..) => it.common.counters.junk += 1,
            Ok(place) if !it.active.reorder.has(place) => {
                it.active.reorder.insert(place, packet);
                it.common.credits.held += 1;
            }
            _ => {
                it.common.counters.repeated += 1;
                it.peer.repeat_seen = true;
            }
        }
    }

    /// The peer whose session a header names, which is then open.
    #[inline(always)]
    fn session_of(&mut self, header: &Header) -> Option<PeerIndex> {
        let index = PeerIndex(header.index.get());
        match self.table.get_mut(index.get()) {
            Some((peer, _)) if header.token == peer.token && peer.phase != Phase::Unpaired => {
                peer.heard_at = self.common.now;
                if peer.phase == Phase::Paired {
                    self.open(index);
                }
                Some(index)
            }
            _ => {
                self.common.counters.foreign += 1;
                None
            }
        }
    }

    #[inline(never)]
    fn receive_control(&mut self, packet: &[u8]) {
        let (header, body) = match wire::parse(packet) {
            None => return self.common.counters.junk += 1,
            Some((header, Body::Hello(names), at)) => return self.receive_hello(header, names, at),
            Some((header, Body::Reset(names), _)) => return self.receive_reset(header, names),
            Some((header, body, _)) => (header, body),
        };
        let Some(index) = self.session_of(&header) else { return };
        let held = if let Body::Ack { held } = body { held } else { 0 };
        self.note_acks(index, &header, held, self.now());
        let peer = self.listed(index).peer;
        match body {
            Body::Goodbye => self.end_with(index, Body::GoodbyeAck, Ending::Goodbye),
            Body::GoodbyeAck => self.end(index, Ending::Dismissed),
            _ if header.flags & ACK_NOW != 0 => {
                (peer.echo, peer.owed) = (header.stamp.get(), Owed::Now)
            }
            _ => {}
        }
    }

    /// Reads the acks that were put off, and has the next flush send those that found no data to
    /// ride on.
    #[inline]
    pub fn release_acks(&mut self) {
        self.read_acks();
        while let Some(index) = self.deferred.pop() {
            if self.peer(index).owed == Owed::Soon {
                self.ack_now(index);
            }
        }
    }

    /// Reads the acks that were put off. All that judges a peer calls this first.
    #[inline(always)]
    pub fn read_acks(&mut self) {
        if self.unread_acks.is_some() {
            self.read_unread_acks();
        }
    }

    #[inline(never)]
    fn read_unread_acks(&mut self) {
        let Some((index, header, arrived)) = self.unread_acks.take() else { return };
        self.common.credits.note_packet(&mut self.table[index.get()].0.round, arrived);
        self.note_acks(index, &header, 0, arrived);
    }

    #[inline(always)]
    fn note_acks(&mut self, index: PeerIndex, header: &Header, held: u128, now: Time) {
        let (peer, link) = &mut self.table[index.get()];
        let active = peer.active.map(|key| &mut self.actives[key as usize]);
        let in_flight = active.as_ref().map_or(0, |active| active.flight.packets.len());
        let unacknowledged = peer.next_sequence.wrapping_sub(header.ack.get()) as usize;
        // An overtaken header knows less than this end does.
        let Some(acknowledged) = in_flight.checked_sub(unacknowledged) else { return };
        (peer.credit, peer.paused) = (header.credit.max(1), header.flags & PAUSE != 0);
        if header.flags & REPEAT_SEEN != 0 {
            peer.path.note_reordering();
        }
        let Some(Active { flight, watch, work, .. }) = active else { return };
        let mut is_reported = false;
        flight.acknowledge(acknowledged, |payload| is_reported |= link.acknowledge(work, payload));
        if is_reported {
            self.changes.push_back((index, Change::Acknowledged));
        }
        self.common.counters.acknowledged += acknowledged as u64;
        peer.path.note_arrived(acknowledged);
        let arrived = self.common.echoed(header);
        let learnt = flight.review(held, arrived.unwrap_or(0), &mut peer.path);
        if let Some(sent) = arrived {
            let round_trip = now.saturating_sub(sent);
            peer.path.sample(round_trip);
            if watch.ping.take_if(|began| sent >= *began).is_some() {
                self.common.pings -= 1;
                self.changes.push_back((index, Change::Answered(round_trip)));
            }
        }
        let was_probing = watch.probes > 0;
        if acknowledged > 0 || learnt {
            (watch.since, watch.probes) = (now, 0);
        } else if !peer.paused && !watch.leaving {
            // A long pause is probed less and less often.
            watch.probes = 0;
        }
        // There may be something to send now, or a timer to bring forward.
        if was_probing || flight.has_lost() || link.want(work) >= Want::Send {
            self.touch(index);
        }
    }
}
