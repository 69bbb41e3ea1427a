//! What the poller knows about one queue pair.

use super::{
    Engine, Offloaded, Owner, RingSettings, SharedKey, WaitList, receive_lists::Lists,
    receive_ring::Inbox, sends::Sends,
};
use crate::{
    Error, Result,
    address::{Gid, Lid, QueuePairAddress},
    fabric::{CmId, QueueId, QueueSpec, WorkId},
};
use std::{
    ops::{Index, IndexMut},
    time::Instant,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueKey(pub(super) u32);

/// A queue pair to make, already checked against the device's capabilities.
#[derive(Clone, Debug)]
pub(crate) struct QueueSettings {
    /// The engine fills in `shared_receives` and `beside`.
    pub spec: QueueSpec,
    pub receiving: Receiving,
    pub beside: Option<QueueKey>,
    /// The most requests for one doorbell.
    pub doorbell_batch: usize,
    /// The most requests for one completion.
    pub signal_interval: usize,
}

/// Where a queue pair's receive buffers come from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Receiving {
    /// The caller posts its own, with [`Engine::receive_into`].
    Lists,
    Ring(RingSettings),
    Shared(SharedKey),
}

/// The low half of a `wr_id`: the kind of queue, its generation and its index. The high half is the
/// request's place in that queue. A late completion has an old generation, and is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tag(u32);

impl Tag {
    pub const SEND: u32 = 0;
    pub const RECEIVE: u32 = 1;
    pub const SHARED: u32 = 2;
    pub const MAX_INDEX: usize = (1 << 20) - 1;

    pub fn new(index: usize, generation: u16) -> Self {
        Self(u32::from(generation & 0x3ff) << 20 | index as u32)
    }

    #[inline]
    pub fn id(self, kind: u32, place: u32) -> WorkId {
        WorkId(u64::from(place) << 32 | u64::from(kind << 30 | self.0))
    }

    /// The kind, the tag and the place.
    #[inline]
    pub fn split(id: WorkId) -> (u32, Self, u32) {
        (id.0 as u32 >> 30, Self(id.0 as u32 & 0x3fff_ffff), (id.0 >> 32) as u32)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize & Self::MAX_INDEX
    }
}

/// Gives each reuse of an index a new tag.
#[derive(Default)]
pub(super) struct Generations(Vec<u16>);

impl Generations {
    pub fn next_tag(&mut self, index: usize) -> Tag {
        if self.0.len() <= index {
            self.0.resize(index + 1, 0);
        }
        self.0[index] = self.0[index].wrapping_add(1);
        Tag::new(index, self.0[index])
    }
}

#[repr(u8)]
pub(super) enum State {
    /// Takes receives, but has no peer yet.
    New,
    /// Takes sends too, and holds them. Without a job, the connection manager is at work.
    Connecting(Option<Offloaded<Result<()>>>),
    Ready,
    /// Waits for the device to let go of what was posted, and at the deadline makes it.
    Stopping {
        cause: Error,
        /// The cause is a bare flush, which a later completion may explain.
        is_unexplained: bool,
        deadline: Instant,
        takes_shared_receives: bool,
    },
    /// The device touches none of its memory.
    Stopped(Error),
}

pub(super) struct Queue {
    pub tag: Tag,
    /// `None` once the driver has destroyed it.
    pub id: Option<QueueId>,
    pub state: State,
    pub sends: Sends,
    pub inbox: Inbox,
    pub lists: Lists,
    pub owner: Option<Owner>,
    /// Woken when the state changes.
    pub watchers: WaitList,
    pub address: QueuePairAddress,
    pub peer: Option<QueuePairAddress>,
    pub port: u8,
    pub cm: Option<CmId>,
    pub greeting: Option<Box<super::cm::Greeting>>,
    /// The groups that it hears, each with the number of its memberships.
    pub groups: Vec<(Gid, Lid, usize)>,
    /// Its handles are gone: it is destroyed as soon as it has stopped.
    pub closing: bool,
    /// The user has let go, but it may still have to send what its sink took.
    pub dropped: bool,
    pub has_sink: bool,
}

