//! The send queue of a connected queue pair.

use super::{
    super::{
        backlog::{Backlog, Successes},
        peer::Peer,
        record::{Credit, Header, Kind, PIECE, SMALL, State, precedes},
        ring::{ACCEPTED, CREDIT, Fault, WORD, Words},
    },
    COPY_BUDGET, Halves, Link, Surroundings, Trouble,
    remote::{Outcome, Visit},
    with_immediate,
};
use crate::{
    address::QueuePairNumber,
    fabric::{
        Posted, SendRequest, Sge, Status, Verb, WorkId,
        soft::{Cursor, Outbox},
    },
};
use std::{
    collections::VecDeque,
    sync::atomic::Ordering::{Acquire, Relaxed},
    time::{Duration, Instant},
};

const RETRY_FOR_EVER: u8 = 7;
/// A smaller part of a large message is cheaper to copy into the ring than to name.
const SMALLEST_REFERENCE: u32 = 1 << 10;

/// A message that is in the ring, and not yet sure to be received.
struct Unsure {
    id: WorkId,
    /// The bytes that its receive must hold; 0 if a credit has vouched for that already.
    len: u32,
    flags: u8,
}

/// How far the oldest request of the backlog has got.
#[derive(Default)]
pub(super) struct Progress {
    begun: bool,
    pub bytes: usize,
    pub cursor: Cursor,
}

#[derive(Default)]
pub(super) struct Sending {
    reliable: bool,
    backlog: Backlog,
    progress: Progress,
    unsure: VecDeque<Unsure>,
    successes: Successes,
    /// How many messages have completed. Those in `unsure` come next.
    completed: u32,
    credit: Credit,
    rnr_retries: u8,
    pub rnr_delay: Duration,
    /// The message that has no receive, and when its retries run out.
    not_ready: Option<(u32, Instant)>,
}

impl Sending {
    pub fn new(reliable: bool, rnr_retries: u8) -> Self {
        Self { reliable, rnr_retries, ..Self::default() }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.unsure.is_empty()
    }

    #[inline]
    fn written(&self) -> u32 {
        self.completed.wrapping_add(self.unsure.len() as u32)
    }

    #[inline]
    fn refresh_credit(&mut self, halves: &Halves) {
        let word = match self.reliable {
            true => halves.other.load(CREDIT, Relaxed),
            false => Credit { posted: 0, size: SMALL as u32 }.encode() | Credit::UNLIMITED,
        };
        self.credit = Credit::decode(word, self.completed);
    }

    /// Completes the messages that have been received or are sure to be. All are published.
    fn retire(&mut self, halves: &Halves, alive: bool) -> Result<bool, Fault> {
        let (before, written) = (self.completed, self.written());
        // An open peer delivers what is in its ring before it closes.
        let open = alive && halves.peer_is_open();
        let (mut refreshed, mut accepted) = (false, None);
        while let Some(&Unsure { id, len, flags }) = self.unsure.front() {
            if open && len <= SMALL as u32 && !self.credit.covers(self.completed, len) && !refreshed
            {
                self.refresh_credit(halves);
                refreshed = true;
            }
            if !(open && self.credit.covers(self.completed, len)) {
                // With no receive it cannot have been taken. Reading that line would slow the peer.
                if open && refreshed && !precedes(self.completed, self.credit.posted) {
                    break;
                }
                let accepted =
                    *accepted.get_or_insert_with(|| halves.other.load(ACCEPTED, Acquire) as u32);
                if precedes(written, accepted) {
                    return Err("it acknowledges a message that was not sent");
                }
                if !precedes(self.completed, accepted) {
                    break;
                }
            }
            self.successes.add(id, flags);
            self.unsure.pop_front();
            self.completed = self.completed.wrapping_add(1);
        }
        // Large messages never refresh the credit, which 2^31 of them would make look ample.
        if !precedes(self.completed, self.credit.posted) {
            self.credit.posted = self.completed;
        }
        Ok(self.completed != before)
    }

    /// Ends the oldest request, if there is one, with an error.
    fn fail(
        &mut self,
        status: Status,
        number: QueuePairNumber,
        outbox: &mut Outbox,
    ) -> Result<(), Trouble> {
        self.successes.report_all(number, outbox);
        let Some(id) =
            self.unsure.pop_front().map(|message| message.id).or_else(|| self.backlog.pop())
        else {
            return Ok(());
        };
        outbox.end(number, id, status);
        Err(Trouble::RequestFailed)
    }

    /// Ends every request as flushed, and returns how many messages had completed.
    pub fn flush(&mut self, number: QueuePairNumber, outbox: &mut Outbox) -> u32 {
        self.successes.report_all(number, outbox);
        self.unsure.drain(..).for_each(|message| outbox.end(number, message.id, Status::FLUSHED));
        self.backlog.flush(number, outbox);
        self.completed
    }

    /// When the oldest message will have been without a receive for too long, if it has none.
    fn retries_end(&mut self, halves: &Halves) -> Option<Instant> {
        let waits = !self.unsure.is_empty() || self.progress.begun;
        if !waits || !self.reliable || self.rnr_retries >= RETRY_FOR_EVER {
            return None;
        }
        self.refresh_credit(halves);
        if precedes(self.completed, self.credit.posted) {
            return None;
        }
        self.not_ready.take_if(|(message, _)| *message != self.completed);
        let patience = self.rnr_delay * self.rnr_retries.into();
        Some(self.not_ready.get_or_insert_with(|| (self.completed, Instant::now() + patience)).1)
    }
}

