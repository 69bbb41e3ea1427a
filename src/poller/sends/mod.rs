//! Send queues: requests are staged, go out in chains, and retire in order.

mod ending;
mod lone;
mod posting;

use super::{
    Chain, Engine, OperationKey, PollerCounters, QueueKey, QueueSettings, WaitList,
    chain::Limits,
    operations::{Operation, Operations},
    queue::Tag,
};
use crate::fabric::{PLAIN_CHAIN, WorkId};

pub(super) struct Sends {
    chain: Chain,
    /// The front of the chain up to here is posted already.
    next_request: usize,
    next_sge: usize,
    /// The ends of the list of operations that have not retired, whether posted or staged.
    oldest: OperationKey,
    newest: OperationKey,
    /// What [`OperationKey::LONE`] names. While it runs, it comes before the list.
    lone: Operation,
    /// Its id, while it runs.
    lone_id: WorkId,
    /// Posted, and not known to have completed.
    in_flight: usize,
    retired: u64,
    /// Those of the retired that ended with an error.
    failed: u64,
    /// Those of `retired` from the first failure on, whose operations end when the queue has stopped.
    passed_over: u64,
    doorbells: u64,
    depth: usize,
    doorbell_batch: usize,
    signal_interval: usize,
    /// The longest chain that may skip staging: it needs one doorbell and one completion.
    plain_chain: usize,
    /// It is on the engine's list of doorbells to ring.
    listed: bool,
    /// Above 0 while requests have lately found others under way.
    crowding: u8,
    room_waiters: WaitList,
}

impl Sends {
    pub fn new(settings: &QueueSettings, limits: Limits) -> Self {
        Self {
            // Left to grow they would start with four, and most queues stage one at a time.
            chain: Chain { requests: Vec::with_capacity(1), sges: Vec::with_capacity(1), limits },
            next_request: 0,
            next_sge: 0,
            oldest: OperationKey::NONE,
            newest: OperationKey::NONE,
            lone: Operation::vacant(1),
            lone_id: WorkId::NONE,
            in_flight: 0,
            retired: 0,
            failed: 0,
            passed_over: 0,
            doorbells: 0,
            depth: settings.spec.send_depth,
            doorbell_batch: settings.doorbell_batch,
            signal_interval: settings.signal_interval,
            plain_chain: PLAIN_CHAIN.min(settings.doorbell_batch).min(settings.signal_interval),
            listed: false,
            crowding: 0,
            room_waiters: WaitList::default(),
        }
    }

    #[inline]
    fn staged(&self) -> usize {
        self.chain.requests.len() - self.next_request
    }

    #[inline(always)]
    fn append(&mut self, key: OperationKey, operations: &mut Operations) {
        match self.oldest {
            OperationKey::NONE => self.oldest = key,
            _ => operations[self.newest].next = key,
        }
        self.newest = key;
    }

    /// Takes out of the list an operation that no request of has been posted, with its requests.
    fn withdraw(&mut self, key: OperationKey, operations: &mut Operations) -> bool {
        let (mut ahead, mut previous, mut at) =
            (usize::from(self.has_lone()), OperationKey::NONE, self.oldest);
        while at != key {
            ahead += operations[at].left;
            (previous, at) = (at, operations[at].next);
        }
        let (count, next) = (operations[key].count, operations[key].next);
        // The rest of a batch that has begun must follow.
        if ahead < self.in_flight
            || operations[key].left < count
            || ahead + count > self.in_flight + self.staged()
        {
            return false;
        }
        let skip = ahead - self.in_flight;
        let sge = self.next_sge + self.sge_count(0, skip);
        self.chain.sges.drain(sge..sge + self.sge_count(skip, count));
        self.chain.requests.drain(self.next_request + skip..self.next_request + skip + count);
        *operations.get(previous).map_or(&mut self.oldest, |previous| &mut previous.next) = next;
        if self.newest == key {
            self.newest = previous;
        }
        true
    }

    #[inline(always)]
    fn next_id(&self, tag: Tag) -> WorkId {
        tag.id(Tag::SEND, (self.retired as u32).wrapping_add(self.in_flight as u32))
    }

    #[inline(always)]
    fn note_doorbell(&mut self, requests: usize, counters: &mut PollerCounters) {
        self.in_flight += requests;
        self.doorbells += 1;
        counters.doorbells += 1;
        counters.requests += requests as u64;
    }

    fn pass_over(&mut self, requests: usize) {
        self.in_flight -= requests;
        self.retired += requests as u64;
        self.passed_over += requests as u64;
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight + self.staged() == 0
    }

    /// Forgets its requests, and gives the one operation that is not in the slab.
    pub fn abort(&mut self) -> &mut Operation {
        self.drop_staged();
        (self.in_flight, self.oldest, self.lone_id) = (0, OperationKey::NONE, WorkId::NONE);
        self.failed += 1;
        self.retired += 1;
        &mut self.lone
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn limits(&self) -> &Limits {
        &self.chain.limits
    }

    pub fn drop_staged(&mut self) {
        self.chain.requests.clear();
        self.chain.sges.clear();
        (self.next_request, self.next_sge) = (0, 0);
    }

    /// The SGEs of `count` staged requests, after the first `skip`.
    fn sge_count(&self, skip: usize, count: usize) -> usize {
        let requests = &self.chain.requests[self.next_request + skip..][..count];
        requests.iter().map(|request| usize::from(request.segments)).sum()
    }
}

impl Engine {
    /// How many more requests fit into the send queue. If none do, the future that is parking is
    /// woken when some do, or the queue fails.
    #[inline]
    pub fn send_room(&mut self, queue: QueueKey) -> usize {
        let sends = &mut self.queues[queue].sends;
        let room = sends.depth.saturating_sub(sends.in_flight + sends.staged());
        if room == 0 {
            self.waiters.enlist(&mut sends.room_waiters);
        }
        room
    }

    /// How many requests have ended, in order, since the queue was made.
    #[inline]
    pub fn sends_retired(&self, queue: QueueKey) -> u64 {
        let sends = &self.queues[queue].sends;
        sends.retired - sends.passed_over
    }

    /// How many of those that have ended succeeded. They come before all that failed.
    #[inline]
    pub fn sends_succeeded(&self, queue: QueueKey) -> u64 {
        let sends = &self.queues[queue].sends;
        sends.retired - sends.passed_over - sends.failed
    }

    /// How many of those that have ended failed.
    pub fn sends_failed(&self, queue: QueueKey) -> u64 {
        self.queues[queue].sends.failed
    }

    pub fn doorbells(&self, queue: QueueKey) -> u64 {
        self.queues[queue].sends.doorbells
    }

    /// The largest payload that goes inline.
    pub fn inline_limit(&self, queue: QueueKey) -> usize {
        self.queues[queue].sends.chain.limits.inline
    }

    /// Whether other tasks seem to send on this queue too, so that a yield would gather a chain.
    #[inline]
    pub fn is_crowded(&self, queue: QueueKey) -> bool {
        self.queues[queue].sends.crowding > 0
    }
}
