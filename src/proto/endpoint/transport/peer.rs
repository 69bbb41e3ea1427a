//! A peer's state: the little that it always has, and what it borrows while it is active.

use super::{
    Link, Name, PeerIndex, Time,
    credits::{CREDIT_LIFE, FIRST_CREDIT},
    flight::Flight,
    path::Path,
    reorder::Reorder,
};

/// How far the session has come. Each end names a session with a token, and a token of this end is
/// only ever paired with one of the peer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Unpaired,
    /// This end knows the peer's token, but the peer may not know this end's.
    Paired,
    Open,
}

/// When the peer must hear from this end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Owed {
    #[default]
    Nothing,
    /// After the user had a chance to send something that the ack can ride on.
    Soon,
    Now,
}

#[derive(Clone, Copy, Default)]
pub struct Peer {
    pub name: Name,
    /// Tells it from other peers that have had its index.
    pub generation: u32,
    pub heard_at: Time,
    pub token: u32,
    /// The newest that the peer has used in this incarnation, or 0. Older ones stay out.
    pub remote_token: u32,
    pub remote_index: u32,
    pub next_sequence: u32,
    pub expected: u32,
    pub echo: u32,
    pub path: Path,
    /// The place of its [`Active`] in their pool.
    pub active: Option<u32>,
    /// The round of [`Credits`](super::credits::Credits) in which it last sent.
    pub round: u16,
    pub credit: u8,
    pub phase: Phase,
    pub owed: Owed,
    /// It has asked for no new messages.
    pub paused: bool,
    pub repeat_seen: bool,
}

impl Peer {
    pub fn new(name: Name, token: u32) -> Self {
        Self { name, token, next_sequence: token, credit: FIRST_CREDIT, ..Self::default() }
    }

    #[inline]
    pub fn expire_credit(&mut self, now: Time) {
        if now.saturating_sub(self.heard_at) > CREDIT_LIFE {
            self.credit = self.credit.min(FIRST_CREDIT);
        }
    }
}

/// The state of a peer that something is to be sent to, or awaited from.
pub struct Active<L: Link> {
    /// `None` while it is spare.
    pub peer: Option<PeerIndex>,
    /// It is on the list of peers to serve.
    pub listed: bool,
    /// It is dropped before the payloads in `flight`.
    pub work: L::Work,
    pub flight: Flight<L::Payload>,
    pub reorder: Reorder<L::Packet>,
    pub watch: Watch,
    /// The time of its entry among the timers. The entry outlasts the peer's use, so that a stream of
    /// short exchanges sets no timers.
    pub timer: Option<Time>,
}

/// The wait for a peer's answers.
#[derive(Default)]
pub struct Watch {
    /// When the wait for an answer began.
    pub since: Time,
    /// How long the peer had been silent at `counted_at`, leaving out this end's own long absences.
    pub silence: Time,
    pub counted_at: Time,
    /// Probes since the last answer.
    pub probes: u8,
    pub probe_due: bool,
    /// Data packets since the last that asked for an ack.
    pub unasked: u8,
    /// When the ping began that is not answered yet.
    pub ping: Option<Time>,
    pub leaving: bool,
}

impl Watch {
    /// The first probe of a peer that has no session is its greeting, and so is due at once.
    #[inline]
    pub fn new(phase: Phase, now: Time) -> Self {
        Self { since: now, counted_at: now, probe_due: phase != Phase::Open, ..Self::default() }
    }
}
