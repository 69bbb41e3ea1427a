//! What an arriving packet does.

use super::{
    Change, Ending, Host, MAX_WINDOW, PeerIndex, Time, Transport, Want,
    output::STAMP_UNIT,
    peer::{Owed, Phase},
    wire::{self, ACK_NOW, ACK_SOON, Body, Header, PAUSE, REPEAT_SEEN},
};

impl<P, K: AsRef<[u8]>> Transport<P, K> {
    /// Takes any bytes from anybody. Answers wait for [`Self::flush`].
    #[inline]
    pub fn receive(&mut self, packet: K, now: Time, host: &mut impl Host<P, K>) {
        self.counters.received += 1;
        self.read_acks(host);
        if let Some((header, sequence)) = wire::parse_data(packet.as_ref())
            && let index = PeerIndex(header.index.get())
            && let Some(peer) = self.peers.get_mut(index.get())
            && (peer.phase, peer.token, peer.expected)
                == (Phase::Open, header.token.get(), sequence)
            && (header.flags, peer.owed, self.credits.held) == (ACK_SOON, Owed::Nothing, 0)
        {
            (peer.heard_at, peer.echo, peer.owed) = (now, header.stamp.get(), Owed::Soon);
            peer.expected = sequence.wrapping_add(1);
            self.unread_acks = Some((index, header, now));
            self.deferred.push(index);
            if !host.deliver(index, packet) {
                self.counters.junk += 1;
                self.end(index, Ending::Faulty, host);
            }
            return;
        }
        self.receive_any(packet, now, host);
    }

    /// Reads the acks that were put off. All that judges a peer calls this first.
    #[inline]
    pub fn read_acks(&mut self, host: &mut impl Host<P, K>) {
        if let Some((index, header, arrived)) = self.unread_acks.take() {
            self.credits.note_packet(&mut self.peers[index.get()].round, arrived);
            if self.note_acks(index, &header, 0, arrived, host) {
                self.touch(index);
            }
        }
    }

    #[inline(never)]
    fn receive_any(&mut self, packet: K, now: Time, host: &mut impl Host<P, K>) {
        let (header, body) = match wire::parse(packet.as_ref()) {
            None => return self.counters.junk += 1,
            Some((header, Body::Hello(names), address)) => {
                return self.receive_hello((header, names, address), now, host);
            }
            Some((header, Body::Reset(names), _)) => {
                return self.receive_reset(header, names, host);
            }
            Some((header, body, _)) => (header, body),
        };
        let index = PeerIndex(header.index.get());
        let peer = self.peers.get_mut(index.get());
        let Some(peer) = peer.filter(|peer| header.token == peer.token) else {
            return self.counters.foreign += 1;
        };
        match peer.phase {
            Phase::Open => {}
            Phase::Paired => self.open(index, now, host),
            Phase::Unpaired => return self.counters.foreign += 1,
        }
        self.peers[index.get()].heard_at = now;
        let held = if let Body::Ack { held } = body { held } else { 0 };
        // A reply or an ack follows data, and the peer is looked at then.
        let is_data = matches!(body, Body::Data { .. });
        if self.note_acks(index, &header, held, now, host) || !is_data {
            self.touch(index);
        }
        match body {
            Body::Data { sequence } => {
                self.receive_data(index, (&header, sequence), packet, now, host)
            }
            Body::Goodbye => self.end_with(index, Body::GoodbyeAck, Ending::Goodbye, host),
            Body::GoodbyeAck => self.end(index, Ending::Dismissed, host),
            _ if header.flags & ACK_NOW != 0 => {
                self.peers[index.get()].echo = header.stamp.get();
                self.ack_now(index);
            }
            _ => {}
        }
    }

    /// When the packet left whose stamp a header echoes.
    #[inline]
    pub(super) fn echoed(last_stamp: Time, header: &Header) -> Option<Time> {
        let age = ((last_stamp / STAMP_UNIT) as u32).wrapping_sub(header.echo.get());
        last_stamp.checked_sub(Time::from(age) * STAMP_UNIT).filter(|_| header.echo != 0)
    }

