//! Finds the owner of a queue from a completion's `wr_id`, or from an event.

use super::schedule::OwnerId;
use crate::{
    Error, ErrorKind, Result,
    fabric::{QueueId, SharedQueueId, WorkId},
};
use std::collections::HashMap;

/// An owner, and its own number for one of its queues or listeners.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Target {
    pub owner: OwnerId,
    pub token: u32,
}

/// Which queue of a queue pair a completion is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueueKind {
    Send,
    Receive,
}

impl QueueKind {
    #[inline]
    pub fn of(id: WorkId) -> Self {
        if id.0 & RECEIVE == 0 { Self::Send } else { Self::Receive }
    }
}

/// A queue's index in the table, under a generation that changes at each reset and reuse, so that
/// late completions are dropped. It is the low half of a `wr_id`; the high half is the owner's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tag(u32);

const RECEIVE: u64 = 1 << 30;
const INDEX: u32 = (1 << 20) - 1;

impl Tag {
    /// No `wr_id` has it.
    const VACANT: Self = Self(u32::MAX);

    #[inline]
    pub fn work_id(self, kind: QueueKind, place: u32) -> WorkId {
        let kind = if kind == QueueKind::Receive { RECEIVE } else { 0 };
        WorkId(u64::from(place) << 32 | kind | u64::from(self.0))
    }

    /// Ids that were not made here, such as those posted through raw handles, match no entry.
    #[inline]
    pub(super) fn of(id: WorkId) -> Self {
        Self((id.0 & !RECEIVE) as u32)
    }

    #[inline]
    fn index(self) -> usize {
        (self.0 & INDEX) as usize
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum DriverId {
    Pair(usize),
    Shared(usize),
}

struct Entry {
    tag: Tag,
    target: Target,
    generation: u16,
    member: u8,
    port: Option<u8>,
    id: DriverId,
}

#[derive(Default)]
pub(crate) struct QueueTable {
    entries: Vec<Entry>,
    vacant: Vec<usize>,
    by_id: HashMap<DriverId, usize>,
}

impl QueueTable {
    pub fn check_room(&self) -> Result<()> {
        // The last index is that of `WorkId::NONE`.
        if self.vacant.is_empty() && self.entries.len() >= INDEX as usize {
            let message = "a poller holds at most 1,048,575 queue pairs";
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        Ok(())
    }

    pub fn add_pair(&mut self, id: QueueId, port: u8, target: Target) -> Tag {
        self.add(DriverId::Pair(id.0), (id.member(), Some(port)), target)
    }

    pub fn add_shared(&mut self, id: SharedQueueId, target: Target) -> Tag {
        self.add(DriverId::Shared(id.0), (id.member(), None), target)
    }

    fn add(&mut self, id: DriverId, (member, port): (u8, Option<u8>), target: Target) -> Tag {
        let entry = Entry { tag: Tag::VACANT, target, generation: 0, member, port, id };
        let index = self.vacant.pop().unwrap_or(self.entries.len());
        match self.entries.get_mut(index) {
            Some(old) => *old = Entry { generation: old.generation, ..entry },
            None => self.entries.push(entry),
        }
        self.by_id.insert(id, index);
        self.renew(Tag(index as u32))
    }

    /// A new tag for the same queue.
    pub fn renew(&mut self, tag: Tag) -> Tag {
        let entry = &mut self.entries[tag.index()];
        entry.generation = (entry.generation + 1) & 0x3ff;
        entry.tag = Tag(u32::from(entry.generation) << 20 | tag.index() as u32);
        entry.tag
    }

    pub fn remove(&mut self, tag: Tag) {
        let entry = &mut self.entries[tag.index()];
        entry.tag = Tag::VACANT;
        // A driver may have given the id to another queue since it destroyed this one.
        if self.by_id.get(&entry.id) == Some(&tag.index()) {
            self.by_id.remove(&entry.id);
        }
        self.vacant.push(tag.index());
    }

    #[inline]
    pub(super) fn target(&self, tag: Tag) -> Option<Target> {
        self.entries.get(tag.index()).filter(|entry| entry.tag == tag).map(|entry| entry.target)
    }

    pub(super) fn of_pair(&self, id: QueueId) -> Option<Tag> {
        self.by_id.get(&DriverId::Pair(id.0)).map(|&index| self.entries[index].tag)
    }

    pub(super) fn of_shared(&self, id: SharedQueueId) -> Option<Tag> {
        self.by_id.get(&DriverId::Shared(id.0)).map(|&index| self.entries[index].tag)
    }

    /// A member's queue pairs on `port`, or with `None` all its queues.
    pub(super) fn on_port(&self, member: u8, port: Option<u8>) -> Vec<Tag> {
        let is_on =
            |entry: &&Entry| entry.member == member && (port.is_none() || entry.port == port);
        let entries = self.entries.iter().filter(is_on);
        entries.map(|entry| entry.tag).filter(|&tag| tag != Tag::VACANT).collect()
    }
}
