//! A public queue pair's sends. Each future holds its own buffers and knows the numbers of its
//! requests, so nothing is stored here for one that finds room.

use crate::{
    Error, Result,
    poller::{Io, WaitList, WaitQueue},
    qp::{QueuePair, Stage, Staging},
};
use slab::Slab;
use std::collections::VecDeque;

/// Failures from before so many resets are told apart. Older ones are merged.
const FAILURES_KEPT: usize = 64;

/// Where a future's requests are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// In the send queue: they have ended when this many have.
    Queued(u64),
    /// In the backlog, from which they can still be withdrawn.
    Backlog(usize),
}

/// Requests that found the send queue full.
struct Backlogged {
    chain: Staging,
    /// Once they have left the backlog: their end, or why the queue pair refused them.
    admitted: Option<Result<u64>>,
    waiters: WaitList,
}

/// The requests that failed before a reset.
struct Failure {
    start: u64,
    end: u64,
    cause: Error,
}

#[derive(Default)]
pub(super) struct Sends {
    backlog: VecDeque<usize>,
    entries: Slab<Backlogged>,
    spare_chains: Vec<Staging>,
    failures: VecDeque<Failure>,
    /// No request from this number on failed before a reset.
    clean_from: u64,
    /// Above 0 while requests have lately found others under way.
    crowding: u8,
    waiters: WaitQueue,
    room_waiters: WaitList,
}

impl Sends {
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The requests in the backlog.
    pub fn backlogged(&self) -> usize {
        self.backlog.iter().map(|&index| self.entries[index].chain.len()).sum()
    }

