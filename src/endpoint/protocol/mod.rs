//! Reliable, ordered packets between many peers, as a state machine with no I/O and no clock.
//!
//! It knows nothing of the crate around it, so that benchmarks and fuzz targets can include it.
//!
//! Nothing is sent again on a time-out. Each transmission has a stamp, which acks echo, and a packet
//! is lost once a later one is known to have arrived without it. Silence only brings a probe, an
//! empty packet whose echo gives that proof. So a peer that is merely slow gets nothing twice.

mod credits;
mod flight;
mod host;
mod input;
mod output;
mod path;
mod peer;
mod reorder;
mod session;
#[cfg(test)]
pub mod simulation;
#[cfg(test)]
mod tests;
mod timers;
pub mod wire;

pub use host::{Change, Ending, Host, Name, PeerIndex, Tail, Time, Want};

use credits::Credits;
use peer::{Actives, Loan, Owed, Peer, Phase};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, VecDeque},
};

/// The most packets under way to one peer, which is also the size of its reorder buffer.
pub const MAX_WINDOW: usize = 128;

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
pub struct Tally {
    pub sent: u64,
    pub data_sent: u64,
    pub resent: u64,
    pub received: u64,
    pub junk: u64,
    pub repeated: u64,
    pub foreign: u64,
    pub refused: u64,
}

/// `P` is the host's [`Payload`](Host::Payload), and `K` its [`Packet`](Host::Packet).
pub struct Protocol<P, K> {
    settings: Settings,
    peers: Vec<Peer>,
    /// Only greetings look here.
    by_identity: HashMap<u64, PeerIndex>,
    /// Where the search for a peer to forget goes on.
    hand: usize,
    actives: Actives<P, K>,
    timers: BinaryHeap<Reverse<(Time, Loan)>>,
    /// Peers that may have something to be sent.
    due: VecDeque<PeerIndex>,
    /// Peers that are [`Owed::Soon`].
    deferred: Vec<PeerIndex>,
    credits: Credits,
    goodbyes: usize,
    last_token: u32,
    last_stamp: Time,
    tally: Tally,
}

impl<P, K: AsRef<[u8]>> Protocol<P, K> {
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
            credits: Credits::new(settings.ring_depth),
            goodbyes: 0,
            last_token: first_token as u32,
            last_stamp: 0,
            tally: Tally::default(),
        }
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    pub fn name(&self, index: PeerIndex) -> Name {
        self.peers[index.get()].name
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

    /// Has the next flush tell a peer how things stand: its pause is over, or there is now a route.
    pub fn prod(&mut self, index: PeerIndex) {
        self.peers[index.get()].owed = Owed::Now;
        self.touch(index);
    }

    /// Probes until [`Change::Answered`], or the session ends.
    pub fn ping(&mut self, index: PeerIndex, now: Time) {
        let loan = self.activate(index, now);
        let watch = &mut self.actives[loan].watch;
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
                self.prod(index);
            }
        }
    }

    #[inline]
    fn activate(&mut self, index: PeerIndex, now: Time) -> Loan {
        let peer = &mut self.peers[index.get()];
        *peer.active.get_or_insert_with(|| self.actives.lend(index, now))
    }

    fn is_open(&self, index: PeerIndex) -> bool {
        self.peers[index.get()].phase == Phase::Open
    }
}
