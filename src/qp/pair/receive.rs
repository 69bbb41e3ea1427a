//! Receiving: into a ring of pool buffers, through a shared queue, or into the owner's lists.

use super::QueuePair;
use crate::{
    Error, Failed, Result,
    buffers::{Buffer, BufferList, Gathered},
    poller::Io,
    qp::{Arrival, ReceiveId, Refusal, ring},
    sync::fill,
};

impl QueuePair {
    /// How many messages in pool buffers wait to be taken.
    #[inline]
    pub(crate) fn arrivals(&self) -> usize {
        self.inbox.arrived()
    }

    /// How many of its ring's buffers are posted, as far as completions have been polled.
    #[inline]
    pub(crate) fn receives_posted(&self) -> usize {
        self.inbox.posted()
    }

    #[inline]
    pub(crate) fn next_arrival(&mut self, io: &mut Io) -> Option<Arrival> {
        let mut slot = None;
        self.take_arrival(io, &mut slot);
        slot
    }

    /// Puts it straight into an empty `slot`, and says whether there was one.
    #[inline(always)]
    pub(crate) fn take_arrival(&mut self, io: &mut Io, slot: &mut Option<Arrival>) -> bool {
        let has_one = self.arrivals() > 0;
        if has_one {
            fill(slot, self.inbox.pop());
            self.note_taken(io);
        }
        has_one
    }

    /// Appends up to `limit` messages to `messages`, and says how many.
    #[inline]
    pub(crate) fn take_arrivals<T>(
        &mut self,
        io: &mut Io,
        limit: usize,
        messages: &mut Vec<T>,
        convert: impl FnMut(Arrival) -> T,
    ) -> usize {
        let count = self.inbox.take(limit, messages, convert);
        self.note_taken(io);
        count
    }

    /// Adds a message that came for it through its shared queue.
    pub(crate) fn push_arrival(&mut self, arrival: Arrival) {
        self.inbox.push(arrival);
    }

    /// Whether the pool had too little for the last refill of its ring.
    #[inline]
    pub fn is_starved(&self) -> bool {
        self.refill.as_ref().is_some_and(|refill| refill.starved)
    }

    pub(crate) fn no_arrival_can_come(&self) -> bool {
        self.stopped().is_some()
            || self.refill.as_ref().is_some_and(|refill| refill.error.is_some())
    }

    /// For a reader that found no message: why none will come.
    #[inline]
    pub(crate) fn end_of_arrivals(&self) -> Option<Error> {
        let is_usual = self.is_ready() && self.inbox.held() > 0;
        if is_usual { None } else { self.unusual_end_of_arrivals() }
    }

    fn unusual_end_of_arrivals(&self) -> Option<Error> {
        match (self.stopped(), &self.refill) {
            (Some(cause), _) => Some(cause.clone()),
            (None, Some(refill)) => refill.error.clone().filter(|_| self.inbox.held() == 0),
            (None, None) if self.is_shared => None,
            (None, None) => Some(Error::invalid(
                "this queue pair has no receive ring: build it with `receive_ring`, or call `recv_into`",
            )),
        }
    }

    #[inline(always)]
    fn note_taken(&mut self, io: &mut Io) {
        if self.refill.as_mut().is_some_and(|it| it.is_urgent(io, self.tag, self.inbox.held())) {
            self.top_up(io);
        }
    }

    #[inline(never)]
    pub(super) fn top_up(&mut self, io: &mut Io) {
        let Some(refill) = &mut self.refill else { return };
        let missing = refill.missing(self.inbox.held());
        if missing > 0 && self.failure().is_none() {
            let posted = self.post_receives(io, missing);
            if let Some(refill) = &mut self.refill {
                refill.note_outcome(io, self.tag, missing, posted);
            }
        }
    }

    /// Posts up to `count` buffers to its ring, and says how many the pool had.
    pub(crate) fn post_receives(&mut self, io: &mut Io, count: usize) -> Result<usize> {
        let ring = self.refill.as_ref().expect("a queue pair with a ring").settings;
        assert!(self.inbox.posted() + count <= ring.depth, "a ring keeps within its depth");
        ring::post_in_chains(count, |count| {
            self.live_id()?;
            let Some(reserved) = io.allocator.reserve(ring.size, count)? else { return Ok(0) };
            self.inbox.stage(&mut io.receive_requests, self.tag, reserved.buffers());
            self.post_staged_receives(io).map(|()| count)
        })
    }

    fn post_staged_receives(&mut self, io: &mut Io) -> Result<()> {
        self.inbox.post(io, self.id).inspect_err(|error| self.fail(io, error.clone()))
    }

    pub(super) fn post_first_receives(&mut self, io: &mut Io, count: usize) -> Result<usize> {
        let posted = self.post_receives(io, count);
        let ring = self.refill.as_ref().map(|refill| refill.settings);
        let Some(ring) = ring.filter(|ring| ring.is_vital && self.failure().is_none()) else {
            return posted;
        };
        for _ in posted.unwrap_or(0)..count {
            let buffer = io.allocator.take_vital(ring.size)?;
            self.repost(io, buffer);
        }
        self.live_id().map(|_| count)
    }

    /// Posts a buffer of its ring's size again, without giving the pool a chance to lose it.
    pub(crate) fn repost(&mut self, io: &mut Io, buffer: Buffer) {
        let has_room =
            self.refill.as_ref().is_some_and(|it| self.inbox.posted() < it.settings.depth);
        if has_room && self.failure().is_none() {
            self.inbox.stage(&mut io.receive_requests, self.tag, [buffer].into_iter());
            // A refusal stops the queue pair, which its owner hears of.
            _ = self.post_staged_receives(io);
        }
    }

    /// Posts a receive, or holds it in order until the queue has room. A datagram queue pair needs
    /// `grh`, a buffer for that header. Take it from [`Self::lists`] at its end.
    pub(crate) fn receive_into(
        &mut self,
        io: &mut Io,
        grh: Option<Buffer>,
        buffers: BufferList,
    ) -> Result<ReceiveId, Failed<BufferList>> {
        let count = buffers.iter().filter(|buffer| buffer.capacity() > 0).count();
        let limit = self.lists.segments - usize::from(grh.is_some());
        let error = if let Some(cause) = self.failure() {
            cause.clone()
        } else if self.refill.is_some() || self.is_shared {
            Error::invalid("this queue pair receives into pool buffers: call `recv`")
        } else if !buffers.is_of(self.sends.limits().domain) {
            Error::foreign_buffer()
        } else if count > limit {
            self.explain(io, Refusal::TooManySegments { count, limit })
        } else {
            let id = self.lists.push(grh, buffers);
            self.post_lists(io);
            return Ok(id);
        };
        Err(Failed::new(error, buffers))
    }

    pub(super) fn post_lists(&mut self, io: &mut Io) {
        if self.failure().is_none()
            && let Err(error) = self.lists.post(io, (self.id, self.tag))
        {
            self.fail(io, error);
        }
    }
}
