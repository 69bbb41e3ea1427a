//! The random choices of a soak: sizes, counts, and when to give up on a future.

use super::tally::Tally;
use crate::control::yield_now;
use futures_util::future::poll_immediate;
use std::{pin::pin, sync::atomic::Ordering::Relaxed};

pub const LARGEST: usize = 4 << 20;

pub struct Choices<'a> {
    pub random: fastrand::Rng,
    pub tally: &'a Tally,
}

impl Choices<'_> {
    pub fn fork(&mut self) -> Self {
        Self { random: self.random.fork(), tally: self.tally }
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    /// The number of messages in a session: as often a few as hundreds.
    pub fn count(&mut self) -> u64 {
        let most = 1 << self.random.u32(..10);
        self.random.u64(1..=most)
    }

    /// Awaits `future`, or now and then drops it after a few polls.
    pub async fn may_cancel<F: Future>(&mut self, future: F) -> Option<F::Output> {
        if !self.one_in(4) {
            return Some(future.await);
        }
        let mut future = pin!(future);
        for _ in 0..self.random.u32(..5) {
            if let Some(output) = poll_immediate(&mut future).await {
                return Some(output);
            }
            // What it waits for may come meanwhile, and is then cancelled with it.
            yield_now().await;
        }
        self.tally.cancelled.fetch_add(1, Relaxed);
        None
    }
}

/// A size up to `largest`. Most are small, and many lie near a power of two, as thresholds do.
pub fn size(random: &mut fastrand::Rng, largest: usize) -> usize {
    let most: usize = match random.u8(..100) {
        ..60 => 256,
        60..90 => 16 << 10,
        90..99 => 256 << 10,
        99.. => LARGEST,
    };
    let near_a_power = ((most >> random.u32(..5)) + 8).saturating_sub(random.usize(..64));
    if random.bool() { near_a_power } else { random.usize(..=most) }.min(largest)
}
