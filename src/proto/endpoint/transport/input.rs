//! What an arriving packet does.

use super::{
    Change, Ending, Link, MAX_REFERENCED, MAX_WINDOW, PeerIndex, Time, Transport, Verdict, Want,
    peer::{Active, Owed, Phase},
    wire::{self, ACK_NOW, ACK_SOON, Body, Header, PAUSE, REPEAT_SEEN},
};

impl<L: Link> Transport<L> {
    /// Takes any bytes from anybody. Answers wait for [`Self::flush`].
    #[inline(always)]
    pub fn receive(&mut self, packet: &[u8]) -> Verdict {
        self.common.counters.received += 1;
        self.read_acks();
        let Some((header, Body::Data { sequence }, _)) = wire::parse(packet) else {
            return self.receive_other(packet).unwrap_or(Verdict::Drop);
        };
        let Some(index) = self.note_data(header) else { return Verdict::Drop };
        if sequence != self.peer(index).expected {
            return Verdict::Hold(index, sequence);
        }
        self.accept(index, 1, header.flags);
        Verdict::Deliver(index)
    }

    /// Notes a packet that brings data, in its turn or not, and gives its sender.
    #[inline(always)]
    fn note_data(&mut self, header: &Header) -> Option<PeerIndex> {
        let index = self.session_of(header)?;
        self.unread_acks = Some((index, *header, self.now()));
        self.peer(index).echo = header.stamp.get();
        Some(index)
    }

    /// Moves past the next `count` data packets, which came with these `flags`.
    #[inline(always)]
    pub fn accept(&mut self, index: PeerIndex, count: u8, flags: u8) {
        let (peer, _) = &mut self.table[index.get()];
        peer.expected = peer.expected.wrapping_add(count.into());
        if flags & ACK_NOW != 0 {
            self.ack_now(index);
        } else if flags & ACK_SOON != 0 && peer.owed == Owed::Nothing {
            peer.owed = Owed::Soon;
            self.deferred.push(index);
        }
    }

    /// The packet that came early, and whose turn it is after the one that was just delivered.
    pub fn next_held(&mut self, index: PeerIndex) -> Option<L::Packet> {
        let packet = self.active(index)?.reorder.advance()?;
        let it = self.listed(index);
        it.common.credits.held -= 1;
        (it.peer.expected, it.peer.owed) = (it.peer.expected.wrapping_add(1), Owed::Now);
        Some(packet)
    }

    /// Keeps a data packet until its turn, unless that is past or too far ahead.
    #[cold]
    pub fn hold(&mut self, index: PeerIndex, sequence: u32, packet: L::Packet) {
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
    fn receive_other(&mut self, packet: &[u8]) -> Option<Verdict> {
        match wire::parse(packet) {
            None => self.common.counters.junk += 1,
            Some((header, Body::Hello(names), at)) => self.receive_hello(*header, names, at),
            Some((header, Body::Reset(names), _)) => self.receive_reset(*header, names),
            Some((header, Body::Reference { sequence, count }, _)) => {
                let index = self.note_data(header)?;
                if sequence == self.peer(index).expected
                    && (1..=MAX_REFERENCED).contains(&count.into())
                    && self.active(index).is_none_or(|it| it.reorder.held() == 0)
                {
                    return Some(Verdict::Fetch { index, count, flags: header.flags });
                }
                // The echo shows the sender that they are lost.
                self.ack_now(index);
            }
            Some((header, body, _)) => self.receive_control(header, body),
        }
        None
    }

    fn receive_control(&mut self, header: &Header, body: Body) {
        let Some(index) = self.session_of(header) else { return };
        let held = if let Body::Ack { held } = body { held } else { 0 };
        self.note_acks(index, header, held, self.now());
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
