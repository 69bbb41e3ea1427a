//! The posted receives behind credits: a shared queue's, or one queue pair's own.

use crate::poller::{Engine, RingOwner};

pub(super) struct Stock {
    pub ring: RingOwner,
    /// The most that are ever posted.
    depth: usize,
    /// Kept beyond all credits for control frames, which need none and are never left unread.
    reserve: usize,
    /// Posted ahead of need, so that a credit is seldom kept waiting and reposts go in chains.
    ahead: usize,
    pub promised: usize,
}

impl Stock {
    pub fn new(ring: RingOwner, depth: usize) -> Self {
        let ahead = match ring {
            RingOwner::Shared(_) => (depth / 16).min(8),
            RingOwner::Queue(_) => depth / 16,
        };
        Self { ring, depth, reserve: Self::reserve_of(depth), ahead, promised: 0 }
    }

    pub fn reserve_of(depth: usize) -> usize {
        (depth / 4).clamp(1, 16)
    }

    /// How many of `credits` would have a receive.
    #[inline]
    pub fn can_promise(&self, engine: &Engine, credits: usize) -> usize {
        let (posted, taken) = (engine.receives_posted(self.ring), self.promised + self.reserve);
        // With more connections than the pool has frames for, their credits share the receives.
        let overbooked = taken + credits > self.depth && posted * 2 > self.depth;
        if overbooked { credits } else { credits.min(posted.saturating_sub(taken)) }
    }

    /// Posts what is missing for `credits` more. False means that the pool ran out.
    #[inline(always)]
    pub fn refill(&mut self, engine: &mut Engine, credits: usize) -> bool {
        let needed = self.promised + self.reserve + credits + self.ahead;
        let posted = engine.receives_posted(self.ring);
        posted >= needed.min(self.depth) || self.post(engine, needed, posted)
    }

    #[inline(never)]
    fn post(&mut self, engine: &mut Engine, needed: usize, posted: usize) -> bool {
        let missing = (needed + 2 * self.ahead).min(self.depth) - posted;
        engine.post_receives(self.ring, missing).is_ok_and(|count| count == missing)
    }
}
