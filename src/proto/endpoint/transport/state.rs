//! The transport's state, and the calls that only note what is to be done.

use super::{
    Name, PeerIndex, Time,
    credits::Credits,
    peer::{ActiveKey, Actives, Owed, Peer, Phase},
    wire::Header,
};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, VecDeque},
};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub name: Name,
    pub peer_timeout: Time,
    pub max_peers: usize,
    /// How many packets can wait here to be read.
    pub ring_depth: usize,
}

/// Packets, by what became of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub sent: u64,
    pub data_sent: u64,
    pub resent: u64,
    pub received: u64,
    pub junk: u64,
    pub repeated: u64,
    pub foreign: u64,
    pub refused: u64,
}

/// `P` is the [host](super::Host)'s payload, and `K` its packet.
pub struct Transport<P, K> {
    pub(super) settings: Settings,
    pub(super) peers: Vec<Peer>,
    /// Only greetings look here.
    pub(super) by_identity: HashMap<u64, PeerIndex>,
    /// Where the search for a peer to forget goes on.
    pub(super) hand: usize,
    pub(super) actives: Actives<P, K>,
    pub(super) timers: BinaryHeap<Reverse<(Time, ActiveKey)>>,
    /// Peers that may have something to be sent.
    pub(super) due: VecDeque<PeerIndex>,
    /// Peers that are [`Owed::Soon`].
    pub(super) deferred: Vec<PeerIndex>,
    /// The header of the last packet if that ended a burst, with its time of arrival. Its acks are
    /// read only after the user has had the message, and perhaps sent a reply.
    pub(super) unread_acks: Option<(PeerIndex, Header, Time)>,
    pub(super) credits: Credits,
    pub(super) goodbyes: usize,
    pub(super) last_token: u32,
    pub(super) last_stamp: Time,
    pub(super) counters: Counters,
}

impl<P, K: AsRef<[u8]>> Transport<P, K> {
    pub fn new(settings: Settings) -> Self {
        // Tokens of different incarnations start far apart.
        let first_token = settings.name.incarnation.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        Self {
            settings,
            peers: Vec::new(),
            by_identity: HashMap::new(),
            hand: 0,
            actives: Actives::default(),
            timers: BinaryHeap::new(),
            due: VecDeque::new(),
            deferred: Vec::new(),
            unread_acks: None,
            credits: Credits::new(settings.ring_depth),
            goodbyes: 0,
            last_token: first_token as u32,
            last_stamp: 0,
            counters: Counters::default(),
        }
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    pub fn name(&self, index: PeerIndex) -> Name {
        self.peers[index.get()].name
    }

    /// The payloads that a peer has not acknowledged.
    pub fn in_flight(&mut self, index: PeerIndex) -> impl Iterator<Item = &mut P> {
        let active = self.peers[index.get()].active.map(|key| &mut self.actives[key]);
        active.into_iter().flat_map(|active| active.flight.payloads())
    }

    /// Whether a goodbye still waits for its answer.
    pub fn is_leaving(&self) -> bool {
        self.goodbyes > 0
    }

    /// Has the next [`Self::flush`] look at a peer of which the host wants something new.
    #[inline]
    pub fn touch(&mut self, index: PeerIndex) {
        if !std::mem::replace(&mut self.peers[index.get()].listed, true) {
            self.due.push_back(index);
        }
    }

    /// Sees to it that a peer which the host now awaits is probed. An active one has a timer already.
    #[inline]
    pub fn watch(&mut self, index: PeerIndex) {
        if self.peers[index.get()].active.is_none() {
            self.touch(index);
        }
    }

    /// Whether [`Self::flush`] has any peer to look at.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        !self.due.is_empty()
    }

    /// Has the next flush tell a peer how things stand: its pause is over, or there is now a route.
    pub fn ack_now(&mut self, index: PeerIndex) {
        self.peers[index.get()].owed = Owed::Now;
        self.touch(index);
    }

    /// Probes until [`Answered`](super::Change::Answered), or the session ends.
    pub fn ping(&mut self, index: PeerIndex, now: Time) {
        let key = self.activate(index, now);
        let watch = &mut self.actives[key].watch;
        watch.ping.get_or_insert(now.max(self.last_stamp));
        watch.probe_due = true;
        self.touch(index);
    }

    /// Whether acks wait for [`Self::release_acks`].
    #[inline]
    pub fn has_deferred_acks(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Has the next flush send the acks that found no data to ride on.
    #[inline]
    pub fn release_acks(&mut self) {
        while let Some(index) = self.deferred.pop() {
            if self.peers[index.get()].owed == Owed::Soon {
                self.ack_now(index);
            }
        }
    }

    #[inline]
    pub(super) fn activate(&mut self, index: PeerIndex, now: Time) -> ActiveKey {
        let peer = &mut self.peers[index.get()];
        *peer.active.get_or_insert_with(|| self.actives.insert(index, now))
    }

    pub(super) fn is_open(&self, index: PeerIndex) -> bool {
        self.peers[index.get()].phase == Phase::Open
    }
}
