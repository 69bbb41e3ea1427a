//! Send queues: requests are staged, go out in chains, and retire in order.

use super::{
    Chain, Counters, Engine, OperationKey, QueueKey, QueueSettings, Refusal, Staged, WaitList,
    chain::Limits,
    operations::{Operations, Stage},
    queue::{State, Tag},
};
use crate::{
    Error, ErrorKind, Failed, Result,
    fabric::{Completion, PLAIN_CHAIN, QueueId, SendRequest, Sge, Status, WorkId},
};
use std::mem::MaybeUninit;

pub(super) struct Sends {
    chain: Chain,
    /// The front of the chain up to here is posted already.
    next_request: usize,
    next_sge: usize,
    /// The ends of the list of operations that have not retired, whether posted or staged.
    oldest: OperationKey,
    newest: OperationKey,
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
            chain: Chain { requests: Vec::new(), sges: Vec::new(), limits },
            next_request: 0,
            next_sge: 0,
            oldest: OperationKey::NONE,
            newest: OperationKey::NONE,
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
        let (mut ahead, mut previous, mut at) = (0, OperationKey::NONE, self.oldest);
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
    fn note_doorbell(&mut self, requests: usize, counters: &mut Counters) {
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
    /// Queues a request. A lone one is posted at once; one that finds others under way goes out
    /// with its neighbours in the next turn. A full queue holds it, in order, until there is room.
    #[inline(always)]
    pub fn send<R: Staged>(
        &mut self,
        key: QueueKey,
        request: R,
    ) -> Result<OperationKey, Failed<R>> {
        let queue = &mut self.queues[key];
        if let Some(span) = request.plain()
            && let (Some(id), sends) = (queue.ready_id(), &mut queue.sends)
            && sends.oldest == OperationKey::NONE
            && let (flags, lengths) = sends.limits().plain_class(span.len())
            && lengths.contains(&span.len())
            && span.domain() == sends.limits().domain
        {
            let sge = span.filled();
            sends.crowding = sends.crowding.saturating_sub(1);
            return Ok(self.post_plain(key, id, request, flags, &[sge]));
        }
        self.send_staged(key, request)
    }

    #[inline(never)]
    fn send_staged<R: Staged>(
        &mut self,
        queue: QueueKey,
        request: R,
    ) -> Result<OperationKey, Failed<R>> {
        let key = self.stage(queue, request, 1, R::stage)?;
        let sends = &mut self.queues[queue].sends;
        let alone = sends.in_flight == 0;
        sends.crowding = if alone { sends.crowding.saturating_sub(1) } else { 2 };
        if alone || sends.staged() >= sends.doorbell_batch {
            self.ring_doorbell(queue);
        } else {
            self.ring_in_next_turn(queue);
        }
        Ok(key)
    }

    /// Queues all of a batch or none, as one operation, and rings at once. An empty batch is done
    /// when all before it are.
    #[inline]
    pub fn send_batch<R: Staged>(
        &mut self,
        queue: QueueKey,
        batch: Vec<R>,
    ) -> Result<OperationKey, Failed<Vec<R>>> {
        let count = batch.len();
        let (sends, ready) = (&self.queues[queue].sends, self.queues[queue].ready_id());
        if let Some((id, first)) = ready.zip(batch.first().and_then(R::plain))
            && sends.staged() == 0
            && count <= sends.plain_chain.min(sends.depth - sends.in_flight)
        {
            let mut space = [const { MaybeUninit::uninit() }; PLAIN_CHAIN];
            if let Some((flags, sges)) = sends.limits().plain_chain(first.len(), &batch, &mut space)
            {
                return Ok(self.post_plain(queue, id, batch, flags, sges));
            }
        }
        let key = self.stage(queue, batch, count, |batch, chain| {
            batch.iter().try_for_each(|request| request.stage(chain))
        })?;
        if count == 0 {
            self.retire(queue, 0);
        }
        self.ring_doorbell(queue);
        Ok(key)
    }

    /// Queues a request whose buffers are freed at its end. It goes out at the end of this turn or
    /// in the next, unless [`Self::ring_doorbell`] is called sooner.
    #[inline]
    pub fn send_detached<R: Staged>(
        &mut self,
        queue: QueueKey,
        request: R,
    ) -> Result<(), Failed<R>> {
        let key = self.stage(queue, request, 1, R::stage)?;
        self.operations[key].stage = Stage::Detached;
        let sends = &self.queues[queue].sends;
        if sends.staged() >= sends.doorbell_batch && sends.in_flight < sends.depth {
            self.ring_doorbell(queue);
        } else {
            self.ring_in_next_turn(queue);
        }
        Ok(())
    }

    /// Posts checked plain sends, which `value` owns, past the staging that others go through.
    #[inline(always)]
    fn post_plain<T: Send + 'static>(
        &mut self,
        key: QueueKey,
        id: QueueId,
        value: T,
        flags: u8,
        sges: &[Sge],
    ) -> OperationKey {
        let operation = self.operations.start(key, sges.len(), value);
        let queue = &mut self.queues[key];
        queue.sends.append(operation, &mut self.operations);
        let first = queue.sends.next_id(queue.tag);
        // SAFETY: the slab holds the buffers until they retire or the driver has let go.
        let posted = unsafe { self.driver.post_plain_sends(id, first, flags, sges) };
        let count = posted.as_ref().map_or_else(|(count, _)| *count, |()| sges.len());
        queue.sends.note_doorbell(count, &mut self.counters);
        if let Err((_, error)) = posted {
            self.fail(key, error);
        }
        operation
    }

