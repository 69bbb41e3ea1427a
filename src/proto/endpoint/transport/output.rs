//! What is sent to a peer, and when.

use super::{
    Host, MAX_WINDOW, PeerIndex, Tail, Time, Transport, Want,
    credits::FIRST_CREDIT,
    peer::{Active, ActiveKey, Owed, Phase},
    wire::{ACK_NOW, ACK_SOON, Body, DATA_HEADER_LEN, Head, Header, PAUSE, REPEAT_SEEN, data_head},
};

/// Stamps count in this many nanoseconds.
pub const STAMP_UNIT: Time = 16;
/// From this many probes on, a hello goes with each: a restarted peer can answer nothing else.
const PROBES_BEFORE_HELLO: u8 = 3;

impl<P, K: AsRef<[u8]>> Transport<P, K> {
    /// Sends what is due, to each peer in turn, while the host has room.
    #[inline]
    pub fn flush(&mut self, now: Time, host: &mut impl Host<P, K>) {
        self.read_acks(host);
        while let Some(index) = self.due.pop_front() {
            let finished = self.serve(index, now, host).is_some();
            self.settle(index, now, host);
            if !finished {
                return self.due.push_back(index);
            }
            self.peers[index.get()].listed = false;
        }
    }

    /// The head of a data packet that may leave at once, outside [`Self::flush`]. The host, which
    /// has nothing else to send to this peer, transmits it and then calls [`Self::end_lone`].
    #[inline]
    pub fn begin_lone(
        &mut self,
        index: PeerIndex,
        now: Time,
        host: &impl Host<P, K>,
    ) -> Option<[u8; DATA_HEADER_LEN]> {
        let peer = &self.peers[index.get()];
        if peer.phase != Phase::Open || peer.paused {
            return None;
        }
        let mut answers = true;
        if let Some(key) = peer.active {
            let Active { flight, reorder, watch, .. } = &self.actives[key];
            let window = usize::from(peer.credit).min(peer.path.window());
            if flight.len() >= window || flight.has_lost() || watch.leaving {
                return None;
            }
            answers = reorder.held() == 0;
        }
        self.counters.data_sent += 1;
        let (header, _) = self.header(index, ACK_SOON, answers, now, host);
        Some(data_head(header, self.peers[index.get()].next_sequence))
    }

    /// Keeps the payload of the packet that [`Self::begin_lone`] began.
    #[inline]
    pub fn end_lone(
        &mut self,
        index: PeerIndex,
        payload: P,
        now: Time,
        host: &mut impl Host<P, K>,
    ) {
        self.read_acks(host);
        let key = self.activate(index, now);
        let (peer, active) = (&mut self.peers[index.get()], &mut self.actives[key]);
        peer.next_sequence = peer.next_sequence.wrapping_add(1);
        if active.flight.is_empty() {
            active.watch.since = now;
            peer.expire_credit(now);
        }
        active.watch.unasked = 0;
        active.flight.push(payload, self.last_stamp);
        // An urgent watch has a timer that is soon enough.
        if !active.watch.urgent {
            self.settle(index, now, host);
        }
    }

    /// `None` if the host ran out of room.
    #[inline]
    fn serve(&mut self, index: PeerIndex, now: Time, host: &mut impl Host<P, K>) -> Option<()> {
        let want = host.want(index);
        let peer = &mut self.peers[index.get()];
        if want != Want::Nothing && peer.active.is_none() {
            let key = self.actives.insert(index, now);
            self.actives[key].watch.probe_due = peer.phase != Phase::Open;
            peer.active = Some(key);
        }
        let (phase, active) = (peer.phase, peer.active);
        if let (Phase::Open, Some(key)) = (phase, active)
            && !self.actives[key].watch.leaving
        {
            self.resend(index, key, now, host)?;
            if want >= Want::Send {
                self.send_new(index, key, now, host)?;
            }
        }
        let probing = active.is_some_and(|key| self.actives[key].watch.probe_due);
        if probing || self.peers[index.get()].owed == Owed::Now {
            host.has_room().then(|| self.send_control(index, probing, now, host))?;
        }
        Some(())
    }

    #[inline]
    fn resend(
        &mut self,
        index: PeerIndex,
        key: ActiveKey,
        now: Time,
        host: &mut impl Host<P, K>,
    ) -> Option<()> {
        while self.actives[key].flight.has_lost() && self.has_window(index, key) {
            host.has_room().then_some(())?;
            let (header, stamp) = self.data_header(index, key, ACK_NOW, now, host);
            let flight = &mut self.actives[key].flight;
            let oldest = self.peers[index.get()].next_sequence.wrapping_sub(flight.len() as u32);
            let (place, payload) = flight.resend(stamp)?;
            let body = Body::Data { sequence: oldest.wrapping_add(place as u32) };
            host.transmit(index, Head::new(header, body).bytes(), Tail::Payload(payload));
            self.counters.resent += 1;
        }
        Some(())
    }

    #[inline]
    fn has_window(&self, index: PeerIndex, key: ActiveKey) -> bool {
        self.actives[key].flight.in_flight() < self.peers[index.get()].path.window()
    }

