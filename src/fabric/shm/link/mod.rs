//! One end of a link between two queue pairs: its own half, and the peer's.

mod context;
mod error;
mod halves;
mod progress;
mod receive;
mod receive_state;
mod remote;
mod send;
mod send_state;
mod small;

pub(super) use context::SendContext;
pub(super) use error::LinkError;
pub(super) use halves::{Halves, datagram_header, with_immediate};
pub(super) use receive_state::{Batch, Inbox, Pause};

use super::{
    control::{Pairing, Role},
    record::State,
    ring::{self, CREDIT, HALF_LEN, STATE, Words, Writer, news},
    segment::{Half, Segment, Sharing},
};
use crate::{Error, Result, fabric::soft::Outbox};
use receive_state::ReceiveState;
use send_state::SendState;
use std::{
    os::fd::OwnedFd,
    sync::atomic::{
        Ordering::{Relaxed, Release, SeqCst},
        fence,
    },
    time::{Duration, Instant},
};

/// The bytes that one link copies in one poll before others get their turn.
const COPY_BUDGET: usize = 1 << 20;

/// What a link's next poll has to do, as far as a cheap check tells.
pub(super) enum Readiness {
    Idle,
    /// There is nothing to do but receive, and [`Link::receive_small`] may try.
    Messages,
    Datagrams,
    NeedsFullPoll,
}

pub(super) struct Link {
    pub pairing: Pairing,
    /// Indexes in the driver's tables.
    pub queue: usize,
    pub peer: usize,
    pub receives: usize,
    pub halves: Halves,
    sending: SendState,
    receiving: ReceiveState,
    /// Why the peer will write nothing more, if it did not close its half.
    pub lost: Option<Error>,
    /// Its end has been reported, and it waits to be removed.
    pub ended: bool,
    /// It has met an arena that it does not know; the peer's socket should have it.
    pub lacks_arena: bool,
    /// Since when a datagram has found the ring full.
    pub full_since: Option<Instant>,
    /// That datagram is being held, rather than dropped.
    pub awaits_room: bool,
    /// When it must be looked at although nothing has happened.
    pub deadline: Option<Instant>,
    /// Whether it is polled, the [`news`] for which the peer must ring the bell, and how many polls
    /// have found it idle.
    pub active: bool,
    pub watching: u64,
    pub idle: usize,
}

impl Link {
    /// A link with no peer yet, and the descriptor of its half.
    pub fn new(
        pairing: Pairing,
        [queue, peer, receives]: [usize; 3],
        rnr_retries: u8,
    ) -> Result<(Self, OwnedFd)> {
        let (own, descriptor) = Segment::create("verbline-link", HALF_LEN, Sharing::ReadOnly)?;
        own.store(STATE, State::Open.encode(), Release);
        let link = Self {
            pairing,
            queue,
            peer,
            receives,
            halves: Halves {
                own: own.sized(),
                other: Half::blank(),
                writer: Writer::default(),
                slot: None,
                populate_at: 3 << 10,
            },
            sending: SendState::new(pairing.role == Role::Reliable, rnr_retries),
            receiving: ReceiveState::default(),
            lost: None,
            ended: false,
            lacks_arena: false,
            full_since: None,
            awaits_room: false,
            deadline: None,
            active: false,
            watching: 0,
            idle: 0,
        };
        Ok((link, descriptor))
    }

    pub fn attach(&mut self, other: Half, slot: u32, rnr_delay: Duration) {
        (self.halves.other, self.halves.slot) = (other, Some(slot));
        self.sending.rnr_delay = rnr_delay;
    }

    #[inline]
    pub fn is_attached(&self) -> bool {
        self.halves.slot.is_some()
    }

    #[inline]
    pub fn has_sends(&self) -> bool {
        !self.sending.is_idle() || self.awaits_room
    }

    #[inline(always)]
    pub fn readiness(&mut self) -> Readiness {
        if self.has_sends() || self.lost.is_some() || !self.halves.peer_is_open() {
            return Readiness::NeedsFullPoll;
        }
        match self.receiving.reader.peek(&self.halves.other) {
            Ok(None) => Readiness::Idle,
            Ok(Some(_)) if self.is_connected() && self.receiving.is_between_messages() => {
                Readiness::Messages
            }
            Ok(Some(_)) if self.pairing.role == Role::DatagramReceiver => Readiness::Datagrams,
            _ => Readiness::NeedsFullPoll,
        }
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        matches!(self.pairing.role, Role::Reliable | Role::Unreliable)
    }

    /// Asks the peer to ring for whatever would let this end go on.
    pub fn watch(&mut self) {
        let is_empty = matches!(self.receiving.reader.peek(&self.halves.other), Ok(None));
        self.watching = news::CLOSING
            | if is_empty { news::MESSAGES } else { 0 }
            | if self.has_sends() { news::PROGRESS } else { 0 };
        ring::watch(&self.halves.own, self.watching);
    }

    /// Notes activity: polls will look at it for a while, so the peer need not ring.
    #[inline]
    pub fn note_activity(&mut self) {
        self.idle = 0;
        if self.watching != 0 {
            self.watching = 0;
            ring::watch(&self.halves.own, 0);
        }
    }

    #[inline]
    pub fn grant(&self, credit: u64) {
        self.halves.own.store(CREDIT, credit, Relaxed);
    }

    /// From here on the peer completes no send unacknowledged, and trusts no reference.
    pub fn begin_closing(&self) {
        self.halves.own.store(STATE, State::Closing.encode(), Relaxed);
        fence(SeqCst);
    }

    /// Ends every request that is left, and tells the peer what became of the messages.
    pub fn finish_closing(&mut self, refused: bool, outbox: &mut Outbox) {
        self.halves.writer.finish(&self.halves.own);
        let number = self.pairing.local.number;
        self.acknowledge();
        self.receiving.flush(number, outbox);
        let completed = self.sending.flush(number, outbox);
        self.halves.own.store(STATE, State::Closed { completed, refused }.encode(), Release);
        fence(SeqCst);
    }
}
