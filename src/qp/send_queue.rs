//! A send queue. Requests are numbered in order, staged, posted in chains, and complete in order.

use super::{
    chain::{Chain, Limits, Refusal, Staged, Staging},
    kept::{Keeper, Kept},
};
use crate::{
    Error,
    fabric::{Completion, PartlyPosted, Posted, QueueId, SendRequest, Status},
    poller::{Io, QueueKind, Tag},
};
use std::{collections::VecDeque, mem::MaybeUninit, ops::Range};

/// Each count is of the requests since the queue was made, and so also the next one's number.
pub(crate) struct SendQueue {
    chain: Staging,
    /// The numbers of requests that were withdrawn from the chain. They count as succeeded when all
    /// before them have, and those after them are posted only then.
    gaps: VecDeque<Range<u64>>,
    kept: Kept,
    queued: u64,
    posted: u64,
    /// Up to the last request that will complete.
    signalled: u64,
    succeeded: u64,
    /// Up to the last that has completed with an error.
    failed: u64,
    doorbells: u64,
    depth: u64,
    doorbell_batch: usize,
    signal_interval: usize,
    /// So many inline requests in a row may go unsignalled. It is 0 unless the device copies them.
    most_unsignalled: u64,
}

impl SendQueue {
    pub(super) fn new(
        limits: Limits,
        depth: usize,
        doorbell_batch: usize,
        signal_interval: usize,
    ) -> Self {
        let most_unsignalled =
            if limits.copies_inline { signal_interval.min(depth / 2) } else { 0 };
        Self {
            chain: Staging::new(limits),
            gaps: VecDeque::new(),
            kept: Kept::default(),
            queued: 0,
            posted: 0,
            signalled: 0,
            succeeded: 0,
            failed: 0,
            doorbells: 0,
            depth: depth as u64,
            doorbell_batch,
            signal_interval,
            most_unsignalled: most_unsignalled as u64,
        }
    }

    #[inline]
    pub fn queued(&self) -> u64 {
        self.queued
    }

    pub fn bytes(&self) -> u64 {
        self.chain.bytes
    }

    /// The requests before this number have succeeded, or had ended before the last reset.
    #[inline]
    pub fn succeeded(&self) -> u64 {
        self.succeeded
    }

    /// The requests that are not known to have succeeded.
    #[inline]
    pub fn outstanding(&self) -> u64 {
        self.queued - self.succeeded
    }

    /// Whether some of those are unsignalled, and so end only with a later request.
    pub fn ends_unsignalled(&self) -> bool {
        self.queued == self.posted && self.signalled.max(self.succeeded) < self.posted
    }

    /// How many more requests the device has room for.
    #[inline]
    pub fn room(&self) -> usize {
        self.depth.saturating_sub(self.outstanding()) as usize
    }

    pub fn doorbells(&self) -> u64 {
        self.doorbells
    }

    /// The largest payload that goes inline.
    pub fn inline_limit(&self) -> usize {
        self.chain.limits.inline
    }

    #[inline]
    pub(super) fn limits(&self) -> &Limits {
        &self.chain.limits
    }

    #[inline]
    pub(super) fn staged(&self) -> usize {
        (self.queued - self.posted) as usize
    }

    #[inline]
    pub(super) fn has_full_chain(&self) -> bool {
        self.staged() >= self.doorbell_batch
    }

    /// Stages all of the requests, or none.
    #[inline(always)]
    pub(super) fn push(&mut self, staged: &impl Staged) -> Result<(), Refusal> {
        self.chain.add(staged).map(|()| self.queued += staged.count() as u64)
    }

    /// Takes staged requests back if they still wait for room, and says whether it did.
    pub(super) fn withdraw(&mut self, Range { mut start, mut end }: Range<u64>) -> bool {
        let mut place = self.gaps.partition_point(|gap| gap.start < start);
        let skipped: u64 = self.gaps.range(..place).map(|gap| gap.end - gap.start).sum();
        if start == end || start < self.succeeded + skipped + self.depth {
            return false;
        }
        self.chain.remove((start - skipped - self.posted) as usize, (end - start) as usize);
        // Neighbours are merged, so that the gaps are no more than the requests between them.
        if self.gaps.get(place).is_some_and(|next| next.start == end) {
            end = self.gaps.remove(place).map_or(end, |next| next.end);
        }
        if place > 0 && self.gaps[place - 1].end == start {
            place -= 1;
            start = self.gaps.remove(place).map_or(start, |previous| previous.start);
        }
        self.gaps.insert(place, start..end);
        true
    }

