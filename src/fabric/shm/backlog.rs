use crate::{
    address::QueuePairNumber,
    fabric::{SendRequest, Sge, Status, WorkId, soft::Outbox},
};
use std::collections::VecDeque;

/// Requests that are posted and not carried out yet. Their memory is valid until they are popped.
#[derive(Default)]
pub(super) struct Backlog {
    requests: VecDeque<(WorkId, SendRequest)>,
    sges: Vec<Sge>,
    /// Where the oldest request's SGEs start.
    first_sge: usize,
}

impl Backlog {
    /// Adds a chain from request `skip` on, whose SGEs are the first of `sges`.
    ///
    /// # Safety
    /// As for [`Driver::post_sends`](crate::fabric::Driver::post_sends).
    pub unsafe fn extend(
        &mut self,
        first: WorkId,
        chain: &[SendRequest],
        skip: usize,
        sges: &[Sge],
    ) {
        if self.first_sge > self.sges.len() / 2 {
            self.sges.drain(..std::mem::take(&mut self.first_sge));
        }
        let rest = skip..chain.len();
        let segments = rest.clone().map(|i| usize::from(chain[i].segments)).sum();
        self.sges.extend_from_slice(&sges[..segments]);
        self.requests.extend(rest.map(|i| (first.after(i), chain[i])));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    #[inline]
    pub fn front(&self) -> Option<(WorkId, &SendRequest, &[Sge])> {
        let (id, request) = self.requests.front()?;
        Some((*id, request, &self.sges[self.first_sge..][..request.segments.into()]))
    }

    #[inline]
    pub fn pop(&mut self) -> Option<WorkId> {
        let (id, request) = self.requests.pop_front()?;
        self.first_sge += usize::from(request.segments);
        Some(id)
    }

    pub fn flush(&mut self, number: QueuePairNumber, outbox: &mut Outbox) {
        while let Some(id) = self.pop() {
            outbox.end(number, id, Status::FLUSHED);
        }
    }
}

/// Merges a run of successes into one completion: that of the last which asked for one.
#[derive(Default)]
pub(super) struct Successes {
    signalled: Option<WorkId>,
    /// The last success, if it asked for no completion.
    unsignalled: Option<WorkId>,
}

impl Successes {
    #[inline]
    pub fn add(&mut self, id: WorkId, flags: u8) {
        if flags & SendRequest::SIGNALLED != 0 {
            (self.signalled, self.unsignalled) = (Some(id), None);
        } else {
            self.unsignalled = Some(id);
        }
    }

    #[inline]
    pub fn report(&mut self, number: QueuePairNumber, outbox: &mut Outbox) {
        if let Some(id) = self.signalled.take() {
            outbox.end(number, id, Status::SUCCESS);
        }
    }

    /// Also reports those that asked for no completion, as a flush would not vouch for them.
    #[inline]
    pub fn report_all(&mut self, number: QueuePairNumber, outbox: &mut Outbox) {
        self.signalled = self.unsignalled.take().or(self.signalled);
        self.report(number, outbox);
    }
}
