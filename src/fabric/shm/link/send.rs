//! The send queue of a connected queue pair.

use super::{
    super::{
        control::Need,
        peer::Peer,
        record::{Header, Kind, PIECE, SMALL, State, precedes},
        ring::{ACCEPTED, Fault, WORD, Words},
    },
    COPY_BUDGET, Halves, Link, LinkError, SendContext,
    progress::Progress,
    remote::{Outcome, WindowGuard},
    send_state::Unacknowledged,
    with_immediate,
};
use crate::fabric::{Posted, SendRequest, Sge, Status, Verb, WorkId};
use std::{sync::atomic::Ordering::Acquire, time::Instant};

/// A smaller part of a large message is cheaper to copy into the ring than to name.
const SMALLEST_REFERENCE: u32 = 1 << 10;

impl Link {
    /// Posts a chain. Small sends go straight into the ring, and complete if they have credit.
    ///
    /// # Safety
    /// As for [`Driver::post_sends`](crate::fabric::Driver::post_sends).
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        context: &mut SendContext<'_>,
        first: WorkId,
        chain: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, LinkError> {
        let (sending, halves) = (&mut self.sending, &mut self.halves);
        let mut count = 0;
        if sending.is_idle() && self.lost.is_none() {
            // A lone message does not wait for the credit's cache line: it goes into the ring first.
            if chain.len() > sending.credit.left(sending.completed).max(1) {
                sending.refresh_credit(halves);
            }
            let covered = 0..sending.credit.left(sending.completed);
            // SAFETY: the caller keeps the memory valid.
            count = unsafe {
                halves.write_small(chain, sges, covered, sending.credit.size, Header::UNAWAITED)
            };
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.follow_covered(context, first, chain, sges, count) }
    }

    /// Publishes a small send that has credit and nothing before it, by the shortest way. If it
    /// does, `complete_quietly` or [`Self::follow_covered`] must follow.
    ///
    /// # Safety
    /// The memory of `sge` is readable.
    #[inline(always)]
    pub unsafe fn publish_one(&mut self, request: &SendRequest, sge: &Sge) -> bool {
        let sending = &self.sending;
        sending.is_idle()
            && self.lost.is_none()
            && sending.credit.covers(sending.completed, sge.len)
            // SAFETY: the caller's promise is the same.
            && unsafe { self.halves.publish_small(request, sge) }
    }

    /// Completes a chain whose first `covered` requests are in the ring with credit, if that is
    /// all of it.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(always)]
    pub unsafe fn follow_covered(
        &mut self,
        context: &mut SendContext<'_>,
        first: WorkId,
        chain: &[SendRequest],
        sges: &[Sge],
        covered: usize,
    ) -> Result<Posted, LinkError> {
        if covered == chain.len() && self.complete_covered(context.peer, covered) {
            return Ok(Posted::Succeeded);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.post_rest(context, first, chain, sges, covered) }.map(|()| Posted::InFlight)
    }

    /// Completes the message that was just published, if the peer is open and needs no ring for it.
    #[inline(always)]
    pub fn complete_quietly(&mut self) -> bool {
        let is_done = self.halves.finish_quietly() && self.halves.peer_is_open();
        if is_done {
            self.sending.completed = self.sending.completed.wrapping_add(1);
        }
        is_done
    }

    /// Announces the last `count` messages, which had credit, and says whether they have succeeded.
    /// A peer that is still open after that will deliver them.
    #[inline(always)]
    fn complete_covered(&mut self, peer: &Peer, count: usize) -> bool {
        self.halves.finish(peer);
        let is_open = self.halves.peer_is_open();
        if is_open {
            self.sending.completed = self.sending.completed.wrapping_add(count as u32);
        }
        is_open
    }

    /// Goes on with a chain whose first `covered` requests are in the ring, and have credit.
    ///
    /// # Safety
    /// As for [`Self::post`].
    #[inline(never)]
    unsafe fn post_rest(
        &mut self,
        context: &mut SendContext<'_>,
        first: WorkId,
        chain: &[SendRequest],
        sges: &[Sge],
        covered: usize,
    ) -> Result<(), LinkError> {
        let (sending, mut count) = (&mut self.sending, covered);
        if sending.backlog.is_empty() && self.lost.is_none() && self.halves.peer_is_open() {
            // SAFETY: the caller keeps the memory valid.
            count =
                unsafe { self.halves.write_small(chain, sges, count..usize::MAX, SMALL as u32, 0) };
        }
        sending.unacknowledged.extend((0..count).map(|i| {
            let SendRequest { len, flags, .. } = chain[i];
            Unacknowledged { id: first.after(i), len: if i < covered { 0 } else { len }, flags }
        }));
        // SAFETY: the caller's promise is the same.
        unsafe { sending.backlog.extend(first, chain, count, &sges[count..]) };
        self.send(context).map(drop)
    }

    /// Carries on with the send queue, and returns whether it got anywhere.
    pub fn send(&mut self, context: &mut SendContext<'_>) -> Result<bool, LinkError> {
        if self.sending.is_idle() {
            return Ok(false);
        }
        let number = self.pairing.local.number;
        let state = self.halves.peer_state()?;
        let open = state == State::Open && self.lost.is_none();
        let wrote = if open && !self.sending.backlog.is_empty() {
            self.work_off_backlog(context)
        } else {
            Ok(false)
        };
        self.halves.finish(context.peer);
        let worked = wrote? | self.sending.retire(&self.halves, self.lost.is_none())?;
        self.sending.successes.report(number, context.outbox);
        if let State::Closed { refused: true, .. } = state
            && self.sending.reliable
        {
            self.sending.fail(Status::REMOTE_INVALID_REQUEST, number, context.outbox)?;
        }
        if open && let Some(end) = self.sending.retries_end(&self.halves) {
            if end <= Instant::now() {
                self.sending.fail(Status::RNR_RETRIES_EXCEEDED, number, context.outbox)?;
            }
            self.deadline = Some(end);
        }
        Ok(worked)
    }

