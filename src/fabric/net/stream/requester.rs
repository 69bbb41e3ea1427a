//! The half of a channel that sends requests and learns their fate. It does no I/O.

use super::{
    super::{output::Output, sends::SendQueue},
    frame::{Frame, Header, MAX_PAYLOAD, MAX_READS, Place, REQUEST_COST, Transfer, Violation},
    sink::Sink,
};
use crate::{
    address::QueuePairNumber,
    fabric::{
        QueueSpec, SendRequest, Sge, Status, TransportKind, Verb, WorkId,
        soft::{Cursor, Outbox},
    },
};
use std::collections::VecDeque;

/// A send that is sure of its receive completes unacknowledged within so many bytes of the last
/// acknowledgement. The peer's kernel takes that much even while its process is busy.
const UNACKNOWLEDGED_LIMIT: u64 = 64 << 10;
/// An acknowledgement is asked for after so many bytes, so that it comes before that limit.
const ASK_AFTER: u64 = UNACKNOWLEDGED_LIMIT / 2;
const RETRY_FOR_EVER: u8 = 7;

/// The acknowledged position at which a request that the kernel has is complete.
#[derive(Default)]
struct Due(u64);

impl Due {
    /// For a READ or an atomic, until its answer is in.
    const UNANSWERED: Self = Self(u64::MAX);
}

#[derive(Default)]
pub(super) struct Requester {
    queue: SendQueue<Due>,
    reliable: bool,
    rnr_retries: u8,
    max_reads: usize,
    /// How many requests have ever completed, and so the serial number of the oldest.
    retired: u64,
    /// How many of the queue are wholly in frames, and how many of those the kernel has.
    framed: usize,
    handed: usize,
    /// The rest of a request that needs several frames.
    unframed: Progress,
    position: u64,
    acknowledged: u64,
    /// The position up to which an acknowledgement has come or was asked for.
    asked: u64,
    /// The position after the last request that may complete before it is acknowledged.
    sure_until: u64,
    /// Such a request may have completed since the link last asked.
    completed_early: bool,
    credits: u32,
    credits_used: u32,
    fits: u32,
    /// The peer has been told that a request waits for a credit.
    starved: bool,
    /// Requests before this serial number get no more patience.
    refused_before: u64,
    /// The serial numbers of READs and atomics that lack their answer.
    unanswered: VecDeque<u64>,
    /// The rest of the READ that is being answered.
    answer: Progress,
}

#[derive(Default)]
struct Progress {
    cursor: Cursor,
    left: usize,
}

/// What can be done about the next request.
enum Step {
    Wait,
    Frame,
    AskForCredit,
    Drop,
}

fn needs_credit(request: &SendRequest) -> bool {
    match request.verb {
        Verb::Send | Verb::SendTo { .. } => true,
        Verb::Write { .. } => request.flags & SendRequest::IMMEDIATE != 0,
        _ => false,
    }
}

fn needs_answer(request: &SendRequest) -> bool {
    matches!(request.verb, Verb::Read { .. } | Verb::CompareSwap { .. } | Verb::FetchAdd { .. })
}

impl Requester {
    pub fn new(spec: &QueueSpec) -> Self {
        let reliable = spec.transport == TransportKind::ReliableConnected;
        Self {
            reliable,
            rnr_retries: if reliable { spec.rnr_retries } else { 0 },
            max_reads: spec.max_reads.clamp(1, MAX_READS).into(),
            ..Self::default()
        }
    }

    #[inline]
    pub fn post(&mut self, first: WorkId, requests: &[SendRequest], sges: &[Sge]) {
        self.queue.post(first, requests, sges);
    }

    pub fn is_idle(&self) -> bool {
        self.queue.len() == 0
    }

    /// Whether a request that the peer has seen is still to complete.
    pub fn has_begun(&self) -> bool {
        self.framed > 0 || self.unframed.left > 0
    }

    pub fn is_acknowledged(&self) -> bool {
        self.acknowledged == self.position
    }