impl Link {
    /// Posts a chain. Small sends go straight into the ring, and complete if they have credit.
    ///
    /// # Safety
    /// As for [`Driver::post_sends`](crate::fabric::Driver::post_sends).
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        around: &mut Surroundings<'_>,
        first: WorkId,
        chain: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, Trouble> {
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
        unsafe { self.follow_covered(around, first, chain, sges, count) }
    }

    /// Publishes a small send that has credit and nothing before it, by the shortest way. If it
    /// does, [`Self::follow_covered`] comes next.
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
        around: &mut Surroundings<'_>,
        first: WorkId,
        chain: &[SendRequest],
        sges: &[Sge],
        covered: usize,
    ) -> Result<Posted, Trouble> {
        if covered == chain.len() && self.complete_covered(around.peer, covered) {
            return Ok(Posted::Succeeded);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.post_rest(around, first, chain, sges, covered) }.map(|()| Posted::InFlight)
    }

    /// Announces the last `count` messages, which had credit, and says whether they have succeeded.
    /// A peer that is still open after that will deliver them.
    #[inline(always)]
    pub fn complete_covered(&mut self, peer: &Peer, count: usize) -> bool {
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
        around: &mut Surroundings<'_>,
        first: WorkId,
        chain: &[SendRequest],
        sges: &[Sge],
        covered: usize,
    ) -> Result<(), Trouble> {
        let (sending, mut count) = (&mut self.sending, covered);
        if sending.backlog.is_empty() && self.lost.is_none() && self.halves.peer_is_open() {
            // SAFETY: the caller keeps the memory valid.
            count =
                unsafe { self.halves.write_small(chain, sges, count..usize::MAX, SMALL as u32, 0) };
        }
        sending.unsure.extend((0..count).map(|i| {
            let SendRequest { len, flags, .. } = chain[i];
            Unsure { id: first.after(i), len: if i < covered { 0 } else { len }, flags }
        }));
        // SAFETY: the caller's promise is the same.
        unsafe { sending.backlog.extend(first, chain, count, &sges[count..]) };
        self.send(around).map(drop)
    }

    /// Carries on with the send queue, and returns whether it got anywhere.
    pub fn send(&mut self, around: &mut Surroundings<'_>) -> Result<bool, Trouble> {
        if self.sending.is_idle() {
            return Ok(false);
        }
        let number = self.pairing.local.number;
        let state = self.halves.peer_state()?;
        let open = state == State::Open && self.lost.is_none();
        let wrote = if open && !self.sending.backlog.is_empty() {
            self.work_off_backlog(around)
        } else {
            Ok(false)
        };
        self.halves.finish(around.peer);
        let worked = wrote? | self.sending.retire(&self.halves, self.lost.is_none())?;
        self.sending.successes.report(number, around.outbox);
        if let State::Closed { refused: true, .. } = state
            && self.sending.reliable
        {
            self.sending.fail(Status::REMOTE_INVALID_REQUEST, number, around.outbox)?;
        }
        if open && let Some(end) = self.sending.retries_end(&self.halves) {
            if end <= Instant::now() {
                self.sending.fail(Status::RNR_RETRIES_EXCEEDED, number, around.outbox)?;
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

    fn work_off_backlog(&mut self, around: &mut Surroundings<'_>) -> Result<bool, Trouble> {
        let (sending, halves) = (&mut self.sending, &mut self.halves);
        let mut visit = Visit::new(around.peer);
        let (mut budget, mut worked) = (COPY_BUDGET, false);
        while budget > 0 {
            let Some((_, request, _)) = sending.backlog.front() else { break };
            let is_send = matches!(request.verb, Verb::Send);
            if !is_send && !sending.unsure.is_empty() {
                // An access to a window must not overtake a message.
                halves.finish(around.peer);
                worked |= sending.retire(halves, true)?;
                if !sending.unsure.is_empty() {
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
                    unsafe { write_message(halves, around, request, sges, marks, progress) }?;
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
                    sending.fail(status, self.pairing.local.number, around.outbox)?;
                }
                // UC does not report what the peer refuses.
                Outcome::Done | Outcome::Denied(_) => {}
            }
            match receive_len {
                Some(len) => {
                    let len = if unawaited(len) == 0 { len } else { 0 };
                    sending.unsure.push_back(Unsure { id, len, flags });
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
    around: &Surroundings<'_>,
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
    let lend = |key| around.peer.channel.as_ref().is_some_and(|to| around.exports.lend(key, to));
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

#[cfg(test)]
mod tests {
    use super::{
        super::super::{
            ring::{HALF_LEN, Writer},
            segment::{Segment, Sharing},
        },
        *,
    };

    #[test]
    fn credit_that_is_used_up_does_not_come_back_when_the_count_wraps() {
        let [own, other] =
            [(); 2].map(|()| Segment::create("test", HALF_LEN, Sharing::ReadOnly).unwrap().0);
        let halves = Halves { own, other, writer: Writer::default(), slot: None, populate_at: 0 };
        let mut sending = Sending::new(true, RETRY_FOR_EVER);
        sending.credit = Credit { posted: 1, size: 64 };
        for sent in [1 << 30, 2 << 30, 3 << 30] {
            sending.completed = sent - 1;
            sending.unsure.push_back(Unsure { id: WorkId(0), len: 1 << 20, flags: 0 });
            halves.other.store(ACCEPTED, sent.into(), Relaxed);
            assert_eq!(sending.retire(&halves, true), Ok(true));
            assert_eq!(sending.credit.left(sent), 0);
        }
    }
}
