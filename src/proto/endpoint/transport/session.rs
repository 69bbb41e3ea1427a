//! The table of peers, and how sessions begin and end.

use super::{
    Change, Ending, Link, Name, PeerIndex, Transport,
    peer::{Owed, Peer, Phase, Watch},
    wire::{Body, Head, Header, Names, PAUSE},
};

/// How many places of a full table one hello looks at. Its repeats look further.
const SEARCH: usize = 256;

impl<L: Link> Transport<L> {
    /// The index of the peer with this name, unless the table is full.
    pub fn add(&mut self, name: Name, link: L) -> Option<PeerIndex> {
        let Some(&index) = self.by_identity.get(&name.identity) else {
            return self.insert(name, link, self.table.len());
        };
        if name.incarnation > self.peer(index).name.incarnation {
            self.note_restart(index, name.incarnation);
            self[index].move_to(link);
        }
        Some(index)
    }

    fn insert(&mut self, name: Name, link: L, search: usize) -> Option<PeerIndex> {
        let (token, count) = (self.next_token(), self.table.len());
        let entry = (Peer { generation: token, ..Peer::new(name, token) }, link);
        let index = if count < self.common.settings.max_peers {
            // Doubling would cost each peer up to as much again.
            if count == self.table.capacity() {
                self.table.reserve_exact(count / 8 + 4);
            }
            self.table.push(entry);
            count
        } else {
            let index = (0..search.min(count)).find_map(|_| {
                self.hand = (self.hand + 1) % count;
                let (old, link) = &self.table[self.hand];
                let unused = old.phase != Phase::Open && old.active.is_none();
                (unused && link.may_forget()).then_some(self.hand)
            })?;
            let (old, _) = std::mem::replace(&mut self.table[index], entry);
            self.by_identity.remove(&old.name.identity);
            index
        };
        self.by_identity.insert(name.identity, PeerIndex(index as u32));
        Some(PeerIndex(index as u32))
    }

    fn next_token(&mut self) -> u32 {
        self.last_token = self.last_token.wrapping_add(1).max(1);
        self.last_token
    }

    #[cold]
    pub(super) fn receive_hello(&mut self, header: Header, names: Names, address: &[u8]) {
        let (theirs, mine, now) = (header.ack.get(), header.token.get(), self.now());
        let mut link = L::new(address);
        if theirs == 0 || link.is_none() {
            return self.common.counters.junk += 1;
        }
        if names.to != self.common.settings.name.identity {
            return self.common.counters.foreign += 1;
        }
        let name = Name { identity: names.from.get(), incarnation: names.incarnation.get() };
        let known = self.by_identity.get(&name.identity).copied();
        let Some(index) = known.or_else(|| self.insert(name, link.take()?, SEARCH)) else {
            return self.common.counters.refused += 1;
        };
        let Peer { name: known, heard_at, phase, .. } = *self.peer(index);
        if let Some(link) = link.filter(|_| name != known) {
            // A clock that was set back gives a later life a lower number. That is believed once
            // the packets of earlier lives must be gone.
            let quiet = now.saturating_sub(heard_at) > self.common.settings.peer_timeout;
            if name.incarnation < known.incarnation && (!quiet || phase == Phase::Open) {
                return self.common.counters.foreign += 1;
            }
            self.note_restart(index, name.incarnation);
            self[index].move_to(link);
        }
        let Peer { remote_token, phase, .. } = *self.peer(index);
        let age = remote_token.wrapping_sub(theirs) as i32;
        if remote_token != 0 && age > 0 {
            return self.common.counters.foreign += 1;
        }
        if age != 0 && phase != Phase::Unpaired {
            self.start_over(index, Ending::Reset);
        }
        let (peer, _) = &mut self.table[index.get()];
        (peer.remote_token, peer.heard_at) = (theirs, now);
        if (age == 0 && phase == Phase::Unpaired) || (mine != 0 && mine != peer.token) {
            self.common.counters.foreign += 1;
            let reset = Body::Reset(self.common.names_for(peer));
            return self.send_last(index, Head::new(Header::addressed(0, theirs), reset));
        }
        if peer.phase == Phase::Unpaired {
            (peer.phase, peer.expected, peer.credit) =
                (Phase::Paired, theirs, header.credit.max(1));
            peer.paused = header.flags & PAUSE != 0;
            self.common.credits.note_packet(&mut peer.round, now);
        }
        // Each hello renews the index, so that a damaged one does not cripple the session.
        (peer.remote_index, peer.echo, peer.owed) =
            (header.index.get(), header.stamp.get(), Owed::Now);
        if mine != 0 && peer.phase == Phase::Paired {
            if let Some(sent) = self.common.echoed(&header) {
                peer.path.sample(now.saturating_sub(sent));
            }
            self.open(index);
        }
        self.touch(index);
    }

