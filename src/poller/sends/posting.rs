//! Taking requests: checked, staged, and posted in chains.

use crate::{
    Error, ErrorKind, Failed, Result,
    fabric::{PLAIN_CHAIN, QueueId, SendRequest, Sge},
    poller::{
        Chain, Engine, OperationKey, QueueKey, Refusal, Staged, operations::Stage, queue::State,
    },
};
use std::mem::MaybeUninit;

impl Engine {
    /// Queues a request. A lone one is posted at once; one that finds others under way goes out
    /// with its neighbours in the next turn. A full queue holds it, in order, until there is room.
    /// One that is refused is done at once, with its error.
    #[inline(always)]
    pub fn send<R: Staged>(&mut self, queue: QueueKey, request: R) -> OperationKey {
        match self.post_lone(queue, request) {
            Ok(()) => OperationKey::LONE,
            Err(request) => self.send_listed(queue, request),
        }
    }

    #[inline(never)]
    fn send_listed<R: Staged>(&mut self, queue: QueueKey, request: R) -> OperationKey {
        let key = match self.stage(queue, request, 1, R::stage) {
            Ok(key) => key,
            Err(failed) => return self.operations.refuse(queue, failed),
        };
        let sends = &mut self.queues[queue].sends;
        let alone = sends.in_flight == 0;
        sends.crowding = if alone { sends.crowding.saturating_sub(1) } else { 2 };
        if alone || sends.staged() >= sends.doorbell_batch {
            self.ring_doorbell(queue);
        } else {
            self.ring_in_next_turn(queue);
        }
        key
    }

    /// Queues all of a batch or none, as one operation, and rings at once. An empty batch is done
    /// when all before it are.
    #[inline]
    pub fn send_batch<R: Staged>(&mut self, queue: QueueKey, batch: Vec<R>) -> OperationKey {
        let count = batch.len();
        let (sends, ready) = (&self.queues[queue].sends, self.queues[queue].ready_id());
        if let Some((id, first)) = ready.zip(batch.first().and_then(R::plain))
            && sends.staged() == 0
            && count <= sends.plain_chain.min(sends.depth - sends.in_flight)
        {
            let mut space = [const { MaybeUninit::uninit() }; PLAIN_CHAIN];
            if let Some((flags, sges)) = sends.limits().plain_chain(first.len(), &batch, &mut space)
            {
                return self.post_plain(queue, id, batch, flags, sges);
            }
        }
        let staged = self.stage(queue, batch, count, |batch, chain| {
            batch.iter().try_for_each(|request| request.stage(chain))
        });
        let key = match staged {
            Ok(key) => key,
            Err(failed) => return self.operations.refuse(queue, failed),
        };
        if count == 0 {
            self.retire(queue, 0);
        }
        self.ring_doorbell(queue);
        key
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

    #[inline]
    pub(in crate::poller) fn ring_in_next_turn(&mut self, queue: QueueKey) {
        if !std::mem::replace(&mut self.queues[queue].sends.listed, true) {
            self.doorbells_due.push(queue);
        }
    }

    pub(in crate::poller) fn ring_due_doorbells(&mut self) {
        while let Some(key) = self.doorbells_due.pop() {
            if let Some(queue) = self.queues.get(key) {
                queue.sends.listed = false;
                self.ring_doorbell(key);
            }
        }
    }

    /// Posts as much of what is staged as the queue has room for.
    #[inline]
    pub fn ring_doorbell(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        let (id, first, sends) =
            (queue.ready_id(), queue.sends.next_id(queue.tag), &mut queue.sends);
        match (id, &mut sends.chain.requests[..]) {
            (None, _) | (_, []) => {}
            (Some(id), only @ [_]) if sends.next_request == 0 && sends.in_flight < sends.depth => {
                only[0].flags |= SendRequest::SIGNALLED;
                // SAFETY: as in `ring_in_chains`.
                match unsafe { self.driver.post_sends(id, first, only, &sends.chain.sges) } {
                    Ok(()) => sends.note_doorbell(1, &mut self.counters),
                    Err((_, error)) => return self.fail(key, error),
                }
                sends.drop_staged();
            }
            _ => self.ring_in_chains(key),
        }
    }

    #[inline(never)]
    fn ring_in_chains(&mut self, key: QueueKey) {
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
}

#[cold]
fn not_connected() -> Error {
    Error::new(ErrorKind::NotConnected, "the queue pair is not connected: call `connect` first")
}