    #[inline]
    fn step(&self) -> Step {
        let Some(posted) = self.queue.get(self.framed) else { return Step::Wait };
        let request = &posted.request;
        if self.unframed.left > 0 {
            return Step::Frame;
        }
        let most_unanswered = match request.flags & SendRequest::FENCE {
            0 if needs_answer(request) => self.max_reads - 1,
            0 => usize::MAX,
            _ => 0,
        };
        if self.unanswered.len() > most_unanswered {
            Step::Wait
        } else if self.retired + (self.framed as u64) < self.refused_before {
            match (self.reliable, needs_credit(request) && self.credits == self.credits_used) {
                (true, _) => Step::Wait,
                (false, true) => Step::Drop,
                (false, false) => Step::Frame,
            }
        } else if self.credits != self.credits_used || !needs_credit(request) {
            Step::Frame
        } else if self.starved || self.rnr_retries == RETRY_FOR_EVER {
            Step::Wait
        } else {
            Step::AskForCredit
        }
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        !matches!(self.step(), Step::Wait)
    }

    /// Frames as many requests as may go and fit.
    #[inline]
    pub fn write(&mut self, channel: QueuePairNumber, output: &mut Output) {
        while !output.is_full() {
            match self.step() {
                Step::Wait => break,
                Step::Frame => self.frame_next(channel, output),
                Step::Drop => self.framed += 1,
                Step::AskForCredit => {
                    self.starved = true;
                    let frame = Frame::Starved { retries: self.rnr_retries };
                    Header::bare(channel, frame).encode(output.own());
                }
            }
        }
        // Once for the whole batch, as each acknowledgement costs both ends a packet.
        if self.position - self.asked >= ASK_AFTER && self.unframed.left == 0 {
            self.asked = self.position;
            Header::bare(channel, Frame::Ping).encode(output.own());
        }
    }

    #[inline]
    fn frame_next(&mut self, channel: QueuePairNumber, output: &mut Output) {
        let frame = if self.unframed.left > 0 { Frame::More } else { self.begin_next() };
        let Some((_, sges)) = self.queue.get_mut(self.framed) else { return };
        let payload = self.unframed.left.min(MAX_PAYLOAD);
        Header { channel, payload: payload as u32, frame }.encode(output.own());
        // SAFETY: a request completes only after the output is consumed, and stopping detaches it.
        unsafe { output.append(sges, &mut self.unframed.cursor, payload) };
        self.unframed.left -= payload;
        self.framed += usize::from(self.unframed.left == 0);
    }

    #[inline]
    fn begin_next(&mut self) -> Frame {
        let Some((posted, _)) = self.queue.get_mut(self.framed) else { return Frame::Ping };
        let request = &posted.request;
        let len = request.len;
        let immediate = (request.flags & SendRequest::IMMEDIATE != 0).then_some(request.immediate);
        let sure = !self.reliable || (matches!(request.verb, Verb::Send) && len <= self.fits);
        let transfer =
            Transfer { len, immediate, acknowledge: !sure || len as usize > MAX_PAYLOAD };
        let frame = match request.verb {
            Verb::Send | Verb::SendTo { .. } => Frame::Send(transfer),
            Verb::Write { address, key } => Frame::Write(transfer, Place { address, key }),
            Verb::Read { address, key } => Frame::Read { len, place: Place { address, key } },
            Verb::CompareSwap { address, key, expected, new } => {
                Frame::CompareSwap { place: Place { address, key }, expected, new }
            }
            Verb::FetchAdd { address, key, add } => {
                Frame::FetchAdd { place: Place { address, key }, add }
            }
            Verb::Bind(_) | Verb::Invalidate(_) => unreachable!("net makes no memory windows"),
        };
        let carried = if needs_answer(request) { 0 } else { len };
        self.unframed = Progress { cursor: Cursor::default(), left: carried as usize };
        self.position += REQUEST_COST + u64::from(carried);
        if sure {
            self.sure_until = self.position;
        }
        self.credits_used = self.credits_used.wrapping_add(needs_credit(request).into());
        posted.note = if needs_answer(request) {
            self.unanswered.push_back(self.retired + self.framed as u64);
            Due::UNANSWERED
        } else {
            Due(self.position.saturating_sub(if sure { UNACKNOWLEDGED_LIMIT } else { 0 }))
        };
        frame
    }

    /// Notes that the kernel has every frame written so far.
    #[inline]
    pub fn hand_over(&mut self) {
        self.handed = self.framed;
    }