    /// Says whether there may be something to send now, or a timer to bring forward.
    #[inline]
    fn note_acks(
        &mut self,
        index: PeerIndex,
        header: &Header,
        held: u128,
        now: Time,
        host: &mut impl Host<P, K>,
    ) -> bool {
        let peer = &mut self.peers[index.get()];
        let in_flight = peer.active.map_or(0, |key| self.actives[key].flight.len());
        let unacknowledged = peer.next_sequence.wrapping_sub(header.ack.get()) as usize;
        // An overtaken header knows less than this end does.
        let Some(acknowledged) = in_flight.checked_sub(unacknowledged) else { return false };
        peer.credit = header.credit.max(1);
        peer.paused = header.flags & PAUSE != 0;
        if header.flags & REPEAT_SEEN != 0 {
            peer.path.note_reordering();
        }
        let Some(key) = peer.active else { return false };
        let active = &mut self.actives[key];
        active.flight.acknowledge(acknowledged, |payload| host.acknowledged(index, payload));
        peer.path.note_arrived(acknowledged);
        let arrived = Self::echoed(self.last_stamp, header);
        let learnt = active.flight.review(held, arrived.unwrap_or(0), &mut peer.path);
        let watch = &mut active.watch;
        if let Some(sent) = arrived {
            let round_trip = now.saturating_sub(sent);
            peer.path.sample(round_trip);
            if watch.ping.take_if(|began| sent >= *began).is_some() {
                host.changed(index, Change::Answered(round_trip));
            }
        }
        let was_probing = watch.probes > 0;
        if acknowledged > 0 || learnt {
            (watch.since, watch.probes) = (now, 0);
        } else if !peer.paused && !watch.leaving {
            // A long pause is probed less and less often.
            watch.probes = 0;
        }
        was_probing || active.flight.has_lost() || host.want(index) >= Want::Send
    }

    #[inline]
    fn receive_data(
        &mut self,
        index: PeerIndex,
        (header, sequence): (&Header, u32),
        mut packet: K,
        now: Time,
        host: &mut impl Host<P, K>,
    ) {
        let peer = &mut self.peers[index.get()];
        peer.echo = header.stamp.get();
        self.credits.note_packet(&mut peer.round, now);
        if sequence != peer.expected {
            return self.receive_out_of_turn(index, sequence, packet, now, host);
        }
        let mut at_once = header.flags & ACK_NOW != 0;
        loop {
            peer.expected = peer.expected.wrapping_add(1);
            if !host.deliver(index, packet) {
                self.counters.junk += 1;
                return self.end(index, Ending::Faulty, host);
            }
            let Some(next) = peer.active.and_then(|key| self.actives[key].reorder.advance()) else {
                break;
            };
            self.credits.held -= 1;
            (packet, at_once) = (next, true);
        }
        if at_once {
            self.ack_now(index);
        } else if header.flags & ACK_SOON != 0 && peer.owed == Owed::Nothing {
            peer.owed = Owed::Soon;
            self.deferred.push(index);
        }
    }

    #[cold]
    fn receive_out_of_turn(
        &mut self,
        index: PeerIndex,
        sequence: u32,
        packet: K,
        now: Time,
        host: &mut impl Host<P, K>,
    ) {
        self.ack_now(index);
        let place = sequence.wrapping_sub(self.peers[index.get()].expected) as i32;
        if place >= MAX_WINDOW as i32 {
            return self.counters.junk += 1;
        }
        if let Ok(place) = usize::try_from(place) {
            let key = self.activate(index, now);
            let reorder = &mut self.actives[key].reorder;
            if !reorder.has(place) {
                reorder.insert(place, host.hold(packet, self.credits.held));
                return self.credits.held += 1;
            }
        }
        self.counters.repeated += 1;
        self.peers[index.get()].repeat_seen = true;
    }
}
