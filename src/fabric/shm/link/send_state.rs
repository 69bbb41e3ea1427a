//! A link's sends: those that wait, those in the ring, and the peer's credit.

use super::{
    super::{
        backlog::{Backlog, Successes},
        record::{Credit, SMALL, precedes},
        ring::{ACCEPTED, CREDIT, Fault, Words},
    },
    Halves, LinkError,
    progress::Progress,
};
use crate::{
    address::QueuePairNumber,
    fabric::{Status, WorkId, soft::Outbox},
};
use std::{
    collections::VecDeque,
    sync::atomic::Ordering::{Acquire, Relaxed},
    time::{Duration, Instant},
};

pub(super) const RETRY_FOR_EVER: u8 = 7;

/// A message that is in the ring, and not yet sure to be received.
pub(super) struct Unacknowledged {
    pub id: WorkId,
    /// The bytes that its receive must hold; 0 if a credit has vouched for that already.
    pub len: u32,
    pub flags: u8,
}

#[derive(Default)]
pub(super) struct SendState {
    pub reliable: bool,
    pub backlog: Backlog,
    pub progress: Progress,
    pub unacknowledged: VecDeque<Unacknowledged>,
    pub successes: Successes,
    /// How many messages have completed. Those in `unacknowledged` come next.
    pub completed: u32,
    pub credit: Credit,
    rnr_retries: u8,
    pub rnr_delay: Duration,
    /// The message that has no receive, and when its retries run out.
    not_ready: Option<(u32, Instant)>,
}

impl SendState {
    pub fn new(reliable: bool, rnr_retries: u8) -> Self {
        Self { reliable, rnr_retries, ..Self::default() }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.unacknowledged.is_empty()
    }

    #[inline]
    pub fn written(&self) -> u32 {
        self.completed.wrapping_add(self.unacknowledged.len() as u32)
    }

    #[inline]
    pub fn refresh_credit(&mut self, halves: &Halves) {
        let word = match self.reliable {
            true => halves.other.load(CREDIT, Relaxed),
            false => Credit { posted: 0, size: SMALL as u32 }.encode() | Credit::UNLIMITED,
        };
        self.credit = Credit::decode(word, self.completed);
    }

    /// Completes the messages that have been received or are sure to be. All are published.
    pub fn retire(&mut self, halves: &Halves, alive: bool) -> Result<bool, Fault> {
        let (before, written) = (self.completed, self.written());
        // An open peer delivers what is in its ring before it closes.
        let open = alive && halves.peer_is_open();
        let (mut refreshed, mut accepted) = (false, None);
        while let Some(&Unacknowledged { id, len, flags }) = self.unacknowledged.front() {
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
            self.unacknowledged.pop_front();
            self.completed = self.completed.wrapping_add(1);
        }
        // Large messages never refresh the credit, which 2^31 of them would make look ample.
        if !precedes(self.completed, self.credit.posted) {
            self.credit.posted = self.completed;
        }
        Ok(self.completed != before)
    }

    /// Ends the oldest request, if there is one, with an error.
    pub fn fail(
        &mut self,
        status: Status,
        number: QueuePairNumber,
        outbox: &mut Outbox,
    ) -> Result<(), LinkError> {
        self.successes.report_all(number, outbox);
        let Some(id) = self
            .unacknowledged
            .pop_front()
            .map(|message| message.id)
            .or_else(|| self.backlog.pop())
        else {
            return Ok(());
        };
        outbox.end(number, id, status);
        Err(LinkError::RequestFailed)
    }

    /// Ends every request as flushed, and returns how many messages had completed.
    pub fn flush(&mut self, number: QueuePairNumber, outbox: &mut Outbox) -> u32 {
        self.successes.report_all(number, outbox);
        self.unacknowledged
            .drain(..)
            .for_each(|message| outbox.end(number, message.id, Status::FLUSHED));
        self.backlog.flush(number, outbox);
        self.completed
    }

    /// When the oldest message will have been without a receive for too long, if it has none.
    pub fn retries_end(&mut self, halves: &Halves) -> Option<Instant> {
        let waits = !self.unacknowledged.is_empty() || self.progress.begun;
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
        let [own, other] = [(); 2]
            .map(|()| Segment::create("test", HALF_LEN, Sharing::ReadOnly).unwrap().0.sized());
        let halves = Halves { own, other, writer: Writer::default(), slot: None, populate_at: 0 };
        let mut sending = SendState::new(true, RETRY_FOR_EVER);
        sending.credit = Credit { posted: 1, size: 64 };
        for sent in [1 << 30, 2 << 30, 3 << 30] {
            sending.completed = sent - 1;
            sending.unacknowledged.push_back(Unacknowledged {
                id: WorkId(0),
                len: 1 << 20,
                flags: 0,
            });
            halves.other.store(ACCEPTED, sent.into(), Relaxed);
            assert_eq!(sending.retire(&halves, true), Ok(true));
            assert_eq!(sending.credit.left(sent), 0);
        }
    }
}
