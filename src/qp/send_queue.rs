//! A send queue. Requests are numbered in order, staged, posted in chains, and complete in order.

use super::chain::{Chain, Keeper, Kept, Limits, Refusal};
use crate::{
    Error,
    fabric::{Completion, Posted, QueueId, SendRequest, Status},
    poller::{Io, QueueKind, Tag},
};

/// Each count is of the requests since the queue was made, and so also the next one's number.
pub(crate) struct SendQueue {
    chain: Chain,
    /// The front of the chain up to here is posted already.
    next_request: usize,
    next_sge: usize,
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
            chain: Chain::new(limits),
            next_request: 0,
            next_sge: 0,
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

    /// An empty chain with this queue's limits.
    pub fn new_chain(&self) -> Chain {
        Chain::new(self.chain.limits)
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

    /// Stages what `stage` puts on the chain: all of it, or none.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        stage: impl FnOnce(&mut Chain) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.queued += self.chain.add(stage)? as u64;
        Ok(())
    }

    /// Leaves the last request unsignalled if it is inline, and all that is staged. Posting it then
    /// frees its memory.
    #[inline]
    pub(super) fn may_skip_signal(&self) -> bool {
        self.queued - self.signalled.max(self.succeeded) < self.most_unsignalled
            && self.outstanding() <= self.depth
            && matches!(&self.chain.requests[..], [only] if only.flags & SendRequest::INLINE != 0)
    }

    /// Holds on to what `hand_over` gives until the first `end` requests have ended.
    #[inline]
    pub(super) fn keep(
        &mut self,
        end: u64,
        is_copied: bool,
        hand_over: impl FnOnce(&mut Keeper<'_>),
    ) {
        if end > self.succeeded {
            hand_over(&mut Keeper::new(&mut self.kept, end, is_copied));
        }
    }

    /// Posts as much of what is staged as the device has room for.
    ///
    /// # Safety
    /// What the requests name stays valid until they have ended.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        io: &mut Io,
        (id, tag): (QueueId, Tag),
        signal: bool,
    ) -> Result<(), Error> {
        loop {
            let staged = self.staged();
            let room = (self.depth - (self.posted - self.succeeded)) as usize;
            let count = staged.min(room).min(self.doorbell_batch);
            let Some(last) = count.checked_sub(1) else { break };
            let requests = &mut self.chain.requests[self.next_request..][..count];
            if signal {
                requests[last].flags |= SendRequest::SIGNALLED;
                self.signalled = self.posted + count as u64;
                if count > self.signal_interval {
                    signal_each(requests, self.signal_interval);
                }
            }
            let first = tag.work_id(QueueKind::Send, self.posted as u32);
            let sges = &self.chain.sges[self.next_sge..];
            // SAFETY: the caller's promise.
            let outcome = unsafe { io.driver.post_sends(id, first, requests, sges) };
            self.doorbells += 1;
            io.counters.doorbells += 1;
            let posted = outcome.as_ref().map_or_else(|(posted, _)| *posted, |_| count) as u64;
            self.posted += posted;
            io.counters.requests += posted;
            match outcome {
                Ok(Posted::InFlight) => {}
                Ok(Posted::AwaitsPoll) => io.wants_poll = true,
                Ok(Posted::Succeeded) => {
                    io.counters.completions += 1;
                    self.retire(io, self.posted);
                }
                Err((_, error)) => {
                    self.signalled = self.posted;
                    return Err(error);
                }
            }
            if count == staged {
                self.drop_staged();
                return Ok(());
            }
            self.advance(count);
        }
        Ok(())
    }

    #[inline(never)]
    fn advance(&mut self, count: usize) {
        let requests = &self.chain.requests[self.next_request..][..count];
        self.next_sge +=
            requests.iter().map(|request| usize::from(request.segments)).sum::<usize>();
        self.next_request += count;
        if self.next_request > self.staged() {
            self.chain.requests.drain(..std::mem::take(&mut self.next_request));
            self.chain.sges.drain(..std::mem::take(&mut self.next_sge));
        }
    }

    #[inline]
    pub(super) fn drop_staged(&mut self) {
        self.chain.clear();
        (self.next_request, self.next_sge) = (0, 0);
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
    fn retire(&mut self, io: &Io, end: u64) {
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

/// Signals every `interval`th request, counting back from the last.
#[inline(never)]
fn signal_each(requests: &mut [SendRequest], interval: usize) {
    let signalled = requests.iter_mut().rev().step_by(interval);
    signalled.for_each(|request| request.flags |= SendRequest::SIGNALLED);
}
