//! Send queues: requests are staged, go out in chains, and retire in order.

use super::{
    Chain, Engine, OperationKey, QueueKey, QueueSettings, Refusal, Staged, WaitList,
    chain::Limits,
    operations::Stage,
    queue::{State, Tag},
};
use crate::{
    Error, ErrorKind, Failed, Result,
    fabric::{Completion, SendRequest, Status},
};
use std::collections::VecDeque;

pub(super) struct Sends {
    chain: Chain,
    /// The front of the chain up to here is posted already.
    next_request: usize,
    next_sge: usize,
    /// Each operation's requests that have not retired, whether posted or staged.
    pending: VecDeque<(OperationKey, usize)>,
    /// Posted, and not known to have completed.
    in_flight: usize,
    retired: u64,
    /// Those of the retired that ended with an error.
    failed: u64,
    doorbells: u64,
    depth: usize,
    doorbell_batch: usize,
    signal_interval: usize,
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
            pending: VecDeque::new(),
            in_flight: 0,
            retired: 0,
            failed: 0,
            doorbells: 0,
            depth: settings.spec.send_depth,
            doorbell_batch: settings.doorbell_batch,
            signal_interval: settings.signal_interval,
            listed: false,
            crowding: 0,
            room_waiters: WaitList::default(),
        }
    }

    #[inline]
    fn staged(&self) -> usize {
        self.chain.requests.len() - self.next_request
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
    #[inline]
    pub fn send<R: Staged>(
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
        let key = self.stage(queue, batch, count, |batch, chain| {
            batch.iter().try_for_each(|request| request.stage(chain))
        })?;
        if count == 0 {
            self.retire(queue, 0, None);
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
        let operation = self.operations.start(key, value);
        queue.sends.pending.push_back((operation, count));
        Ok(operation)
    }

    /// The outcome of [`Self::send`] (`T` is the request) or [`Self::send_batch`] (its `Vec`), once
    /// it is done. If it is not, the future that is parking is woken when it is.
    #[inline]
    pub fn take_sent<T: 'static>(&mut self, key: OperationKey) -> Option<Result<T, Failed<T>>> {
        self.operations.is_done(key, &mut self.waiters).then(|| self.operations.take(key))
    }

    /// Gives up on a send. One that still waits for room in the queue is withdrawn; any other goes
    /// on, and its buffers are freed at its end.
    pub fn abandon_send(&mut self, key: OperationKey) {
        if self.operations[key].stage == Stage::Done {
            return self.operations.discard(key);
        }
        self.operations[key].stage = Stage::Detached;
        let queue = self.operations[key].queue;
        self.ring_doorbell(queue);
        let sends = &mut self.queues[queue].sends;
        let mut behind = 0;
        for index in (0..sends.pending.len()).rev() {
            let (operation, count) = sends.pending[index];
            behind += count;
            if behind > sends.staged() {
                return;
            }
            if operation == key {
                // The rest of a batch that has begun must follow.
                if self.operations[key].count == 0 {
                    let skip = sends.staged() - behind;
                    let sge = sends.next_sge + sends.sge_count(0, skip);
                    sends.chain.sges.drain(sge..sge + sends.sge_count(skip, count));
                    let request = sends.next_request + skip;
                    sends.chain.requests.drain(request..request + count);
                    sends.pending.remove(index);
                    self.operations.discard(key);
                    self.retire(queue, 0, None);
                }
                return;
            }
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
        self.queues[queue].sends.retired
    }

    /// How many of those that have ended succeeded. They come before all that failed.
    #[inline]
    pub fn sends_succeeded(&self, queue: QueueKey) -> u64 {
        let sends = &self.queues[queue].sends;
        sends.retired - sends.failed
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
            let requests = &mut sends.chain.requests[sends.next_request..][..count];
            let mut end = count;
            while end > 0 {
                requests[end - 1].flags |= SendRequest::SIGNALLED;
                end = end.saturating_sub(sends.signal_interval);
            }
            let place = (sends.retired as u32).wrapping_add(sends.in_flight as u32);
            let (first, sges) =
                (queue.tag.id(Tag::SEND, place), &sends.chain.sges[sends.next_sge..]);
            // SAFETY: the slab holds each request, which by `Staged` owns what it names, until it
            // retires or the driver has let go of the queue.
            let posted = unsafe { self.driver.post_sends(id, first, requests, sges) };
            self.active = true;
            self.counters.doorbells += 1;
            sends.doorbells += 1;
            if let Err((count, error)) = posted {
                sends.in_flight += count;
                return self.fail(key, error);
            }
            self.counters.requests += count as u64;
            sends.in_flight += count;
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

    #[inline]
    pub(super) fn complete_send(&mut self, tag: Tag, place: u32, completion: &Completion) {
        let Some(queue) = self.queues.tagged(tag) else { return };
        let key = queue.key();
        let before = place.wrapping_sub(queue.sends.retired as u32) as usize;
        if before >= queue.sends.in_flight {
            return;
        }
        if completion.status == Status::SUCCESS && queue.failure().is_none() {
            return self.retire(key, before + 1, None);
        }
        self.complete_send_of_failed(key, before, completion);
    }

    #[cold]
    fn complete_send_of_failed(&mut self, key: QueueKey, before: usize, completion: &Completion) {
        if completion.status == Status::SUCCESS {
            self.retire(key, before + 1, None);
        } else {
            self.retire(key, before, None);
            let cause = self.note_failure(key, completion, false);
            self.retire(key, 1, Some(&cause));
        }
        self.check_stopped(key);
    }

    /// Ends `count` posted requests from the front.
    #[inline]
    fn retire(&mut self, key: QueueKey, mut count: usize, error: Option<&Error>) {
        let queue = &mut self.queues[key];
        let sends = &mut queue.sends;
        sends.in_flight -= count;
        sends.retired += count as u64;
        if error.is_some() {
            sends.failed += count as u64;
        }
        while let Some((operation, left)) = sends.pending.front_mut() {
            let (operation, ended) = (*operation, count.min(*left));
            *left -= ended;
            count -= ended;
            match (error, &mut self.operations[operation]) {
                (None, entry) => entry.count += ended,
                // What is left after a failure never runs, even if none of it ends just now.
                (Some(error), entry) => _ = entry.error.get_or_insert_with(|| error.clone()),
            }
            if *left > 0 {
                break;
            }
            sends.pending.pop_front();
            self.operations.finish(operation, &mut self.waiters);
        }
        self.waiters.notify(&mut sends.room_waiters);
        self.agenda.tell(queue.owner);
        if sends.staged() > 0 {
            self.ring_in_next_turn(key);
        }
    }

    /// Fails all that is left on a queue whose memory the device no longer touches.
    pub(super) fn fail_sends(&mut self, key: QueueKey, cause: &Error) {
        let sends = &mut self.queues[key].sends;
        sends.in_flight = sends.pending.iter().map(|(_, count)| count).sum();
        let count = sends.in_flight;
        self.retire(key, count, Some(cause));
    }
}

#[cold]
fn not_connected() -> Error {
    Error::new(ErrorKind::NotConnected, "the queue pair is not connected: call `connect` first")
}
