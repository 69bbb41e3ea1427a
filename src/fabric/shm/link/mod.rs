//! One end of a link between two queue pairs: its own half, and the peer's.

mod receive;
mod remote;
mod send;
mod small;

pub(super) use receive::{Batch, Inbox, Pause};

use super::{
    control::{Pairing, Role},
    exports::Exports,
    peer::Peer,
    record::{Header, State},
    ring::{self, CREDIT, Fault, HALF_LEN, STATE, WORD, Words, Writer, news},
    segment::{Segment, Sharing},
};
use crate::{
    Error, Result,
    copy::copy_raw,
    fabric::{SendRequest, Sge, soft::Cursor, soft::Outbox},
};
use receive::Receiving;
use send::Sending;
use std::{
    os::fd::OwnedFd,
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
    time::{Duration, Instant},
};

/// The bytes that one link copies in one poll before others get their turn.
const COPY_BUDGET: usize = 1 << 20;

/// Why a link cannot go on.
pub(super) enum Trouble {
    /// A request has completed with an error.
    RequestFailed,
    /// A receive has, and the peer's send must too.
    Refused,
    Corrupt(Fault),
}

impl From<Fault> for Trouble {
    fn from(fault: Fault) -> Self {
        Self::Corrupt(fault)
    }
}

/// What a quick look at a link shows.
pub(super) enum Glance {
    Quiet,
    /// There is nothing to do but receive, and [`Link::receive_small`] may try.
    Messages,
    Unusual,
}

/// The two halves, and the way to the peer's bell.
pub(super) struct Halves {
    own: Segment,
    other: Segment,
    writer: Writer,
    /// The link's slot in the peer's bell, once its half has come.
    slot: Option<u32>,
    /// A link that gets this far is in real use, and takes its ring's page faults in one go.
    populate_at: u64,
}

impl Halves {
    #[cfg(any(test, fuzzing))]
    pub fn own(&self) -> &Segment {
        &self.own
    }

    #[inline]
    pub fn peer_state(&self) -> Result<State, Fault> {
        State::decode(self.other.load(STATE, Acquire))
    }

    #[inline]
    fn peer_is_open(&self) -> bool {
        self.other.load(STATE, Acquire) == State::Open.encode()
    }

    /// Rings the peer if it has asked to hear of `news`. It is also a full fence.
    #[inline]
    pub fn announce(&self, peer: &Peer, news: u64) {
        if ring::is_awaited(&self.other, news)
            && let Some(slot) = self.slot
        {
            peer.ring(slot);
        }
    }

    /// Publishes what was written.
    #[inline(always)]
    pub fn finish(&mut self, peer: &Peer) {
        if self.writer.finish(&self.own) {
            self.announce(peer, news::MESSAGES);
            if self.writer.position() > self.populate_at {
                self.populate_at = u64::MAX;
                self.own.populate();
            }
        }
    }

    /// Whether [`Self::finish`] has anything to do.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.writer.has_news()
    }

    #[inline]
    pub fn has_room(&mut self, header: Header) -> Result<bool, Fault> {
        self.writer.has_room(&self.own, &self.other, header.size())
    }

    /// Writes a record whose body is `words`, and then as much from `sges` as the header says.
    /// False if the ring is full.
    ///
    /// # Safety
    /// The memory of `sges` is readable.
    #[inline(always)]
    pub unsafe fn write(
        &mut self,
        header: Header,
        words: &[u64],
        sges: &[Sge],
    ) -> Result<bool, Fault> {
        let size = header.size();
        let Some(at) = self.writer.reserve(&self.own, &self.other, size)? else { return Ok(false) };
        let (record, len) = (self.own.bytes(at, size), header.len - size_of_val(words));
        // SAFETY: the record is aligned, has room for all this, and is not published yet.
        unsafe {
            record.cast::<u64>().write(header.encode());
            record.cast::<u64>().add(1).copy_from_nonoverlapping(words.as_ptr(), words.len());
            let payload = record.add(WORD + size_of_val(words));
            match sges {
                [sge] if sge.len as usize == len => copy_raw(sge.as_ptr(), payload, len),
                _ => drop(Cursor::default().gather(sges, payload, len)),
            }
        }
        Ok(true)
    }
}

/// `header` with the immediate of `request`, if that has one.
#[inline]
pub(super) fn with_immediate(header: Header, request: &SendRequest) -> Header {
    match request.flags & SendRequest::IMMEDIATE {
        0 => header,
        _ => Header {
            flags: header.flags | Header::IMMEDIATE,
            immediate: request.immediate,
            ..header
        },
    }
}

/// What a link needs of its driver in order to send.
pub(super) struct Surroundings<'a> {
    pub peer: &'a Peer,
    pub exports: &'a Exports,
    pub outbox: &'a mut Outbox,
}

pub(super) struct Link {
    pub pairing: Pairing,
    /// Indexes in the driver's tables.
    pub queue: usize,
    pub peer: usize,
    pub receives: usize,
    pub halves: Halves,
    sending: Sending,
    receiving: Receiving,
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
    /// Whether polls look at it, the news that it is rung for, and how long it has been idle.
    pub hot: bool,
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
                own,
                other: Segment::blank(),
                writer: Writer::default(),
                slot: None,
                populate_at: 3 << 10,
            },
            sending: Sending::new(pairing.role == Role::Reliable, rnr_retries),
            receiving: Receiving::default(),
            lost: None,
            ended: false,
            lacks_arena: false,
            full_since: None,
            awaits_room: false,
            deadline: None,
            hot: false,
            watching: 0,
            idle: 0,
        };
        Ok((link, descriptor))
    }

    pub fn attach(&mut self, other: Segment, slot: u32, rnr_delay: Duration) {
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
    pub fn glance(&mut self) -> Glance {
        if self.has_sends() || self.lost.is_some() || !self.halves.peer_is_open() {
            return Glance::Unusual;
        }
        match self.receiving.reader.peek(&self.halves.other) {
            Ok(None) => Glance::Quiet,
            Ok(Some(_)) if self.is_connected() && self.receiving.is_between_messages() => {
                Glance::Messages
            }
            _ => Glance::Unusual,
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
    pub fn stir(&mut self) {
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
        Segment::fence(SeqCst);
    }

    /// Ends every request that is left, and tells the peer what became of the messages.
    pub fn finish_closing(&mut self, refused: bool, outbox: &mut Outbox) {
        self.halves.writer.finish(&self.halves.own);
        let number = self.pairing.local.number;
        self.acknowledge();
        self.receiving.flush(number, outbox);
        let completed = self.sending.flush(number, outbox);
        self.halves.own.store(STATE, State::Closed { completed, refused }.encode(), Release);
        Segment::fence(SeqCst);
    }
}