    /// Whether a request would go to the device at once.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.queued == self.posted && self.outstanding() < self.depth
    }

    /// Posts one request, on a queue that [is clear](Self::is_clear). With
    /// `may_skip_signal` an inline one goes unsignalled, and then this says that it was copied.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub(super) unsafe fn post_one(
        &mut self,
        io: &mut Io,
        (id, tag): (QueueId, Tag),
        may_skip_signal: bool,
        request: &impl Staged,
    ) -> Result<Result<bool, Error>, Refusal> {
        let (mut room, Staging { sges, limits, bytes, .. }) =
            ([MaybeUninit::uninit()], &mut self.chain);
        // It is empty already. Clearing lets the compiler assume that.
        sges.clear();
        let (requests, sges) = Chain::fill(&mut room, sges, limits, bytes, request)?;
        self.queued += 1;
        let is_copied = may_skip_signal
            && requests[0].flags & SendRequest::INLINE != 0
            && self.queued - self.signalled.max(self.succeeded) < self.most_unsignalled;
        if !is_copied {
            requests[0].flags |= SendRequest::SIGNALLED;
            self.signalled = self.queued;
        }
        let first = tag.work_id(QueueKind::Send, self.posted as u32);
        // SAFETY: the caller's promise.
        let outcome = unsafe { io.driver.post_sends(id, first, requests, sges) };
        Ok(self.on_doorbell(io, 1, outcome).map(|()| is_copied))
    }

    #[inline(always)]
    fn on_doorbell(
        &mut self,
        io: &mut Io,
        count: usize,
        outcome: Result<Posted, PartlyPosted>,
    ) -> Result<(), Error> {
        self.doorbells += 1;
        io.counters.doorbells += 1;
        let posted = outcome.map_err(|refused| self.on_refusal(io, refused))?;
        self.posted += count as u64;
        io.counters.requests += count as u64;
        match posted {
            Posted::Succeeded => {
                io.counters.completions += 1;
                self.retire(io, self.posted);
            }
            Posted::AwaitsPoll => io.wants_poll = true,
            Posted::InFlight => {}
        }
        Ok(())
    }

    #[cold]
    fn on_refusal(&mut self, io: &mut Io, (posted, error): PartlyPosted) -> Error {
        self.posted += posted as u64;
        io.counters.requests += posted as u64;
        self.signalled = self.posted;
        error
    }

    /// Holds on to what `staged` names until the first `end` requests have ended.
    #[inline(always)]
    pub(super) fn keep(&mut self, end: u64, is_copied: bool, staged: impl Staged) {
        if end > self.succeeded {
            let is_last = end == self.queued;
            staged.keep(&mut Keeper { kept: &mut self.kept, end, is_copied, is_last });
        }
    }

    /// Posts as much of what is staged as the device has room for.
    ///
    /// # Safety
    /// What the requests name stays valid until they have ended.
    pub(super) unsafe fn post(
        &mut self,
        io: &mut Io,
        (id, tag): (QueueId, Tag),
    ) -> Result<(), Error> {
        while self.staged() > 0 {
            if let Some(gap) = self.gaps.front().filter(|gap| gap.start == self.succeeded) {
                (self.posted, self.signalled, self.succeeded) = (gap.end, gap.end, gap.end);
                self.gaps.pop_front();
            }
            let ready = self.gaps.front().map_or(self.queued, |gap| gap.start) - self.posted;
            let room = self.depth - (self.posted - self.succeeded);
            let count = (ready.min(room) as usize).min(self.doorbell_batch);
            if count == 0 {
                break;
            }
            let (requests, sges) = self.chain.front(count);
            let signalled = requests.iter_mut().rev().step_by(self.signal_interval);
            signalled.for_each(|request| request.flags |= SendRequest::SIGNALLED);
            self.signalled = self.posted + count as u64;
            let first = tag.work_id(QueueKind::Send, self.posted as u32);
            // SAFETY: the caller's promise.
            let outcome = unsafe { io.driver.post_sends(id, first, requests, sges) };
            self.on_doorbell(io, count, outcome)?;
            self.chain.advance(count);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn drop_staged(&mut self) {
        self.chain.clear();
        self.gaps.clear();
    }

    /// Takes a completion, and says whether it reports a failure.
    #[inline]
    pub(super) fn complete(&mut self, io: &Io, completion: &Completion) -> bool {
        let before = u64::from(completion.id.place().wrapping_sub(self.succeeded as u32));
        if before >= self.posted - self.succeeded {
            return false;
        }
        let number = self.succeeded + before;
        if completion.status == Status::SUCCESS && self.failed <= self.succeeded {
            self.retire(io, number + 1);
            return false;
        }
        self.complete_failed(io, number, completion.status)
    }

    #[cold]
    fn complete_failed(&mut self, io: &Io, number: u64, status: Status) -> bool {
        // A flush vouches for nothing: a card may skip unsignalled requests that it never ran.
        if self.failed <= self.succeeded && status != Status::FLUSHED {
            self.retire(io, number);
        }
        self.failed = self.failed.max(number + 1);
        status != Status::SUCCESS
    }

    #[inline]
    pub(super) fn retire(&mut self, io: &Io, end: u64) {
        self.succeeded = end;
        self.kept.release(end, &io.allocator);
    }

    /// Whether the device has given back every request that it will.
    pub(super) fn is_flushed(&self) -> bool {
        self.failed.max(self.succeeded) >= self.signalled
    }

    /// Frees what it kept, which the device no longer touches.
    pub(super) fn release(&mut self) {
        self.drop_staged();
        self.kept = Kept::default();
    }

    pub(super) fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.kept));
    }

    /// Goes on after a reset, past the numbers of the failed requests and one more, so that
    /// no mark from before is equal to a later one.
    pub(super) fn restart(&mut self) {
        self.queued += 1;
        (self.posted, self.signalled, self.succeeded) = (self.queued, self.queued, self.queued);
    }
}