impl Queue {
    #[inline]
    pub fn key(&self) -> QueueKey {
        QueueKey(self.tag.index() as u32)
    }

    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        match &self.state {
            State::Stopping { cause, .. } | State::Stopped(cause) => Some(cause),
            _ => None,
        }
    }

    /// The driver's id, if sends may be posted.
    #[inline(always)]
    pub fn ready_id(&self) -> Option<QueueId> {
        if matches!(self.state, State::Ready) { self.id } else { None }
    }

    /// The driver's id, while requests may be posted.
    #[inline]
    pub fn live_id(&self) -> Result<QueueId> {
        match (self.failure(), self.id) {
            (None, Some(id)) => Ok(id),
            (Some(cause), _) => Err(cause.clone()),
            (None, None) => unreachable!("a queue is destroyed only after it has failed"),
        }
    }
}

/// A slab whose look-up, which every message makes, is one bounds check and one null check.
#[derive(Default)]
pub(super) struct Queues {
    entries: Vec<Option<Box<Queue>>>,
    vacant: Vec<QueueKey>,
}

impl Queues {
    /// The index that the next queue gets.
    pub fn vacant_index(&self) -> usize {
        self.vacant.last().map_or(self.entries.len(), |key| key.0 as usize)
    }

    pub fn insert(&mut self, queue: Queue) {
        match self.vacant.pop() {
            Some(key) => self.entries[key.0 as usize] = Some(Box::new(queue)),
            None => self.entries.push(Some(Box::new(queue))),
        }
    }

    pub fn remove(&mut self, key: QueueKey) -> Box<Queue> {
        self.vacant.push(key);
        self.entries[key.0 as usize].take().expect("a live queue")
    }

    #[inline(always)]
    pub fn get(&mut self, key: QueueKey) -> Option<&mut Queue> {
        self.entries.get_mut(key.0 as usize)?.as_deref_mut()
    }

    #[inline(always)]
    pub fn tagged(&mut self, tag: Tag) -> Option<&mut Queue> {
        self.get(QueueKey(tag.index() as u32)).filter(|queue| queue.tag == tag)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.entries.iter_mut().flatten().map(|queue| &mut **queue)
    }

    pub fn keys_where(&self, wanted: impl Fn(&Queue) -> bool) -> Vec<QueueKey> {
        self.entries
            .iter()
            .flatten()
            .filter(|queue| wanted(queue))
            .map(|queue| queue.key())
            .collect()
    }
}

impl Index<QueueKey> for Queues {
    type Output = Queue;

    #[inline(always)]
    fn index(&self, key: QueueKey) -> &Queue {
        self.entries[key.0 as usize].as_deref().expect("a live queue")
    }
}

impl IndexMut<QueueKey> for Queues {
    #[inline(always)]
    fn index_mut(&mut self, key: QueueKey) -> &mut Queue {
        self.get(key).expect("a live queue")
    }
}

impl Engine {
    pub fn address(&self, queue: QueueKey) -> QueuePairAddress {
        self.queues[queue].address
    }

    pub fn peer(&self, queue: QueueKey) -> Option<QueuePairAddress> {
        self.queues[queue].peer
    }

    /// Why the queue pair takes no more requests. What arrived before can still be taken.
    #[inline]
    pub fn failure(&self, queue: QueueKey) -> Option<&Error> {
        self.queues[queue].failure()
    }

    /// Whether it is connected, and has not failed.
    pub fn is_ready(&self, queue: QueueKey) -> bool {
        matches!(self.queues[queue].state, State::Ready)
    }

    /// From now on `owner` is told of the queue's completions and changes of state.
    pub fn set_owner(&mut self, queue: QueueKey, owner: Owner) {
        self.queues[queue].owner = Some(owner);
    }

    /// The `ibv_qp` and its two `ibv_cq`s.
    pub fn raw_handles(&self, queue: QueueKey) -> Option<[std::ptr::NonNull<std::ffi::c_void>; 3]> {
        self.driver.raw_handles(self.queues[queue].id?)
    }
}
