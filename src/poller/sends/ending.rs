//! How sends end: retired in order, failed together, or given up.

use crate::{
    Error, Failed, Result,
    fabric::{Completion, Status},
    poller::{
        Engine, OperationKey, QueueKey,
        operations::Stage,
        queue::{State, Tag},
    },
};

impl Engine {
    /// Whether a send is done. If it is not, the future that is parking is woken when it is.
    #[inline(always)]
    pub fn is_sent(&mut self, queue: QueueKey, key: OperationKey) -> bool {
        match key {
            OperationKey::LONE => self.queues[queue].sends.lone.is_done(&mut self.waiters),
            _ => self.operations.is_done(key, &mut self.waiters),
        }
    }

    /// The outcome of a [`Self::send`] (`T` is the request) or a [`Self::send_batch`] (its `Vec`)
    /// that is done.
    #[inline(always)]
    pub fn take_sent<T: 'static>(
        &mut self,
        queue: QueueKey,
        key: OperationKey,
    ) -> Result<T, Failed<T>> {
        match key {
            OperationKey::LONE => self.queues[queue].sends.lone.take(),
            _ => self.operations.take(key),
        }
    }

    /// Gives up on a send. One that still waits for room in the queue is withdrawn; any other goes
    /// on, and its buffers are freed at its end.
    pub fn abandon_send(&mut self, queue: QueueKey, key: OperationKey) {
        if key == OperationKey::LONE {
            let lone = &mut self.queues[queue].sends.lone;
            return match lone.stage {
                Stage::Done => lone.clear(),
                _ => lone.stage = Stage::Detached,
            };
        }
        if self.operations[key].stage == Stage::Done {
            return self.operations.discard(key);
        }
        self.operations[key].stage = Stage::Detached;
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

    /// Handles the completion at `index` of the last poll.
    #[inline(always)]
    pub(in crate::poller) fn complete_send(&mut self, tag: Tag, place: u32, index: usize) {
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
        // A flush vouches for nothing: a card may skip unsignalled requests that it never ran.
        if self.queues[key].sends.passed_over == 0 && completion.status != Status::FLUSHED {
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
    pub(super) fn retire(&mut self, key: QueueKey, mut count: usize) {
        let queue = &mut self.queues[key];
        let sends = &mut queue.sends;
        sends.in_flight -= count;
        sends.retired += count as u64;
        if sends.has_lone() {
            let Some(others) = count.checked_sub(1) else { return };
            count = others;
            sends.finish_lone(&mut self.waiters);
        }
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
    pub(in crate::poller) fn fail_sends(&mut self, key: QueueKey, cause: &Error) {
        let sends = &mut self.queues[key].sends;
        sends.in_flight = 0;
        sends.retired -= std::mem::take(&mut sends.passed_over);
        if sends.has_lone() {
            sends.lone.error = Some(cause.clone());
            sends.retired += 1;
            sends.failed += 1;
            sends.finish_lone(&mut self.waiters);
        }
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
