//! A send that has its queue to itself, as in every exchange of requests and replies. It is kept in
//! the queue's own operation, which spares it the slab and the list.

use super::Sends;
use crate::{
    Failed,
    fabric::{LoneSend, SendRequest, Status, WorkId},
    poller::{
        Core, Engine, OperationKey, QueueKey, Staged,
        operations::Stage,
        queue::{State, Tag},
        waiters::Waiters,
    },
};

impl Sends {
    /// Whether the oldest request in flight is a lone one.
    #[inline(always)]
    pub(super) fn has_lone(&self) -> bool {
        self.lone_id != WorkId::NONE
    }

    /// Ends with success a lone send that has nothing behind it.
    #[inline(always)]
    fn retire_lone(&mut self, waiters: &mut Waiters) {
        self.in_flight = 0;
        self.retired += 1;
        self.finish_lone(waiters);
    }

    #[inline(always)]
    pub(super) fn finish_lone(&mut self, waiters: &mut Waiters) {
        self.lone_id = WorkId::NONE;
        if self.lone.stage == Stage::Detached {
            crate::sync::unlikely();
            return self.lone.clear();
        }
        self.lone.mark_done(waiters);
    }
}

impl Engine {
    /// Posts `request` if it is a valid plain send on an idle queue that is not crowded, and else
    /// gives it back.
    #[inline(always)]
    pub(super) fn post_lone<R: Staged>(&mut self, key: QueueKey, request: R) -> Result<(), R> {
        let queue = &mut self.queues[key];
        let (Some(span), Some(id)) = (request.plain(), queue.ready_id()) else {
            return Err(request);
        };
        let sends = &mut queue.sends;
        if sends.oldest != OperationKey::NONE
            || sends.lone.stage != Stage::Vacant
            || sends.crowding > 0
        {
            return Err(request);
        }
        let Some(flags) = sends.limits().plain_flags(span) else { return Err(request) };
        let sge = span.filled();
        sends.lone.parcel.put(request);
        sends.lone.stage = Stage::Running;
        sends.lone_id = queue.tag.id(Tag::SEND, sends.retired as u32);
        // SAFETY: the queue holds the buffer until it retires or the driver has let go.
        match unsafe {
            self.driver.post_lone_send(id, sends.lone_id, flags | SendRequest::SIGNALLED, &sge)
        } {
            LoneSend::Posted => sends.note_doorbell(1, &mut self.counters),
            LoneSend::Succeeded => self.note_instant_success(key),
            LoneSend::Refused(error) => self.fail(key, error),
        }
        Ok(())
    }

    #[inline(never)]
    fn note_instant_success(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        queue.sends.note_doorbell(1, &mut self.counters);
        queue.sends.retire_lone(&mut self.waiters);
        self.counters.completions += 1;
        self.agenda.tell(queue.owner);
    }

    /// Handles the last poll's first completion if it is the success of a send that is still alone.
    #[inline(always)]
    pub(in crate::poller) fn complete_lone(&mut self) -> bool {
        let completion = &self.completions[0];
        let index = Tag::split(completion.id).1.index();
        let Some(queue) = self.queues.get(QueueKey(index as u32)) else { return false };
        let sends = &mut queue.sends;
        if sends.lone_id != completion.id
            || completion.status != Status::SUCCESS
            || sends.oldest != OperationKey::NONE
            || !matches!(queue.state, State::Ready)
            || queue.owner.is_some()
            || self.waiters.any_parked()
        {
            return false;
        }
        sends.retire_lone(&mut self.waiters);
        true
    }
}

impl Core {
    /// Does one turn, and gives the outcome of the queue's lone send if that is done then.
    #[inline(always)]
    pub fn turn_for_lone<T: 'static>(&mut self, queue: QueueKey) -> Option<Result<T, Failed<T>>> {
        self.budget -= 1;
        if self.budget == 0 {
            crate::sync::unlikely();
            self.budget = 1;
            return None;
        }
        self.turn();
        let lone = &mut self.engine.queues[queue].sends.lone;
        if lone.stage == Stage::Done { Some(lone.take()) } else { None }
    }
}
