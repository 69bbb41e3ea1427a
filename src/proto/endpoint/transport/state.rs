//! The transport's state, and the calls that only note what is to be done.

use super::{
    Change, Link, Name, PeerIndex, Time,
    credits::Credits,
    peer::{Active, Owed, Peer, Watch},
    wire::{Head, Header, Names},
};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, VecDeque},
};

/// Stamps count in this many nanoseconds.
pub const STAMP_UNIT: Time = 16;

#[derive(Clone, Copy, Debug, Default)]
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
    /// The user may add what a peer has taken in other ways.
    pub acknowledged: u64,
    pub received: u64,
    pub junk: u64,
    pub repeated: u64,
    pub foreign: u64,
    pub refused: u64,
}

/// What all peers share.
#[derive(Default)]
pub struct Common {
    pub settings: Settings,
    pub now: Time,
    pub(super) last_stamp: Time,
    pub credits: Credits,
    /// How many peers have yet to answer a ping.
    pub pings: usize,
    pub counters: Counters,
}

impl Common {
    /// When the packet left whose stamp a header echoes.
    #[inline]
    pub(super) fn echoed(&self, header: &Header) -> Option<Time> {
        let age = ((self.last_stamp / STAMP_UNIT) as u32).wrapping_sub(header.echo.get());
        self.last_stamp.checked_sub(Time::from(age) * STAMP_UNIT).filter(|_| header.echo != 0)
    }

    pub(super) fn names_for(&self, peer: &Peer) -> Names {
        let Name { identity, incarnation } = self.settings.name;
        Names {
            to: peer.name.identity.into(),
            from: identity.into(),
            incarnation: incarnation.into(),
        }
    }
}

/// A table of peers, which gives each one's [`Link`] by its index.
pub struct Transport<L: Link> {
    pub common: Common,
    pub(super) table: Vec<(Peer, L)>,
    /// Only greetings look here.
    pub(super) by_identity: HashMap<u64, PeerIndex>,
    /// Where the search for a peer to forget goes on.
    pub(super) hand: usize,
    pub(super) actives: Vec<Active<L>>,
    /// The one returned last is used next, as it is cached.
    pub(super) spare: Vec<u32>,
    pub(super) timers: BinaryHeap<Reverse<(Time, u32)>>,
    /// Peers that may have something to be sent.
    pub(super) due: VecDeque<PeerIndex>,
    /// Peers that are [`Owed::Soon`].
    pub(super) deferred: Vec<PeerIndex>,
    /// The header of the last data packet, with its time of arrival. Its acks are read only after
    /// the user has had the message, and perhaps sent a reply.
    pub(super) unread_acks: Option<(PeerIndex, Header, Time)>,
    /// Goodbyes and resets, which belong to no session any more. Their peers are `due` till they leave.
    pub(super) last_packets: VecDeque<(PeerIndex, Head)>,
    pub(super) changes: VecDeque<(PeerIndex, Change)>,
    pub(super) last_token: u32,
}

/// An active peer, with all that it takes to serve it.
pub(super) struct ActivePeer<'a, L: Link> {
    pub index: PeerIndex,
    pub peer: &'a mut Peer,
    pub link: &'a mut L,
    pub active: &'a mut Active<L>,
    pub common: &'a mut Common,
}