    #[inline]
    fn stage<T: Send + 'static>(
        &mut self,
        key: QueueKey,
        value: T,
        count: usize,
        stage: impl FnOnce(&T, &mut Chain) -> Result<(), Refusal>,
    ) -> Result<OperationKey, Failed<T>> {
        let queue = &mut self.queues[key];
        if !matches!(queue.state, State::Ready | State::Connecting(_)) {
            return Err(Failed::new(queue.failure().cloned().unwrap_or_else(not_connected), value));
        }
        let chain = &mut queue.sends.chain;
        let (requests, sges) = (chain.requests.len(), chain.sges.len());
        if let Err(refusal) = stage(&value, chain) {
            chain.requests.truncate(requests);
            chain.sges.truncate(sges);
            let error = refusal.to_error(&chain.limits, &self.allocator.fabric().info().name);
            return Err(Failed::new(error, value));
        }
        let operation = self.operations.start(key, count, value);
        queue.sends.append(operation, &mut self.operations);
        Ok(operation)
    }

    /// The outcome of [`Self::send`] (`T` is the request) or [`Self::send_batch`] (its `Vec`), once
    /// it is done. If it is not, the future that is parking is woken when it is.
    #[inline(always)]
    pub fn take_sent<T: 'static>(&mut self, key: OperationKey) -> Option<Result<T, Failed<T>>> {
        if self.operations.is_done(key, &mut self.waiters) {
            Some(self.operations.take(key))
        } else {
            None
        }
    }

    /// Gives up on a send. One that still waits for room in the queue is withdrawn; any other goes
    /// on, and its buffers are freed at its end.
    pub fn abandon_send(&mut self, key: OperationKey) {
        if self.operations[key].stage == Stage::Done {
            return self.operations.discard(key);
        }
        self.operations[key].stage = Stage::Detached;
        let queue = self.operations[key].queue;
        let sends = &self.queues[queue].sends;
        if sends.in_flight + sends.staged() > sends.depth {
            // The queue may only look full.
            self.reap_backlog();
        }
        self.ring_doorbell(queue);
        // By now the operation may have ended, and been freed.
        if self.operations[key].stage == Stage::Detached
            && (self.queues[queue].sends.staged() > 0 || self.operations[key].count == 0)
            && self.queues[queue].sends.withdraw(key, &mut self.operations)
        {
            self.operations.discard(key);
            self.retire(queue, 0);
        }
    }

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

    #[inline]
    pub(super) fn ring_in_next_turn(&mut self, queue: QueueKey) {
        if !std::mem::replace(&mut self.queues[queue].sends.listed, true) {
            self.doorbells_due.push(queue);
        }
    }

    pub(super) fn ring_due_doorbells(&mut self) {
        while let Some(key) = self.doorbells_due.pop() {
            if let Some(queue) = self.queues.get(key) {
                queue.sends.listed = false;
                self.ring_doorbell(key);
            }
        }
    }

    /// Posts as much of what is staged as the queue has room for.
    pub fn ring_doorbell(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        let (State::Ready, Some(id)) = (&queue.state, queue.id) else { return };
        let sends = &mut queue.sends;
        loop {
            let staged = sends.staged();
            let count = staged.min(sends.depth - sends.in_flight).min(sends.doorbell_batch);
            if count == 0 {
                break;
            }
            let first = sends.next_id(queue.tag);
            let requests = &mut sends.chain.requests[sends.next_request..][..count];
            let mut end = count;
            while end > 0 {
                requests[end - 1].flags |= SendRequest::SIGNALLED;
                end = end.saturating_sub(sends.signal_interval);
            }
            let sges = &sends.chain.sges[sends.next_sge..];
            // SAFETY: the slab holds each request, which by `Staged` owns what it names, until it
            // retires or the driver has let go of the queue.
            let posted = unsafe { self.driver.post_sends(id, first, requests, sges) };
            if let Err((count, error)) = posted {
                sends.note_doorbell(count, &mut self.counters);
                return self.fail(key, error);
            }
            sends.note_doorbell(count, &mut self.counters);
            if count == staged {
                return sends.drop_staged();
            }
            sends.next_sge += sends.sge_count(0, count);
            sends.next_request += count;
        }
        if sends.next_request > sends.staged() {
            sends.chain.requests.drain(..std::mem::take(&mut sends.next_request));
            sends.chain.sges.drain(..std::mem::take(&mut sends.next_sge));
        }
    }

    /// Handles the completion at `index` of the last poll.
    #[inline(always)]
    pub(super) fn complete_send(&mut self, tag: Tag, place: u32, index: usize) {
        let status = self.completions[index].status;
        let Some(queue) = self.queues.tagged(tag) else { return };
        let key = QueueKey(tag.index() as u32);
        let before = place.wrapping_sub(queue.sends.retired as u32) as usize;
        if before >= queue.sends.in_flight {
            return;
        }
        if status == Status::SUCCESS && matches!(queue.state, State::Ready) {
            return self.retire(key, before + 1);
        }
        self.complete_send_of_failed(key, before, self.completions[index]);
    }

    /// The first failure stops the queue. It and all after it end once the device has let go.
    #[cold]
    fn complete_send_of_failed(&mut self, key: QueueKey, before: usize, completion: Completion) {
        let succeeded = completion.status == Status::SUCCESS;
        if self.queues[key].sends.passed_over == 0 {
            self.retire(key, before + usize::from(succeeded));
        } else {
            self.queues[key].sends.pass_over(before + usize::from(succeeded));
        }
        if !succeeded {
            self.note_failure(key, &completion, false);
            self.queues[key].sends.pass_over(1);
        }
        self.check_stopped(key);
    }

    /// Ends `count` posted requests from the front, with success.
    #[inline(always)]
    fn retire(&mut self, key: QueueKey, mut count: usize) {
        let queue = &mut self.queues[key];
        let sends = &mut queue.sends;
        sends.in_flight -= count;
        sends.retired += count as u64;
        while let Some(operation) = self.operations.get(sends.oldest) {
            if operation.left > count {
                operation.left -= count;
                break;
            }
            count -= operation.left;
            let done = std::mem::replace(&mut sends.oldest, operation.next);
            self.operations.finish(done, &mut self.waiters);
        }
        self.waiters.notify(&mut sends.room_waiters);
        self.agenda.tell(queue.owner);
        if !sends.chain.requests.is_empty() {
            self.ring_in_next_turn(key);
        }
    }

    /// Fails all that is left on a queue whose memory the device no longer touches.
    pub(super) fn fail_sends(&mut self, key: QueueKey, cause: &Error) {
        let sends = &mut self.queues[key].sends;
        sends.in_flight = 0;
        sends.retired -= std::mem::take(&mut sends.passed_over);
        while let Some(operation) = self.operations.get(sends.oldest) {
            operation.error = Some(cause.clone());
            sends.retired += operation.left as u64;
            sends.failed += operation.left as u64;
            let done = std::mem::replace(&mut sends.oldest, operation.next);
            self.operations.finish(done, &mut self.waiters);
        }
        self.waiters.notify(&mut sends.room_waiters);
    }
}

#[cold]
fn not_connected() -> Error {
    Error::new(ErrorKind::NotConnected, "the queue pair is not connected: call `connect` first")
}