    #[inline]
    fn send_new(
        &mut self,
        index: PeerIndex,
        key: ActiveKey,
        now: Time,
        host: &mut impl Host<P, K>,
    ) -> Option<()> {
        let peer = &mut self.peers[index.get()];
        if self.actives[key].flight.is_empty() {
            peer.expire_credit(now);
        }
        let (paused, credit) = (peer.paused, usize::from(peer.credit).min(MAX_WINDOW));
        let ask_interval = credit.min(peer.path.window()) / 4;
        let least = if paused { Want::SendUrgently } else { Want::Send };
        while self.actives[key].flight.len() < credit && self.has_window(index, key) {
            host.has_room().then_some(())?;
            let Some(payload) = host.next_payload(index, paused) else { break };
            let is_last = host.want(index) < least;
            let active = &mut self.actives[key];
            if active.flight.is_empty() {
                active.watch.since = now;
            }
            active.watch.unasked += 1;
            let flags = match usize::from(active.watch.unasked) >= ask_interval {
                _ if is_last => ACK_SOON,
                true => ACK_NOW,
                false => 0,
            };
            if flags != 0 {
                active.watch.unasked = 0;
            }
            let (header, stamp) = self.data_header(index, key, flags, now, host);
            let next = &mut self.peers[index.get()].next_sequence;
            let body = Body::Data { sequence: std::mem::replace(next, next.wrapping_add(1)) };
            host.transmit(index, Head::new(header, body).bytes(), Tail::Payload(&payload));
            self.actives[key].flight.push(payload, stamp);
            if is_last {
                break;
            }
        }
        Some(())
    }

    #[inline]
    fn data_header(
        &mut self,
        index: PeerIndex,
        key: ActiveKey,
        flags: u8,
        now: Time,
        host: &impl Host<P, K>,
    ) -> (Header, Time) {
        self.counters.data_sent += 1;
        // An echo without the list of held packets would make them look lost.
        let tells_all = self.actives[key].reorder.held() == 0;
        self.header(index, flags, tells_all, now, host)
    }

    /// The header of a packet that is about to leave, and its stamp.
    #[inline]
    fn header(
        &mut self,
        index: PeerIndex,
        flags: u8,
        answers: bool,
        now: Time,
        host: &impl Host<P, K>,
    ) -> (Header, Time) {
        self.counters.sent += 1;
        self.last_stamp = (self.last_stamp + STAMP_UNIT).max(now.next_multiple_of(STAMP_UNIT));
        let peer = &mut self.peers[index.get()];
        let mut header = Header::addressed(peer.remote_index, peer.remote_token);
        header.flags = flags | if host.is_pausing(index) { PAUSE } else { 0 };
        header.credit = self.credits.grant(0);
        header.ack = peer.expected.into();
        header.stamp = ((self.last_stamp / STAMP_UNIT) as u32).into();
        if answers {
            header.echo = std::mem::take(&mut peer.echo).into();
            header.flags |= if std::mem::take(&mut peer.repeat_seen) { REPEAT_SEEN } else { 0 };
            peer.owed = Owed::Nothing;
        }
        if let Some(key) = peer.active
            && self.credits.held > 0
        {
            header.credit = self.credits.grant(self.actives[key].reorder.len());
        }
        (header, self.last_stamp)
    }

    /// Sends an ack, a probe, a hello or a goodbye.
    fn send_control(
        &mut self,
        index: PeerIndex,
        probing: bool,
        now: Time,
        host: &mut impl Host<P, K>,
    ) {
        let (mut held, mut leaving, mut doubtful) = (0, false, false);
        if let Some(key) = self.peers[index.get()].active {
            let active = &mut self.actives[key];
            (held, leaving) = (active.reorder.held(), active.watch.leaving);
            if probing {
                doubtful = active.watch.probes >= PROBES_BEFORE_HELLO;
                (active.watch.probe_due, active.watch.since) = (false, now);
            }
        }
        let peer = &mut self.peers[index.get()];
        if peer.phase == Phase::Unpaired && peer.active.is_none() {
            return peer.owed = Owed::Nothing;
        }
        let open = peer.phase == Phase::Open;
        if open {
            let (header, _) =
                self.header(index, if probing { ACK_NOW } else { 0 }, true, now, host);
            let body = if leaving && probing { Body::Goodbye } else { Body::Ack { held } };
            host.transmit(index, Head::new(header, body).bytes(), Tail::Nothing);
        }
        if !open || (doubtful && host.has_room()) {
            let (mut header, _) = self.header(index, 0, true, now, host);
            let peer = &self.peers[index.get()];
            (header.index, header.ack) = (index.0.into(), peer.token.into());
            header.credit = header.credit.min(FIRST_CREDIT);
            if peer.phase == Phase::Unpaired {
                header.token = 0.into();
            }
            let head = Head::new(header, Body::Hello(self.names_for(index)));
            host.transmit(index, head.bytes(), Tail::Address);
        }
    }
}
