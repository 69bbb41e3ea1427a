//! Shares the receive ring among the peers that are sending, with no timer and no list of them.

use super::{MAX_WINDOW, Time};

/// What a sender may use until it hears better: in a new session, and after a rest.
pub const FIRST_CREDIT: u8 = 4;
/// A credit is for use now. After this long, others may have been given its room.
pub const CREDIT_LIFE: Time = 20_000_000;
/// Senders are forgotten after this long even if nobody else sends.
const LONGEST_ROUND: Time = 1_000_000_000;

/// Counts the distinct senders in each round, which is long enough for each to have had a turn.
#[derive(Default)]
pub struct Credits {
    /// The packets that may be on their way here, from all peers together.
    budget: usize,
    /// Packets in reorder buffers.
    pub held: usize,
    round: u16,
    round_began: Time,
    packets: usize,
    senders: usize,
    senders_before: usize,
    share: usize,
}

impl Credits {
    /// A quarter of the ring is left for acks, probes and buffers that wait to be posted again.
    pub fn new(ring_depth: usize) -> Self {
        let budget = (ring_depth - ring_depth / 4).max(1);
        Self { budget, share: budget, round: 1, ..Self::default() }
    }

    /// Counts a packet from the peer that last sent in `round`.
    #[inline]
    pub fn note_packet(&mut self, round: &mut u16, now: Time) {
        self.packets += 1;
        let stale = now.saturating_sub(self.round_began) > LONGEST_ROUND;
        if stale || self.packets > 2 * self.budget.max(self.senders) {
            self.senders_before = if stale { 0 } else { self.senders };
            self.round = self.round.wrapping_add(1);
            (self.round_began, self.packets, self.senders) = (now, 0, 0);
        }
        if std::mem::replace(round, self.round) != self.round {
            self.senders += 1;
            let senders = self.senders.max(self.senders_before);
            self.share = if senders >= self.budget { 1 } else { self.budget / senders };
        }
    }

    /// The credit for a peer of which `held` packets wait behind a gap, and so are out of the ring.
    #[inline]
    pub fn grant(&self, held: usize) -> u8 {
        (self.share + held).min(MAX_WINDOW) as u8
    }
}