    /// Whether other tasks seem to send too, so that a yield would gather a chain.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowding > 0
    }

    /// Queues the `batch` of requests that `stage` makes, or else a single one. A single one that finds others under way
    /// waits for the next turn's doorbell.
    ///
    /// # Safety
    /// As for [`QueuePair::push`], or until [`Self::withdraw`] has taken them back.
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        (qp, io): (&mut QueuePair, &mut Io),
        batch: Option<usize>,
        stage: impl Stage,
    ) -> Result<Place> {
        if batch.is_none() && qp.sends.outstanding() == 0 {
            self.crowding = self.crowding.saturating_sub(1);
            // SAFETY: the caller's promise is the same.
            unsafe { qp.post_one(io, false, stage) }?;
            return Ok(Place::Queued(qp.sends.queued()));
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.post_among_others(qp, io, batch, stage) }
    }

    /// # Safety
    /// As for [`Self::post`].
    #[inline(never)]
    unsafe fn post_among_others(
        &mut self,
        qp: &mut QueuePair,
        io: &mut Io,
        batch: Option<usize>,
        stage: impl Stage,
    ) -> Result<Place> {
        let (count, is_busy) = (batch.unwrap_or(1), qp.sends.outstanding() > 0);
        if is_busy && qp.failure().is_none() && (self.has_backlog() || qp.sends.room() == 0) {
            return self.add_to_backlog(qp, io, count, stage);
        }
        // SAFETY: the caller's promise.
        unsafe { qp.push(io, count, stage) }?;
        if batch.is_some() {
            qp.ring_doorbell(io);
        } else {
            self.crowding = 2;
            qp.ring_doorbell_soon(io);
        }
        Ok(Place::Queued(qp.sends.queued()))
    }

    #[cold]
    fn add_to_backlog(
        &mut self,
        qp: &QueuePair,
        io: &Io,
        count: usize,
        stage: impl Stage,
    ) -> Result<Place> {
        let mut chain = self.spare_chains.pop().unwrap_or_else(|| qp.sends.new_staging());
        chain.add(count, stage).map_err(|refusal| qp.explain(io, refusal))?;
        let entry = Backlogged { chain, admitted: None, waiters: WaitList::default() };
        self.backlog.push_back(self.entries.insert(entry));
        Ok(Place::Backlog(self.backlog[self.backlog.len() - 1]))
    }

    /// Moves the backlog into the send queue, as far as there is room or, with `all`, whole.
    pub fn admit(&mut self, qp: &mut QueuePair, io: &mut Io, all: bool) {
        while let Some(&index) = self.backlog.front() {
            let entry = &mut self.entries[index];
            let is_barrier = entry.chain.len() == 0;
            if !(all || is_barrier || qp.sends.room() > 0 || qp.failure().is_some()) {
                break;
            }
            // SAFETY: the terms of `post`, under which they were staged.
            let pushed = unsafe { qp.append(&mut entry.chain) };
            entry.admitted = Some(pushed.map(|()| qp.sends.queued()));
            io.waiters.notify(&mut entry.waiters);
            self.backlog.pop_front();
            qp.ring_doorbell_soon(io);
        }
    }

    /// The end of requests that were in the backlog. Until they have left it, the future that is
    /// being polled waits.
    pub fn take_admitted(&mut self, io: &mut Io, index: usize) -> Option<Result<u64>> {
        io.waiters.register(&mut self.entries[index].waiters);
        self.entries[index].admitted.take().inspect(|_| self.remove_entry(index))
    }

    /// Takes requests out of the backlog, or else gives their end.
    pub fn withdraw(&mut self, index: usize) -> Option<u64> {
        let admitted = self.entries[index].admitted.take();
        if admitted.is_none() {
            self.backlog.retain(|&other| other != index);
        }
        self.remove_entry(index);
        admitted?.ok()
    }

    fn remove_entry(&mut self, index: usize) {
        let mut chain = self.entries.remove(index).chain;
        chain.clear();
        self.spare_chains.push(chain);
    }

    /// How the `count` requests before `end` have ended: an error says how many succeeded. Until
    /// they have, the future that is being polled waits.
    #[inline]
    pub fn outcome(
        &mut self,
        (qp, io): (&QueuePair, &mut Io),
        end: u64,
        count: usize,
    ) -> Option<Result<(), (Error, usize)>> {
        if end <= qp.sends.succeeded() && end >= self.clean_from {
            return Some(Ok(()));
        }
        self.other_outcome(qp, io, end, count as u64)
    }

    #[inline(never)]
    fn other_outcome(
        &mut self,
        qp: &QueuePair,
        io: &mut Io,
        end: u64,
        count: u64,
    ) -> Option<Result<(), (Error, usize)>> {
        let failed = |cause: &Error, from: u64| {
            Some(Err((cause.clone(), from.saturating_sub(end - count) as usize)))
        };
        if let Some(old) = self.failures.iter().find(|old| old.start < end && end <= old.end) {
            return failed(&old.cause, old.start);
        } else if end <= qp.sends.succeeded() {
            return Some(Ok(()));
        }
        io.waiters.register_for(&mut self.waiters, end);
        failed(qp.stopped()?, qp.sends.succeeded())
    }

    /// How many more requests fit. If none do, the future that is being polled waits.
    #[inline]
    pub fn room(&mut self, qp: &QueuePair, io: &mut Io) -> usize {
        let room = if self.has_backlog() { 0 } else { qp.sends.room() };
        if room == 0 {
            io.waiters.register(&mut self.room_waiters);
        }
        room
    }

    /// Passes on what has become of the send queue.
    pub fn update(&mut self, qp: &mut QueuePair, io: &mut Io) {
        self.admit(qp, io, false);
        let ended = if qp.stopped().is_some() { u64::MAX } else { qp.sends.succeeded() };
        io.waiters.notify_up_to(&mut self.waiters, ended);
        if qp.sends.room() > 0 || qp.failure().is_some() {
            io.waiters.notify(&mut self.room_waiters);
        }
    }

    /// Remembers what failed, for futures that are polled only after the reset that follows.
    pub fn before_reset(&mut self, qp: &QueuePair) {
        let (start, end) = (qp.sends.succeeded(), qp.sends.queued());
        let Some(cause) = qp.stopped().filter(|_| start < end).cloned() else { return };
        if self.failures.len() == FAILURES_KEPT
            && let Some(oldest) = self.failures.pop_front()
        {
            self.failures[0].start = oldest.start;
        }
        self.failures.push_back(Failure { start, end, cause });
        self.clean_from = end + 1;
    }

    pub fn abort(&mut self, cause: &Error) {
        self.backlog.clear();
        for (_, entry) in &mut self.entries {
            entry.admitted.get_or_insert_with(|| Err(cause.clone()));
        }
    }
}