    /// Completes what has succeeded by now, before the link closes.
    pub fn settle(&mut self) {
        // A fault completes nothing, and what is left is flushed.
        let _ = self.sending.retire(&self.halves, self.lost.is_none());
    }

    /// How many reliable sends have completed that a peer which has closed did not receive.
    pub fn unreceived(&self) -> u32 {
        let (accepted, sent) = (self.halves.other.load(ACCEPTED, Acquire) as u32, &self.sending);
        match sent.reliable && precedes(accepted, sent.completed) {
            true => sent.completed.wrapping_sub(accepted),
            false => 0,
        }
    }

    fn work_off_backlog(&mut self, context: &mut SendContext<'_>) -> Result<bool, LinkError> {
        let (sending, halves) = (&mut self.sending, &mut self.halves);
        let mut visit = WindowGuard::new(context.peer);
        let (mut budget, mut worked) = (COPY_BUDGET, false);
        while budget > 0 {
            let Some((_, request, _)) = sending.backlog.front() else { break };
            let is_send = matches!(request.verb, Verb::Send);
            if !is_send && !sending.unacknowledged.is_empty() {
                // An access to a window must not overtake a message.
                halves.finish(context.peer);
                worked |= sending.retire(halves, true)?;
                if !sending.unacknowledged.is_empty() {
                    break;
                }
            }
            let index = sending.written();
            let Some((id, request, sges)) = sending.backlog.front() else { break };
            let (flags, progress) = (request.flags, &mut sending.progress);
            let before = progress.bytes;
            let credit = sending.credit;
            let unawaited = |len| if credit.covers(index, len) { Header::UNAWAITED } else { 0 };
            let (outcome, receive_len) = if is_send {
                let marks = unawaited(request.len);
                // SAFETY: the memory of a request in the backlog is valid.
                let done =
                    unsafe { write_message(halves, context, request, sges, marks, progress) }?;
                (if done { Outcome::Done } else { Outcome::Unfinished }, Some(request.len))
            } else {
                // SAFETY: as above.
                match unsafe { visit.access(halves, request, sges, progress, budget) } {
                    Outcome::Done if flags & SendRequest::IMMEDIATE != 0 => {
                        let header =
                            Header { flags: unawaited(0), ..Header::new(Kind::Written, WORD) };
                        let header = with_immediate(header, request);
                        // SAFETY: there is no payload.
                        let done = unsafe { halves.write(header, &[request.len.into()], &[]) }?;
                        (if done { Outcome::Done } else { Outcome::Unfinished }, Some(0))
                    }
                    outcome => (outcome, None),
                }
            };
            worked |= progress.bytes != before;
            if !is_send {
                budget = budget.saturating_sub(progress.bytes - before);
            }
            match outcome {
                Outcome::Unfinished => break,
                Outcome::LacksArena => {
                    self.lacks_arena = true;
                    break;
                }
                Outcome::Denied(status) if sending.reliable => {
                    sending.fail(status, self.pairing.local.number, context.outbox)?;
                }
                // UC does not report what the peer refuses.
                Outcome::Done | Outcome::Denied(_) => {}
            }
            match receive_len {
                Some(len) => {
                    let len = if unawaited(len) == 0 { len } else { 0 };
                    sending.unacknowledged.push_back(Unacknowledged { id, len, flags });
                }
                None => sending.successes.add(id, flags),
            }
            sending.backlog.pop();
            (sending.progress, worked) = (Progress::default(), true);
        }
        Ok(worked)
    }
}

/// Writes as much of a message as the ring has room for, and returns whether that was all.
///
/// # Safety
/// The memory of `sges` is readable.
unsafe fn write_message(
    halves: &mut Halves,
    context: &SendContext<'_>,
    request: &SendRequest,
    sges: &[Sge],
    flags: u8,
    progress: &mut Progress,
) -> Result<bool, Fault> {
    let len = request.len as usize;
    // SAFETY: every list that is written below is part of `sges`.
    let mut write =
        |header, words: &[u64], sges: &[Sge]| unsafe { halves.write(header, words, sges) };
    if len <= SMALL {
        return write(
            with_immediate(Header { flags, ..Header::new(Kind::Whole, len) }, request),
            &[],
            sges,
        );
    }
    if !progress.begun {
        if !write(with_immediate(Header::new(Kind::Begin, WORD), request), &[len as u64], &[])? {
            return Ok(false);
        }
        progress.begun = true;
    }
    let lend = |key| {
        context
            .peer
            .channel
            .as_ref()
            .is_some_and(|to| context.exports.lend(key, to, Need::Required))
    };
    loop {
        let mut cursor = progress.cursor;
        let Some(mut part) = cursor.advance(sges, usize::MAX) else { return Ok(true) };
        let written = if part.len >= SMALLEST_REFERENCE && lend(part.key) {
            let name = u64::from(part.len) << 32 | u64::from(part.key.get());
            write(Header::new(Kind::Reference, 2 * WORD), &[name, part.address], &[])?
        } else {
            part.len = part.len.min(PIECE as u32);
            write(Header::new(Kind::Piece, part.len as usize), &[], &[part])?
        };
        if !written {
            return Ok(false);
        }
        progress.cursor.skip(sges, part.len as usize);
        progress.bytes += part.len as usize;
    }
}
