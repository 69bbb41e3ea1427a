//! The receives that a channel has promised to its peer.
//!
//! A peer sends only against a credit, so whatever arrives can be taken off the socket at once,
//! and a message that waits for a receive holds up nothing behind it.

use super::frame::Violation;
use crate::fabric::net::receives::{Receives, SharedQueue};
use slab::Slab;

/// Several channels may promise the same receive of a shared queue. What then finds it empty is
/// kept aside: up to so many bytes for a channel, or [`FEWEST_SHARED`] receives if that is more.
const STASH_LIMIT: u32 = 1 << 20;
const FEWEST_SHARED: u32 = 4;
const MOST_SHARED: u32 = 1024;

/// The counts are totals since the channel opened, and wrap.
#[derive(Default)]
pub(super) struct Credits {
    pub granted: u32,
    used: u32,
    smallest: Smallest,
}

/// A lower bound for the receives in a queue, which forgets those that have left it.
#[derive(Default)]
struct Smallest {
    older: u32,
    newer: u32,
    /// Receives that `older` still stands for.
    older_left: usize,
}

impl Credits {
    /// Notes receives, the smallest of that `capacity`, added to `before` others of its own.
    #[inline]
    pub fn note_posted(&mut self, capacity: u32, before: usize) {
        let smallest = &mut self.smallest;
        if before == 0 {
            *smallest = Smallest { older: u32::MAX, newer: u32::MAX, older_left: 0 };
        } else if smallest.older_left == 0 {
            *smallest = Smallest { older: smallest.newer, newer: u32::MAX, older_left: before };
        }
        smallest.newer = smallest.newer.min(capacity);
    }

    /// Notes that a receive of its own has been taken.
    #[inline]
    pub fn note_taken(&mut self) {
        self.smallest.older_left = self.smallest.older_left.saturating_sub(1);
    }

    /// Spends one for a message that has begun to arrive.
    #[inline]
    pub fn spend(&mut self) -> Result<(), Violation> {
        if self.outstanding() == 0 {
            return Err(Violation("a message without a credit"));
        }
        self.used = self.used.wrapping_add(1);
        Ok(())
    }

    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.granted.wrapping_sub(self.used)
    }

    /// How many more could be granted while `held` messages are yet to take their receives.
    #[inline]
    pub fn spare(&self, receives: &Receives, shared: &Slab<SharedQueue>, held: usize) -> u32 {
        let room = match receives {
            Receives::Own(queue) => queue.len(),
            Receives::Shared { key, .. } => {
                let SharedQueue { posted, size, .. } = &shared[*key];
                let share = (STASH_LIMIT / size.max(&1)).clamp(FEWEST_SHARED, MOST_SHARED);
                posted.len().min(share as usize)
            }
        };
        (room.saturating_sub(held) as u32).saturating_sub(self.outstanding())
    }

    /// The least that a granted receive holds.
    #[inline]
    pub fn fits(&self, receives: &Receives, shared: &Slab<SharedQueue>) -> u32 {
        match receives {
            Receives::Own(_) => self.smallest.older.min(self.smallest.newer),
            Receives::Shared { key, .. } => shared[*key].size,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::soft::ReceiveQueue;
    use std::collections::VecDeque;

    #[test]
    fn the_promised_size_never_exceeds_a_posted_receive_and_recovers_from_a_small_one() {
        let (receives, shared) = (Receives::Own(ReceiveQueue::default()), Slab::new());
        let (mut credits, mut posted) = (Credits::default(), VecDeque::new());
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..2000 {
            if posted.len() > 8 || (!posted.is_empty() && random.bool()) {
                posted.pop_front();
                credits.note_taken();
            } else {
                let capacity = if round < 1900 { random.u32(..100) } else { 100 };
                credits.note_posted(capacity, posted.len());
                posted.push_back(capacity);
            }
            assert!(posted.iter().all(|&capacity| capacity >= credits.fits(&receives, &shared)));
        }
        assert_eq!(credits.fits(&receives, &shared), 100);
    }
}
