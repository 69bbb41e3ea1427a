//! Tells a lone message, which leaves at once, from one of a burst, which is packed.

use std::time::{Duration, Instant};

/// So many messages of a burst go alone, so that a header and a body do not wait for a turn.
const ALONE: u8 = 2;
/// A message that follows the last within this time belongs to its burst.
const GAP: Duration = Duration::from_micros(10);

/// On TCP, where a write costs as much as hundreds of packed messages, so does one that follows a long
/// burst within this time.
const STREAM_GAP: Duration = Duration::from_micros(200);

/// A burst ends with a pause, or when the poller turns: the sender has then waited for something.
pub(in crate::connection) struct Burst {
    turn: u32,
    sent: u8,
    last: Instant,
    /// The messages that the session had taken when the burst began.
    first: u64,
}

impl Burst {
    pub fn new() -> Self {
        Self { turn: 0, sent: 0, last: Instant::now(), first: 0 }
    }

    /// Counts a message that has none ahead of it, and says whether it goes alone.
    #[inline]
    pub fn is_alone(&mut self, turn: u32) -> bool {
        if self.turn != turn {
            (self.turn, self.sent) = (turn, 1);
            return true;
        }
        self.is_alone_by_the_clock()
    }

    /// Likewise on TCP, for the message that follows so many `messages`.
    pub fn is_alone_on_stream(&mut self, turn: u32, messages: u64) -> bool {
        if self.turn == turn {
            return self.is_alone_by_the_clock();
        }
        let was_long = messages - std::mem::replace(&mut self.first, messages) > ALONE.into();
        let goes_on = was_long && self.last.elapsed() < STREAM_GAP;
        (self.turn, self.sent) = (turn, if goes_on { ALONE } else { 1 });
        self.resume();
        !goes_on
    }

    /// A doorbell or a poll may be a slow system call, which is no pause of the sender's.
    #[inline]
    pub fn resume(&mut self) {
        if self.sent >= ALONE {
            self.last = Instant::now();
        }
    }

    #[inline(never)]
    fn is_alone_by_the_clock(&mut self) -> bool {
        let now = Instant::now();
        let is_alone = self.sent < ALONE || now - self.last > GAP;
        (self.sent, self.last) = (self.sent.saturating_add(1), now);
        is_alone
    }
}
