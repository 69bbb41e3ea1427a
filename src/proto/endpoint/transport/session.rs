//! The table of peers, and how sessions begin and end.

use super::{
    Change, Ending, Host, Name, PeerIndex, Tail, Time, Transport,
    peer::{Owed, Peer, Phase},
    wire::{Body, Head, Header, Names, PAUSE},
};

/// How many places of a full table one hello looks at. Its repeats look further.
const SEARCH: usize = 256;

impl<P, K: AsRef<[u8]>> Transport<P, K> {
    /// The index of the peer with this name and address, unless the table is full.
    pub fn add(
        &mut self,
        name: Name,
        address: &[u8],
        host: &mut impl Host<P, K>,
    ) -> Option<PeerIndex> {
        let Some(&index) = self.by_identity.get(&name.identity) else {
            return self.insert(name, address, self.peers.len(), host);
        };
        if name.incarnation > self.peers[index.get()].name.incarnation {
            self.note_restart(index, name.incarnation, host);
            host.locate(index, address, false);
        }
        Some(index)
    }

    fn insert(
        &mut self,
        name: Name,
        address: &[u8],
        search: usize,
        host: &mut impl Host<P, K>,
    ) -> Option<PeerIndex> {
        let peer = Peer::new(name, self.next_token());
        let count = self.peers.len();
        let index = if count < self.settings.max_peers {
            // Doubling would cost each peer up to as much again.
            if count == self.peers.capacity() {
                self.peers.reserve_exact(count / 8 + 4);
            }
            self.peers.push(peer);
            PeerIndex(count as u32)
        } else {
            let index = (0..search.min(count)).find_map(|_| {
                self.hand = (self.hand + 1) % count;
                let (index, old) = (PeerIndex(self.hand as u32), &self.peers[self.hand]);
                let unused = old.phase != Phase::Open && old.active.is_none() && !old.listed;
                (unused && host.may_forget(index)).then_some(index)
            })?;
            let old = std::mem::replace(&mut self.peers[index.get()], peer);
            self.by_identity.remove(&old.name.identity);
            index
        };
        self.by_identity.insert(name.identity, index);
        host.locate(index, address, true);
        Some(index)
    }

    fn next_token(&mut self) -> u32 {
        self.last_token = self.last_token.wrapping_add(1).max(1);
        self.last_token
    }

    pub(super) fn names_for(&self, index: PeerIndex) -> Names {
        let Name { identity, incarnation } = self.settings.name;
        let to = self.peers[index.get()].name.identity.into();
        Names { to, from: identity.into(), incarnation: incarnation.into() }
    }

    #[cold]
    pub(super) fn receive_hello(
        &mut self,
        (header, names, address): (Header, Names, &[u8]),
        now: Time,
        host: &mut impl Host<P, K>,
    ) {
        let (theirs, mine) = (header.ack.get(), header.token.get());
        if theirs == 0 || !host.is_address(address) {
            return self.counters.junk += 1;
        }
        if names.to != self.settings.name.identity {
            return self.counters.foreign += 1;
        }
        let name = Name { identity: names.from.get(), incarnation: names.incarnation.get() };
        let known = self.by_identity.get(&name.identity).copied();
        let Some(index) = known.or_else(|| self.insert(name, address, SEARCH, host)) else {
            return self.counters.refused += 1;
        };
        let peer = &self.peers[index.get()];
        if name.incarnation != peer.name.incarnation {
            // A clock that was set back gives a later life a lower number. That is believed once
            // the packets of earlier lives must be gone.
            let quiet = now.saturating_sub(peer.heard_at) > self.settings.peer_timeout;
            if name.incarnation < peer.name.incarnation && (!quiet || self.is_open(index)) {
                return self.counters.foreign += 1;
            }
            self.note_restart(index, name.incarnation, host);
            host.locate(index, address, false);
        }
        let peer = &self.peers[index.get()];
        let age = peer.remote_token.wrapping_sub(theirs) as i32;
        if peer.remote_token != 0 && age > 0 {
            return self.counters.foreign += 1;
        }
        if age != 0 && peer.phase != Phase::Unpaired {
            self.start_over(index, Ending::Reset, host);
        }
        let peer = &mut self.peers[index.get()];
        let retired = age == 0 && peer.phase == Phase::Unpaired;
        peer.remote_token = theirs;
        peer.heard_at = now;
        if retired || (mine != 0 && mine != peer.token) {
            self.counters.foreign += 1;
            let header = Header::addressed(0, theirs);
            return self.send_last(index, header, Body::Reset(self.names_for(index)), host);
        }
        if peer.phase == Phase::Unpaired {
            (peer.phase, peer.remote_index) = (Phase::Paired, header.index.get());
            (peer.expected, peer.credit) = (theirs, header.credit.max(1));
            peer.paused = header.flags & PAUSE != 0;
            self.credits.note_packet(&mut peer.round, now);
        }
        (peer.echo, peer.owed) = (header.stamp.get(), Owed::Now);
        if mine != 0 && peer.phase == Phase::Paired {
            if let Some(sent) = Self::echoed(self.last_stamp, &header) {
                peer.path.sample(now.saturating_sub(sent));
            }
            self.open(index, now, host);
        }
        self.touch(index);
    }

