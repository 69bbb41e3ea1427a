//! A public queue pair's sends. Each future holds its own buffers and knows the numbers of its
//! requests, so nothing is stored here for it.

use crate::{
    Error, Result,
    poller::{Io, WaitList, WaitQueue},
    qp::{QueuePair, Staged},
};
use std::collections::VecDeque;

/// Failures from before so many resets are told apart. Older ones are merged.
const FAILURES_KEPT: usize = 64;

/// An error says how many of the requests had succeeded.
pub(super) type Outcome = Result<(), (Error, usize)>;

/// The requests that failed before a reset.
struct Failure {
    start: u64,
    end: u64,
    cause: Error,
}

#[derive(Default)]
pub(super) struct Sends {
    failures: VecDeque<Failure>,
    /// No request from this number on failed before a reset.
    clean_from: u64,
    /// Above 0 while requests have lately found others under way.
    crowding: u8,
    waiters: WaitQueue,
    /// Sinks that wait for room in the send queue.
    pub room_waiters: WaitList,
}

impl Sends {
    /// Whether other tasks seem to send too, so that a yield would gather a chain.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowding > 0
    }

    /// Queues requests. A single one that finds others under way waits for the next turn's doorbell.
    ///
    /// # Safety
    /// As for [`QueuePair::push`].
    #[inline(always)]
    pub unsafe fn post<S: Staged>(
        &mut self,
        qp: &mut QueuePair,
        io: &mut Io,
        staged: &S,
    ) -> Result<()> {
        if !S::IS_BATCH && qp.sends.outstanding() == 0 {
            self.crowding = self.crowding.saturating_sub(1);
            // SAFETY: the caller's promise is the same.
            return unsafe { qp.post_one(io, false, staged) }.map(drop);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.post_among_others(qp, io, staged) }
    }

    /// # Safety
    /// As for [`Self::post`].
    #[inline(never)]
    unsafe fn post_among_others<S: Staged>(
        &mut self,
        qp: &mut QueuePair,
        io: &mut Io,
        staged: &S,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { qp.push(io, staged) }?;
        if S::IS_BATCH {
            qp.ring_doorbell(io);
        } else {
            self.crowding = 2;
            qp.ring_doorbell_soon(io);
        }
        Ok(())
    }

    /// How the `count` requests before `end` have ended. Until they have, the future that is being
    /// polled waits.
    #[inline]
    pub fn outcome(
        &mut self,
        qp: &QueuePair,
        io: &mut Io,
        end: u64,
        count: usize,
    ) -> Option<Outcome> {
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
    ) -> Option<Outcome> {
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

    /// Passes on what has become of the send queue.
    pub fn update(&mut self, qp: &QueuePair, io: &mut Io) {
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
}
