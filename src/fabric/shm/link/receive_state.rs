//! A link's place in the peer's ring, and where its messages and completions go.

use super::super::{groups::Membership, record::Header, ring::Reader};
use crate::{
    address::{QueuePairAddress, QueuePairNumber},
    fabric::{
        Completion, Status,
        soft::{Landing, Outbox, ReceiveQueue},
    },
};
use std::time::Instant;

/// The completions of one poll.
pub(in super::super) struct Batch<'a> {
    pub slots: &'a mut [Completion],
    pub len: usize,
}

impl Batch<'_> {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len >= self.slots.len()
    }

    #[inline]
    pub fn push(&mut self, completion: Completion) {
        self.slots[self.len] = completion;
        self.len += 1;
    }
}

/// The queue pair that messages arrive at.
pub(in super::super) struct Inbox<'a> {
    pub address: &'a QueuePairAddress,
    pub groups: &'a [Membership],
    pub receives: &'a mut ReceiveQueue,
}

/// Why receiving has paused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in super::super) enum Pause {
    /// Nothing is there that can ever be delivered.
    Drained,
    /// A message has no receive.
    Starved,
    /// More can be done at once.
    Busy,
}

/// A message whose parts are arriving.
pub(super) struct Assembly {
    pub first: Header,
    pub len: usize,
    pub left: usize,
    /// The bytes already copied of the reference that is next in the ring.
    pub copied: usize,
    /// The peer's socket has been read in search of that reference's arena.
    pub searched: bool,
    /// False if it is being dropped.
    pub lands: bool,
}

#[derive(Default)]
pub(super) struct ReceiveState {
    pub reader: Reader,
    /// How many messages have been taken.
    pub accepted: u32,
    pub assembly: Option<Assembly>,
    pub landing: Landing,
    /// The link is on its receive queue's list of those that starve, and since when it has.
    pub starved: bool,
    pub starved_since: Option<Instant>,
    /// The peer may be waiting to hear of a message that was taken.
    pub awaited: bool,
    pub announced: u64,
}

impl ReceiveState {
    /// Notes that messages were delivered, all of which had `flags`.
    #[inline]
    pub fn count(&mut self, messages: usize, flags: u8) {
        self.accepted = self.accepted.wrapping_add(messages as u32);
        self.awaited |= flags & Header::UNAWAITED == 0;
        self.starved_since = None;
    }

    #[inline]
    pub fn is_between_messages(&self) -> bool {
        self.assembly.is_none()
    }

    pub fn flush(&mut self, number: QueuePairNumber, outbox: &mut Outbox) {
        if self.assembly.take().is_some_and(|assembly| assembly.lands) {
            outbox.end(number, self.landing.id, Status::FLUSHED);
        }
    }
}
