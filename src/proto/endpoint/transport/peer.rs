//! A peer's state: the little that it always has, and what it borrows while it is active.

use super::{
    Name, PeerIndex, Time,
    credits::{CREDIT_LIFE, FIRST_CREDIT},
    flight::Flight,
    path::Path,
    reorder::Reorder,
};
use std::num::NonZeroU32;

/// How far the session has come. Each end names a session with a token, and a token of this end is
/// only ever paired with one of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Unpaired,
    /// This end knows the peer's token, but the peer may not know this end's.
    Paired,
    Open,
}

/// When the peer must hear from this end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owed {
    Nothing,
    /// After the user had a chance to send something that the ack can ride on.
    Soon,
    Now,
}

pub struct Peer {
    pub name: Name,
    pub heard_at: Time,
    pub token: u32,
    /// The newest that the peer has used in this incarnation, or 0. Older ones stay out.
    pub remote_token: u32,
    pub remote_index: u32,
    pub next_sequence: u32,
    pub expected: u32,
    pub echo: u32,
    pub path: Path,
    pub active: Option<ActiveKey>,
    /// The round of [`Credits`](super::credits::Credits) in which it last sent.
    pub round: u16,
    pub credit: u8,
    pub phase: Phase,
    pub owed: Owed,
    /// It has asked for no new messages.
    pub paused: bool,
    pub repeat_seen: bool,
    /// It is on the list of peers to serve.
    pub listed: bool,
}

impl Peer {
    pub fn new(name: Name, token: u32) -> Self {
        Self {
            name,
            heard_at: 0,
            token,
            remote_token: 0,
            remote_index: 0,
            next_sequence: token,
            expected: 0,
            echo: 0,
            path: Path::default(),
            active: None,
            round: 0,
            credit: FIRST_CREDIT,
            phase: Phase::Unpaired,
            owed: Owed::Nothing,
            paused: false,
            repeat_seen: false,
            listed: false,
        }
    }

    #[inline]
    pub fn expire_credit(&mut self, now: Time) {
        if now.saturating_sub(self.heard_at) > CREDIT_LIFE {
            self.credit = self.credit.min(FIRST_CREDIT);
        }
    }
}

/// The state of a peer that something is awaited from.
pub struct Active<P, K> {
    pub flight: Flight<P>,
    pub reorder: Reorder<K>,
    pub watch: Watch,
    /// The time of its entry among the timers. The entry outlasts the peer's use, so that a stream of
    /// short exchanges sets no timers.
    pub timer: Option<Time>,
}

/// The part of [`Active`] that starts afresh for each peer.
#[derive(Default)]
pub struct Watch {
    /// `None` while it is spare.
    pub peer: Option<PeerIndex>,
    /// When the wait for an answer began.
    pub since: Time,
    /// How long the peer had been silent at `counted_at`, leaving out this end's own long absences.
    pub silence: Time,
    pub counted_at: Time,
    /// Probes since the last answer.
    pub probes: u8,
    pub probe_due: bool,
    /// An answer is due within a round trip, and not merely some day.
    pub urgent: bool,
    /// Data packets since the last that asked for an ack.
    pub unasked: u8,
    /// When the ping began that is not answered yet.
    pub ping: Option<Time>,
    pub leaving: bool,
}

/// The place of an [`Active`] in its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ActiveKey(NonZeroU32);

/// The states in use, and the spare ones. The one returned last is used next, as it is cached.
pub struct Actives<P, K> {
    all: Vec<Active<P, K>>,
    spare: Vec<ActiveKey>,
}

impl<P, K> Default for Actives<P, K> {
    fn default() -> Self {
        Self { all: Vec::new(), spare: Vec::new() }
    }
}

impl<P, K> Actives<P, K> {
    #[inline]
    pub fn insert(&mut self, peer: PeerIndex, now: Time) -> ActiveKey {
        let key = self.spare.pop().unwrap_or_else(|| {
            let (flight, reorder, watch) = Default::default();
            self.all.push(Active { flight, reorder, watch, timer: None });
            ActiveKey(NonZeroU32::MIN.saturating_add(self.all.len() as u32 - 1))
        });
        self[key].watch =
            Watch { peer: Some(peer), since: now, counted_at: now, ..Watch::default() };
        key
    }

    /// Takes back one that holds no packets.
    #[inline]
    pub fn remove(&mut self, key: ActiveKey) {
        self[key].watch.peer = None;
        self.spare.push(key);
    }

    pub fn len(&self) -> usize {
        self.all.len() - self.spare.len()
    }

    /// Frees what a burst to many peers has left. None may be in use, or have a timer.
    pub fn shrink(&mut self) {
        const KEPT: usize = 64;
        if self.all.len() > KEPT {
            self.all.truncate(KEPT);
            self.all.shrink_to_fit();
            self.spare.retain(|key| key.0.get() as usize <= KEPT);
            self.spare.shrink_to_fit();
        }
    }
}

impl<P, K> std::ops::Index<ActiveKey> for Actives<P, K> {
    type Output = Active<P, K>;

    #[inline]
    fn index(&self, key: ActiveKey) -> &Self::Output {
        &self.all[key.0.get() as usize - 1]
    }
}

impl<P, K> std::ops::IndexMut<ActiveKey> for Actives<P, K> {
    #[inline]
    fn index_mut(&mut self, key: ActiveKey) -> &mut Self::Output {
        &mut self.all[key.0.get() as usize - 1]
    }
}
