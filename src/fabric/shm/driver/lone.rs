//! The shortest ways for a message that travels alone, where every instruction is latency. They
//! decline whatever is unusual, which the general paths then meet.

use super::{
    super::{
        link::{Readiness, SendContext, datagram_header},
        ring::bell,
    },
    ShmDriver,
    progress::IDLE_POLLS,
};
use crate::fabric::{Completion, Polled, Posted, QueueId, SendRequest, Sge, Verb, WorkId};

impl ShmDriver {
    /// Posts a send of the one `sge`, unless it declines.
    ///
    /// # Safety
    /// As for [`Driver::post_sends`](crate::fabric::Driver::post_sends).
    #[inline(always)]
    pub(super) unsafe fn post_one(
        &mut self,
        queue: QueueId,
        id: WorkId,
        request: &SendRequest,
        sge: &Sge,
    ) -> Option<Posted> {
        let index = self.queues[queue.0].link?;
        let link = &mut self.links[index];
        // SAFETY: the caller's promise is the same.
        if !unsafe { link.publish_one(request, sge) } {
            return None;
        }
        if link.active && link.watching == 0 && link.complete_quietly() {
            // An answer is as likely to come alone as a message after a wait.
            link.idle = 1;
            self.backoff.on_send();
            link.halves.prefetch_next();
            return Some(Posted::Succeeded);
        }
        // SAFETY: the caller's promise is the same, and the request is published.
        Some(unsafe { self.follow_one(index, id, request, sge) })
    }

    /// Finishes a published send if the link is inactive, or the peer must be rung or has closed.
    ///
    /// # Safety
    /// As for [`Self::post_one`], and the link has just published the request.
    #[inline(never)]
    unsafe fn follow_one(
        &mut self,
        index: usize,
        id: WorkId,
        request: &SendRequest,
        sge: &Sge,
    ) -> Posted {
        let link = &mut self.links[index];
        let peer = &self.peers[link.peer];
        let context = &mut SendContext { peer, exports: &self.exports, outbox: &mut self.outbox };
        // SAFETY: the caller's promise is the same.
        let outcome = unsafe { link.follow_covered(context, id, &[*request], &[*sge], 1) };
        self.after_post(index, outcome)
    }

    /// A whole poll, if one link is active and it is idle or brings one message after a wait.
    #[inline(always)]
    pub(super) fn poll_one(&mut self, completions: &mut [Completion]) -> Option<Polled> {
        let (&[index], [slot, ..]) = (&self.active[..], &mut *completions) else { return None };
        if self.asleep
            || !self.outbox.is_empty()
            || self.connector.has_news()
            || bell::has_rung(&self.bell)
        {
            return None;
        }
        let link = &mut self.links[index];
        if link.watching != 0 || link.idle >= IDLE_POLLS {
            return None;
        }
        self.backoff.pause();
        let completion = match link.readiness() {
            Readiness::Idle => {
                link.idle += 1;
                return Some(Polled::default());
            }
            Readiness::Messages if link.idle > 0 => {
                link.receive_one(&mut self.receives[link.receives].queue)
            }
            // An answer comes on another link than its message took.
            Readiness::Datagrams if link.idle > 0 || self.backoff.awaits_answer() => {
                let (source, address) =
                    (self.peers[link.peer].gid, &self.queues[link.queue].address);
                link.receive_one_datagram(source, address, &mut self.receives[link.receives].queue)
            }
            _ => None,
        };
        *slot = completion?;
        link.idle = 0;
        self.backoff.on_arrival();
        if link.owes_report() {
            link.report_progress(&self.peers[link.peer]);
        }
        Some(Polled { completions: 1, busy: true })
    }

    /// Posts a datagram of the one `sge` to the queue pair that the last went to, unless it declines.
    ///
    /// # Safety
    /// As for [`Driver::post_sends`](crate::fabric::Driver::post_sends).
    #[inline(never)]
    pub(super) unsafe fn post_one_datagram(
        &mut self,
        queue: QueueId,
        request: &SendRequest,
        sge: &Sge,
    ) -> Option<Posted> {
        let (queue, Verb::SendTo { route, number, qkey }) = (&self.queues[queue.0], request.verb)
        else {
            return None;
        };
        // SAFETY: the caller keeps the route valid.
        let destination = (unsafe { route.as_ref() }.target.gid, number);
        let (_, index) = queue.datagrams.recent.filter(|recent| recent.0 == destination)?;
        let link = &mut self.links[index];
        let is_clear =
            !queue.stopped && queue.datagrams.backlog.is_empty() && link.full_since.is_none();
        (is_clear && link.lost.is_none() && link.is_attached() && link.halves.peer_is_open())
            .then_some(())?;
        let ((header, prefix), sges) =
            (datagram_header(request, qkey.get()), std::slice::from_ref(sge));
        // SAFETY: the caller keeps the memory valid.
        let written = unsafe { link.halves.write(header, prefix.as_slice(), sges) };
        link.halves.finish(&self.peers[link.peer]);
        self.backoff.on_send();
        link.halves.prefetch_next();
        (written == Ok(true)).then_some(Posted::Succeeded)
    }
}
