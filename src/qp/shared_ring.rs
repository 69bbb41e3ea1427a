//! A shared receive queue: one ring of pool buffers for many queue pairs.

use super::{
    envelope::Envelope,
    ring::{self, Refill, RingSettings},
};
use crate::{
    Error, Result,
    address::QueuePairNumber,
    buffers::Buffer,
    fabric::{Completion, ReceiveRequest, ReceiveTarget, SharedQueueId, Status},
    poller::{Io, QueueEvent, QueueKind, Tag, Target},
    sync::unlikely,
};
use slab::Slab;
use std::mem::ManuallyDrop;

/// Its buffers are leaked unless it is [destroyed](Self::destroy) or [aborted](Self::abort).
pub(crate) struct SharedRing {
    tag: Tag,
    id: SharedQueueId,
    refill: Refill,
    /// By the place in their `wr_id`, as they need not complete in order.
    posted: ManuallyDrop<Slab<Buffer>>,
    /// Messages that wait in the members' inboxes, if it refills itself.
    unread: usize,
    /// The owner's token of each, sorted by number, which is all that a completion tells.
    members: Vec<(QueuePairNumber, u32)>,
    failure: Option<Error>,
}

impl SharedRing {
    /// Makes one. If it refills itself, it starts full.
    pub fn new(io: &mut Io, settings: RingSettings, target: Target) -> Result<Self> {
        io.check_device()?;
        io.queues.check_room()?;
        let id = io.driver.create_shared_queue(settings.depth, settings.size)?;
        let (tag, refill) = (io.queues.add_shared(id, target), Refill::new(settings));
        let (posted, unread, members, failure) = Default::default();
        let mut this = Self { tag, id, refill, posted, unread, members, failure };
        match ring::fill(io, settings, |io, count| this.post(io, count)) {
            Ok(()) => Ok(this),
            Err(error) => {
                this.destroy(io);
                Err(error)
            }
        }
    }

    pub fn id(&self) -> SharedQueueId {
        self.id
    }

    /// It goes ahead of one with the same number, which has been destroyed by force.
    pub fn join(&mut self, number: QueuePairNumber, token: u32) {
        self.members.insert(self.members.partition_point(|it| it.0 < number), (number, token));
    }

    pub fn leave(&mut self, token: u32) {
        self.members.retain(|member| member.1 != token);
    }

    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    /// How many buffers are posted, as far as completions have been polled.
    #[inline]
    pub fn posted(&self) -> usize {
        self.posted.len()
    }

    /// Why no message can come.
    pub fn failure(&self) -> Option<Error> {
        self.failure
            .clone()
            .or_else(|| self.refill.error.clone().filter(|_| self.posted.is_empty()))
    }

    /// Posts up to `count` buffers, and says how many the pool had.
    pub fn post(&mut self, io: &mut Io, count: usize) -> Result<usize> {
        assert!(
            self.posted() + count <= self.refill.settings.depth,
            "a ring keeps within its depth"
        );
        ring::post_in_chains(count, |count| {
            let Some(reserved) = io.allocator.reserve(self.refill.settings.size, count)? else {
                return Ok(0);
            };
            self.stage(&mut io.receive_requests, reserved.buffers());
            self.post_staged(io)
        })
    }

    /// Posts the buffer of a completion again, without giving the pool a chance to lose it.
    pub fn repost(&mut self, io: &mut Io, buffer: Buffer) {
        if self.posted() + self.unread < self.refill.settings.depth {
            self.stage(&mut io.receive_requests, [buffer].into_iter());
            _ = self.post_staged(io);
        }
    }

    fn stage(&mut self, requests: &mut Vec<ReceiveRequest>, buffers: impl Iterator<Item = Buffer>) {
        requests.clear();
        requests.extend(buffers.map(|buffer| {
            let sge = buffer.span().room();
            let id = self.tag.work_id(QueueKind::Receive, self.posted.insert(buffer) as u32);
            ReceiveRequest { id, sge }
        }));
    }

    /// Says how many the device took, and frees the others.
    fn post_staged(&mut self, io: &mut Io) -> Result<usize> {
        let requests = &io.receive_requests;
        io.counters.receive_doorbells += 1;
        // SAFETY: the slab holds each buffer until it completes or the device has let go.
        let posted = unsafe { io.driver.post_receives(ReceiveTarget::Shared(self.id), requests) };
        posted.map(|()| requests.len()).or_else(|(posted, error): (usize, Error)| {
            for request in &requests[posted..] {
                self.posted.remove(request.id.place() as usize);
            }
            if posted > 0 { Ok(posted) } else { Err(error) }
        })
    }

    /// The member that a completion is of, and its message. Without one, the member's receive has
    /// failed.
    #[inline(always)]
    pub fn complete(
        &mut self,
        io: &mut Io,
        completion: &Completion,
    ) -> Option<(u32, Option<Buffer>)> {
        let mut buffer = self.posted.try_remove(completion.id.place() as usize)?;
        let member = match self.members[..] {
            [(number, token)] => (number == completion.queue_number).then_some(token),
            ref members => {
                let first = members.partition_point(|it| it.0 < completion.queue_number);
                members.get(first).filter(|it| it.0 == completion.queue_number).map(|it| it.1)
            }
        };
        if member.is_none() || completion.status != Status::SUCCESS {
            unlikely();
            self.repost(io, buffer);
            return Some((member?, None));
        }
        buffer.set_received(Envelope::of(completion).received_len());
        io.counters.receives += 1;
        Some((member?, Some(buffer)))
    }

    /// Notes that a message waits in a member's inbox, and so is not replaced yet.
    pub fn note_unread(&mut self) {
        self.unread += 1;
    }

    pub fn note_read(&mut self, io: &mut Io, count: usize) {
        self.unread -= count;
        if self.refill.is_urgent(io, self.tag, self.posted.len() + self.unread) {
            self.top_up(io);
        }
    }

    fn top_up(&mut self, io: &mut Io) {
        let missing = self.refill.missing(self.posted.len() + self.unread);
        let posted = self.post(io, missing);
        self.refill.note_outcome(io, self.tag, missing, posted);
    }

    pub fn on_event(&mut self, io: &mut Io, event: QueueEvent) {
        match event {
            QueueEvent::Resume => self.top_up(io),
            QueueEvent::Failed(cause) => _ = self.failure.get_or_insert(cause),
            _ => {}
        }
    }

    /// Destroys one that has no member.
    pub fn destroy(mut self, io: &mut Io) {
        io.queues.remove(self.tag);
        match io.driver.destroy_shared_queue(self.id) {
            Ok(()) => *self.posted = Slab::new(),
            Err(error) => {
                crate::log::error!(%error, "a shared receive queue stays, and its buffers with it");
            }
        }
    }

    /// # Safety
    /// The driver has been destroyed.
    pub unsafe fn abort(&mut self, cause: &Error) {
        (*self.posted, self.failure) = (Slab::new(), Some(cause.clone()));
    }
}