impl<L: Link> Transport<L> {
    pub fn new(settings: Settings) -> Self {
        // Tokens of different endpoints and incarnations start far apart.
        let seed = settings.name.incarnation ^ settings.name.identity.rotate_left(32);
        let credits = Credits::new(settings.ring_depth);
        Self {
            common: Common { settings, credits, ..Common::default() },
            table: Vec::new(),
            by_identity: HashMap::new(),
            hand: 0,
            actives: Vec::new(),
            spare: Vec::new(),
            timers: BinaryHeap::new(),
            due: VecDeque::new(),
            deferred: Vec::new(),
            unread_acks: None,
            last_packets: VecDeque::new(),
            changes: VecDeque::new(),
            last_token: (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32,
        }
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.common.now
    }

    pub fn indices(&self) -> impl ExactSizeIterator<Item = PeerIndex> + use<L> {
        (0..self.table.len() as u32).map(PeerIndex)
    }

    /// The name and the generation of the peer that has this index now.
    #[inline]
    pub fn identify(&self, index: PeerIndex) -> Option<(Name, u32)> {
        self.table.get(index.get()).map(|(peer, _)| (peer.name, peer.generation))
    }

    /// What has happened to a peer. All of it must be taken before the next [`Self::flush`].
    #[inline]
    pub fn next_change(&mut self) -> Option<(PeerIndex, Change)> {
        self.changes.pop_front()
    }

    #[inline]
    pub fn is_active(&self, index: PeerIndex) -> bool {
        self.table[index.get()].0.active.is_some()
    }

    /// The state of a peer, if it is active.
    #[inline]
    pub fn active(&mut self, index: PeerIndex) -> Option<&mut Active<L>> {
        self.actives.get_mut(self.table[index.get()].0.active? as usize)
    }

    /// The user's part of that state. An idle peer becomes active.
    #[inline]
    pub fn work(&mut self, index: PeerIndex) -> &mut L::Work {
        &mut self.activate(index).active.work
    }

    /// Has the next [`Self::flush`] look at a peer of which the user wants something new.
    #[inline]
    pub fn touch(&mut self, index: PeerIndex) -> &mut L::Work {
        &mut self.listed(index).active.work
    }

    /// Whether [`Self::flush`] has anything to do.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        !self.due.is_empty()
    }

    /// Has the next flush tell a peer how things stand: its pause is over, or there is now a route.
    pub fn ack_now(&mut self, index: PeerIndex) {
        self.listed(index).peer.owed = Owed::Now;
    }

    /// Probes until [`Change::Answered`], or the session ends.
    pub fn ping(&mut self, index: PeerIndex) {
        let ActivePeer { active: Active { watch, .. }, common, .. } = self.listed(index);
        common.pings += usize::from(watch.ping.is_none());
        watch.ping.get_or_insert(common.now.max(common.last_stamp));
        watch.probe_due = true;
    }

    /// For how long a peer has left a ping unanswered.
    pub fn ping_age(&self, index: PeerIndex) -> Option<Time> {
        let active = &self.actives[self.table[index.get()].0.active? as usize];
        Some(self.now().saturating_sub(active.watch.ping?))
    }

    /// Whether acks wait for [`Self::release_acks`].
    #[inline]
    pub fn has_deferred_acks(&self) -> bool {
        !self.deferred.is_empty() || self.unread_acks.is_some()
    }

    #[inline]
    pub(super) fn peer(&mut self, index: PeerIndex) -> &mut Peer {
        &mut self.table[index.get()].0
    }

    #[inline(always)]
    pub(super) fn activate(&mut self, index: PeerIndex) -> ActivePeer<'_, L> {
        let key = self.peer(index).active.unwrap_or_else(|| self.lend_active(index));
        let (peer, link) = &mut self.table[index.get()];
        let (active, common) = (&mut self.actives[key as usize], &mut self.common);
        ActivePeer { index, peer, link, active, common }
    }

    /// Like [`Self::activate`], and the next flush serves it.
    #[inline]
    pub(super) fn listed(&mut self, index: PeerIndex) -> ActivePeer<'_, L> {
        if !std::mem::replace(&mut self.activate(index).active.listed, true) {
            self.due.push_back(index);
        }
        self.activate(index)
    }

    /// It is listed, so that the next flush gives it a timer or takes the state back.
    #[inline(never)]
    fn lend_active(&mut self, index: PeerIndex) -> u32 {
        let key = self.spare.pop().unwrap_or_else(|| {
            let (peer, listed, work, flight, reorder, watch, timer) = Default::default();
            self.actives.push(Active { peer, listed, work, flight, reorder, watch, timer });
            self.actives.len() as u32 - 1
        });
        let ((peer, _), active) = (&mut self.table[index.get()], &mut self.actives[key as usize]);
        (peer.active, active.peer, active.listed) = (Some(key), Some(index), true);
        active.watch = Watch::new(peer.phase, self.common.now);
        self.due.push_back(index);
        key
    }
}

impl<L: Link> std::ops::Index<PeerIndex> for Transport<L> {
    type Output = L;

    #[inline]
    fn index(&self, index: PeerIndex) -> &L {
        &self.table[index.get()].1
    }
}

impl<L: Link> std::ops::IndexMut<PeerIndex> for Transport<L> {
    #[inline]
    fn index_mut(&mut self, index: PeerIndex) -> &mut L {
        &mut self.table[index.get()].1
    }
}