    /// Notes that the peer's kernel has all that was handed over. An empty WRITE asks nothing of
    /// the peer's process, so that is its answer, as a card would give it for a stopped process.
    pub fn on_delivered(&mut self) {
        for index in 0..self.handed {
            if let Some((posted, _)) = self.queue.get_mut(index)
                && matches!(posted.request, SendRequest { verb: Verb::Write { .. }, len: 0, .. })
                && !needs_credit(&posted.request)
            {
                posted.note = Due(0);
            }
        }
    }

    #[inline]
    pub fn take_early_completion(&mut self) -> bool {
        std::mem::take(&mut self.completed_early)
    }

    /// Completes what can be. Returns whether the oldest request left has run out of retries.
    #[inline]
    pub fn retire(&mut self, number: QueuePairNumber, outbox: &mut Outbox) -> bool {
        let acknowledged = self.acknowledged;
        let count = self.queue.retire(self.handed, |due| due.0 <= acknowledged, number, outbox);
        self.completed_early |= count > 0 && acknowledged < self.sure_until;
        self.retired += count as u64;
        self.framed -= count;
        self.handed -= count;
        self.reliable && self.retired + 1 == self.refused_before
    }

    /// Ends the oldest request with `status`, and flushes the rest. No output may point to them.
    pub fn stop(&mut self, status: Status, number: QueuePairNumber, outbox: &mut Outbox) {
        self.queue.fail(status, number, outbox);
        (self.framed, self.handed, self.unframed.left) = (0, 0, 0);
        self.unanswered.clear();
    }

    #[inline]
    pub fn on_status(&mut self, position: u64, credits: u32, fits: u32) -> Result<(), Violation> {
        let withdrawn = credits.wrapping_sub(self.credits) > i32::MAX as u32;
        if position > self.position || position < self.acknowledged || withdrawn {
            return Err(Violation("an acknowledgement or a credit that cannot be"));
        }
        self.asked = self.asked.max(position);
        self.starved &= credits == self.credits;
        (self.acknowledged, self.credits, self.fits) = (position, credits, fits);
        Ok(())
    }

    pub fn on_not_ready(&mut self, credits: u32) {
        if self.starved && credits == self.credits_used {
            self.starved = false;
            let refused = if self.reliable { self.framed + 1 } else { self.queue.len() };
            self.refused_before = self.retired + refused as u64;
        }
    }

    fn oldest_unanswered(&self) -> Option<usize> {
        Some((self.unanswered.front()? - self.retired) as usize)
    }

    /// Checks that the oldest READ has room for `len` more bytes.
    pub fn on_data(&mut self, len: usize) -> Result<(), Violation> {
        let oldest = self.oldest_unanswered().and_then(|index| self.queue.get(index));
        let Some(SendRequest { verb: Verb::Read { .. }, len: total, .. }) =
            oldest.map(|posted| posted.request)
        else {
            return Err(Violation("data that no READ asked for"));
        };
        if self.answer.left == 0 {
            self.answer = Progress { cursor: Cursor::default(), left: total as usize };
        }
        if len > self.answer.left {
            return Err(Violation("more data than a READ asked for"));
        }
        Ok(())
    }

    pub fn answer_sink(&mut self) -> Sink<'_> {
        match self.oldest_unanswered().and_then(|index| self.queue.get_mut(index)) {
            Some((_, sges)) => Sink::Memory { sges, cursor: &mut self.answer.cursor, guard: None },
            None => Sink::Nowhere,
        }
    }

    /// Notes that `len` bytes went into [`Self::answer_sink`].
    pub fn answer_arrived(&mut self, len: usize) {
        self.answer.left -= len;
        if self.answer.left == 0
            && let Some((posted, _)) =
                self.oldest_unanswered().and_then(|at| self.queue.get_mut(at))
        {
            posted.note = Due(0);
            self.unanswered.pop_front();
        }
    }

    pub fn on_value(&mut self, value: u64) -> Result<(), Violation> {
        let oldest = self.oldest_unanswered().and_then(|index| self.queue.get_mut(index));
        let atomic = oldest.filter(|(posted, _)| !matches!(posted.request.verb, Verb::Read { .. }));
        let (_, sges) = atomic.ok_or(Violation("a value that no atomic asked for"))?;
        // SAFETY: the request has not completed, so its memory is the driver's to write.
        unsafe { Cursor::default().scatter(sges, value.to_ne_bytes().as_ptr(), 8) };
        self.answer_arrived(0);
        Ok(())
    }
}