    #[cold]
    pub(super) fn receive_reset(&mut self, header: Header, names: Names) {
        let known = self.by_identity.get(&names.from.get()).copied();
        let Some(index) = known else { return self.common.counters.foreign += 1 };
        let (Peer { name, token, .. }, incarnation) = (*self.peer(index), names.incarnation.get());
        let is_for_this_session = header.token == token && incarnation >= name.incarnation;
        if names.to != self.common.settings.name.identity || !is_for_this_session {
            self.common.counters.foreign += 1;
        } else if incarnation > name.incarnation {
            self.note_restart(index, incarnation);
        } else {
            self.start_over(index, Ending::Reset);
        }
    }

    #[cold]
    pub(super) fn open(&mut self, index: PeerIndex) {
        let it = self.listed(index);
        let watch = &mut it.active.watch;
        it.peer.phase = Phase::Open;
        (watch.since, watch.probes, watch.probe_due) = (it.common.now, 0, watch.ping.is_some());
        self.changes.push_back((index, Change::Opened));
    }

    fn note_restart(&mut self, index: PeerIndex, incarnation: u64) {
        if self.peer(index).phase != Phase::Open {
            self.changes.push_back((index, Change::Restarted));
        }
        self.start_over(index, Ending::Restarted);
        let peer = self.peer(index);
        (peer.name.incarnation, peer.remote_token) = (incarnation, 0);
    }

    /// Gives up this end's token. Before the session is open nothing has been sent, so the user's
    /// payloads simply wait for the next one.
    fn start_over(&mut self, index: PeerIndex, ending: Ending) {
        if self.peer(index).phase == Phase::Open {
            return self.end(index, ending);
        }
        self.renew(index);
        self.listed(index).active.watch.probe_due = true;
    }

    fn renew(&mut self, index: PeerIndex) {
        let (token, peer) = (self.next_token(), self.peer(index));
        let Peer { name, generation, heard_at, remote_token, active, .. } = *peer;
        *peer = Peer { generation, heard_at, remote_token, active, ..Peer::new(name, token) };
    }

    /// Ends the session, or the attempt at one, and drops the packets that are under way.
    #[cold]
    pub fn end(&mut self, index: PeerIndex, ending: Ending) {
        self.read_acks();
        self.renew(index);
        if self.peer(index).active.is_some() {
            let it = self.listed(index);
            it.common.credits.held -= std::mem::take(&mut it.active.reorder).len();
            it.common.pings -= usize::from(it.active.watch.ping.is_some());
            it.link.on_end(&mut it.active.work);
            it.active.flight = Default::default();
            it.active.watch = Watch::new(Phase::Unpaired, it.common.now);
        }
        self.common.counters.junk += u64::from(ending == Ending::Faulty);
        self.changes.push_back((index, Change::Ended(ending)));
    }

    /// Says goodbye, a few times if need be, and ends the session. Nothing else is sent any more.
    pub fn leave(&mut self, index: PeerIndex) {
        if self.peer(index).phase != Phase::Open {
            self.end(index, Ending::Dismissed);
        } else if !self.activate(index).active.watch.leaving {
            let watch = &mut self.listed(index).active.watch;
            (watch.leaving, watch.probe_due, watch.probes) = (true, true, 0);
        }
    }

    /// Ends the session at once, with one goodbye, or with a reset if it is `cut_short`.
    pub fn dismiss(&mut self, index: PeerIndex, cut_short: bool) {
        let reset = Body::Reset(self.common.names_for(&self.table[index.get()].0));
        self.end_with(index, if cut_short { reset } else { Body::Goodbye }, Ending::Dismissed);
    }

    #[cold]
    pub(super) fn end_with(&mut self, index: PeerIndex, last: Body, ending: Ending) {
        let Peer { phase, remote_index, remote_token, expected, .. } = *self.peer(index);
        if phase == Phase::Open {
            let mut header = Header::addressed(remote_index, remote_token);
            header.ack = expected.into();
            self.send_last(index, Head::new(header, last));
        }
        self.end(index, ending);
    }

    /// Queues a packet of a session that is over. If it is lost, the peer asks again.
    fn send_last(&mut self, index: PeerIndex, head: Head) {
        if self.last_packets.len() <= self.table.len() {
            self.last_packets.push_back((index, head));
            self.touch(index);
        }
    }
}
