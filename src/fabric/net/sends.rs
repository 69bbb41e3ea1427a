//! A send queue: posted requests in order, each with what its transport notes about it.

use crate::{
    address::QueuePairNumber,
    fabric::{SendRequest, Sge, Status, WorkId, soft::Outbox},
};
use std::collections::VecDeque;

pub(super) struct Posted<T> {
    id: WorkId,
    pub request: SendRequest,
    /// Counted from the first SGE ever posted.
    first_sge: usize,
    pub note: T,
}

#[derive(Default)]
pub(super) struct SendQueue<T> {
    posted: VecDeque<Posted<T>>,
    /// Not a ring, so that each request's SGEs are one slice.
    sges: Vec<Sge>,
    sges_dropped: usize,
    /// The last success, if it asked for no completion. A flush would not vouch for it.
    unreported: Option<WorkId>,
}

impl<T: Default> SendQueue<T> {
    #[inline]
    pub fn post(&mut self, first: WorkId, requests: &[SendRequest], sges: &[Sge]) {
        let mut next_sge = self.sges_dropped.wrapping_add(self.sges.len());
        self.posted.extend(requests.iter().enumerate().map(|(index, &request)| {
            let first_sge = next_sge;
            next_sge = next_sge.wrapping_add(request.segments.into());
            Posted { id: first.after(index), request, first_sge, note: T::default() }
        }));
        let count = next_sge.wrapping_sub(self.sges_dropped) - self.sges.len();
        self.sges.extend_from_slice(&sges[..count]);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.posted.len()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&Posted<T>> {
        self.posted.get(index)
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> Option<(&mut Posted<T>, &[Sge])> {
        let posted = self.posted.get_mut(index)?;
        let start = posted.first_sge.wrapping_sub(self.sges_dropped);
        let sges = &self.sges[start..start + usize::from(posted.request.segments)];
        Some((posted, sges))
    }

    /// Ends as successes those of the first `limit` that are `done` in a row. Returns how many.
    #[inline]
    pub fn retire(
        &mut self,
        limit: usize,
        done: impl Fn(&T) -> bool,
        number: QueuePairNumber,
        outbox: &mut Outbox,
    ) -> usize {
        let count = self.posted.iter().take(limit).take_while(|posted| done(&posted.note)).count();
        if count == 0 {
            return 0;
        }
        let signalled = |posted: &&Posted<T>| posted.request.flags & SendRequest::SIGNALLED != 0;
        if let Some(last) = self.posted.range(..count).rfind(signalled) {
            outbox.end(number, last.id, Status::SUCCESS);
        }
        self.unreported =
            self.posted.get(count - 1).filter(|last| !signalled(last)).map(|last| last.id);
        self.posted.drain(..count);
        let spent = match self.posted.front() {
            Some(front) => front.first_sge.wrapping_sub(self.sges_dropped),
            None => self.sges.len(),
        };
        if spent * 2 >= self.sges.len() {
            self.sges.drain(..spent);
            self.sges_dropped = self.sges_dropped.wrapping_add(spent);
        }
        count
    }

    /// Ends the oldest request with `status`, and the rest as flushed.
    pub fn fail(&mut self, mut status: Status, number: QueuePairNumber, outbox: &mut Outbox) {
        if let Some(id) = self.unreported.take() {
            outbox.end(number, id, Status::SUCCESS);
        }
        for posted in self.posted.drain(..) {
            outbox.end(number, posted.id, std::mem::replace(&mut status, Status::FLUSHED));
        }
        self.sges.clear();
    }
}