    #[cold]
    pub(super) fn receive_reset(
        &mut self,
        header: Header,
        names: Names,
        host: &mut impl Host<P, K>,
    ) {
        let incarnation = names.incarnation.get();
        let known = self.by_identity.get(&names.from.get()).copied().filter(|index| {
            let peer = &self.peers[index.get()];
            header.token == peer.token && incarnation >= peer.name.incarnation
        });
        match known.filter(|_| names.to == self.settings.name.identity) {
            None => self.counters.foreign += 1,
            Some(index) if incarnation > self.peers[index.get()].name.incarnation => {
                self.note_restart(index, incarnation, host);
            }
            Some(index) => self.start_over(index, Ending::Reset, host),
        }
    }

    #[cold]
    pub(super) fn open(&mut self, index: PeerIndex, now: Time, host: &mut impl Host<P, K>) {
        let peer = &mut self.peers[index.get()];
        peer.phase = Phase::Open;
        if let Some(key) = peer.active {
            let watch = &mut self.actives[key].watch;
            (watch.since, watch.probes, watch.probe_due) = (now, 0, watch.ping.is_some());
        }
        host.changed(index, Change::Opened);
        self.touch(index);
    }

    fn note_restart(&mut self, index: PeerIndex, incarnation: u64, host: &mut impl Host<P, K>) {
        if !self.is_open(index) {
            host.changed(index, Change::Restarted);
        }
        self.start_over(index, Ending::Restarted, host);
        let peer = &mut self.peers[index.get()];
        (peer.name.incarnation, peer.remote_token) = (incarnation, 0);
    }

    /// Gives up this end's token. Before the session is open nothing has been sent, so the host's
    /// payloads simply wait for the next one.
    fn start_over(&mut self, index: PeerIndex, ending: Ending, host: &mut impl Host<P, K>) {
        if self.is_open(index) {
            return self.end(index, ending, host);
        }
        self.renew(index);
        if let Some(key) = self.peers[index.get()].active {
            self.actives[key].watch.probe_due = true;
            self.touch(index);
        }
    }

    fn renew(&mut self, index: PeerIndex) {
        let token = self.next_token();
        let peer = &mut self.peers[index.get()];
        let Peer { name, heard_at, remote_token, active, listed, .. } = *peer;
        *peer = Peer { heard_at, remote_token, active, listed, ..Peer::new(name, token) };
    }

    /// Ends the session, or the attempt at one, and drops all that is under way.
    #[cold]
    pub(super) fn end(&mut self, index: PeerIndex, ending: Ending, host: &mut impl Host<P, K>) {
        self.read_acks(host);
        self.renew(index);
        if let Some(key) = self.peers[index.get()].active.take() {
            let active = &mut self.actives[key];
            self.credits.held -= active.reorder.len();
            self.goodbyes -= usize::from(active.watch.leaving);
            active.reorder.clear();
            active.flight.clear();
            self.actives.remove(key);
        }
        host.changed(index, Change::Ended(ending));
    }

    /// Says goodbye, a few times if need be, and ends the session. Nothing else is sent any more.
    pub fn leave(&mut self, index: PeerIndex, now: Time, host: &mut impl Host<P, K>) {
        if !self.is_open(index) {
            return self.end(index, Ending::Dismissed, host);
        }
        let key = self.activate(index, now);
        let watch = &mut self.actives[key].watch;
        self.goodbyes += usize::from(!watch.leaving);
        (watch.leaving, watch.probe_due, watch.probes) = (true, true, 0);
        self.touch(index);
    }

    /// Says goodbye once, if there is room, and ends the session at once.
    pub fn dismiss(&mut self, index: PeerIndex, host: &mut impl Host<P, K>) {
        self.end_with(index, Body::Goodbye, Ending::Dismissed, host);
    }

    /// Like [`Self::dismiss`], but the peer learns that the session was cut short.
    pub fn reset(&mut self, index: PeerIndex, host: &mut impl Host<P, K>) {
        self.end_with(index, Body::Reset(self.names_for(index)), Ending::Dismissed, host);
    }

    #[cold]
    pub(super) fn end_with(
        &mut self,
        index: PeerIndex,
        last: Body,
        ending: Ending,
        host: &mut impl Host<P, K>,
    ) {
        let peer = &self.peers[index.get()];
        if peer.phase == Phase::Open {
            let mut header = Header::addressed(peer.remote_index, peer.remote_token);
            header.ack = peer.expected.into();
            self.send_last(index, header, last, host);
        }
        self.end(index, ending, host);
    }

    /// Sends a packet of a session that is over. If it is lost, the peer asks again.
    fn send_last(
        &mut self,
        index: PeerIndex,
        header: Header,
        body: Body,
        host: &mut impl Host<P, K>,
    ) {
        if host.has_room() {
            self.counters.sent += 1;
            host.transmit(index, Head::new(header, body).bytes(), Tail::Nothing);
        }
    }
}
