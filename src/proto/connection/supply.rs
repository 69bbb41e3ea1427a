//! How many receives must be posted, so that every credit has one.

/// The rules for a ring of receives: a shared queue's, or one queue pair's own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Supply {
    /// The most that are ever posted.
    depth: usize,
    /// Kept beyond all credits for control frames, which need none and are never left unread.
    reserve: usize,
    /// Posted ahead of need, so that a credit is seldom kept waiting and refills go in chains.
    ahead: usize,
}

/// A ring's receives now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Level {
    pub posted: usize,
    /// The credits that are out.
    pub promised: usize,
}

impl Supply {
    pub fn new(depth: usize) -> Self {
        Self { depth, reserve: (depth / 4).clamp(1, 16), ahead: (depth / 16).min(8) }
    }

    /// The most credits that the ring can back.
    pub fn capacity(&self) -> usize {
        self.depth - self.reserve
    }

    /// Whether so few are posted that a frame's buffer must go straight back into the ring.
    #[inline]
    pub fn is_low(&self, posted: usize) -> bool {
        posted < self.reserve
    }

    /// How many of `credits` would have a receive.
    #[inline]
    pub fn can_promise(&self, Level { posted, promised }: Level, credits: usize) -> usize {
        let taken = promised + self.reserve;
        if posted >= taken + credits {
            return credits;
        }
        // With more connections than the pool has frames for, their credits share the receives.
        let overbooked = taken + credits > self.depth && posted * 2 > self.depth;
        if overbooked { credits } else { posted.saturating_sub(taken) }
    }

    /// How many receives to post before granting `credits` more, if any.
    #[inline]
    pub fn shortfall(&self, Level { posted, promised }: Level, credits: usize) -> Option<usize> {
        let needed = promised + self.reserve + credits + self.ahead;
        (posted < needed.min(self.depth))
            .then(|| (needed + 3 * self.ahead).min(self.depth) - posted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refill_backs_all_the_credits_that_it_was_for() {
        for supply in [3, 24, 192, 4096].map(Supply::new) {
            for (promised, credits) in (0..supply.capacity()).map(|out| (out, 1 + out % 7)) {
                let posted = supply.shortfall(Level { posted: 0, promised }, credits).unwrap();
                assert!(posted <= supply.depth);
                assert_eq!(supply.can_promise(Level { posted, promised }, credits), credits);
                assert_eq!(supply.can_promise(Level { posted: 0, promised }, credits), 0);
            }
        }
    }
}
