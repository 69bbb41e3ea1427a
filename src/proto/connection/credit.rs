//! The receiver's side of flow control. A credit is the promise of one posted receive, or on TCP of room
//! for as many bytes.
//!
//! Every connection may have one frame promised or unread, whatever the others do. For more it
//! borrows from a budget that all connections of a poller share.

use super::limits::{MAX_DEPTH, Violation};

pub(super) const NO_CREDIT: Violation = Violation("a frame without a credit");

/// What a connection gets for merely being in use, before its reader has shown any speed.
const EAGER_SIZE: usize = 8;

/// The frames that a poller's connections may borrow.
#[derive(Debug)]
pub(crate) struct Budget {
    total: usize,
    lent: usize,
    borrowers: usize,
    /// The credits that all windows have granted, and not yet seen used.
    promised: usize,
    /// The size to which a window shrinks as it is read, so that the others get theirs.
    fair_size: usize,
}

impl Budget {
    pub fn new(total: usize) -> Self {
        Self { total, lent: 0, borrowers: 0, promised: 0, fair_size: 1 + total }
    }

    #[inline]
    pub fn promised(&self) -> usize {
        self.promised
    }

    fn count_borrower(&mut self, before: bool, now: bool) {
        if before != now {
            self.borrowers = self.borrowers + usize::from(now) - usize::from(before);
            self.fair_size = 1 + self.total / self.borrowers.max(1);
        }
    }
}

/// The frames that one connection may have promised or unread.
#[derive(Debug)]
pub(crate) struct Window {
    size: usize,
    wish: usize,
    depth: usize,
    /// Granted, and not yet seen to be used.
    promised: usize,
    unread: usize,
}

impl Window {
    /// It has borrowed nothing, and so belongs to no budget yet.
    pub fn new() -> Self {
        Self { size: 1, wish: 1, depth: 1, promised: 0, unread: 0 }
    }

    /// Voids its credits, and gives back what it has borrowed. Then it must [join](Self::join) a budget.
    pub fn leave(&mut self, budget: &mut Budget) {
        self.close(budget);
        budget.lent -= self.size - 1;
    }

    /// Starts anew on a path, with its unread frames. One that `is_wide` has its whole depth at once.
    pub fn join(&mut self, depth: usize, is_wide: bool, budget: &mut Budget) {
        (self.depth, self.size) = (depth, self.unread.max(1));
        budget.lent += self.size - 1;
        if is_wide { self.set_wish(depth, budget) } else { self.stir(budget) }
    }

    /// The credits that may be granted now.
    #[inline]
    pub fn due(&self) -> usize {
        self.size - self.promised - self.unread
    }

    /// Whether they are worth a frame of their own.
    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.due() * 2 >= self.size
    }

    pub fn promised(&self) -> usize {
        self.promised
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.unread
    }

    #[inline]
    pub fn grant(&mut self, credits: usize, budget: &mut Budget) {
        debug_assert!(credits <= self.due());
        budget.promised += credits;
        self.promised += credits;
    }

    /// Credits needed a frame of their own, so the sender may be held back: the window doubles.
    pub fn widen(&mut self, budget: &mut Budget) {
        self.set_wish((self.wish * 2).min(self.depth), budget);
    }

    #[inline(always)]
    pub fn on_arrival(&mut self, credits: usize, budget: &mut Budget) -> Result<(), Violation> {
        self.promised = self.promised.checked_sub(credits).ok_or(NO_CREDIT)?;
        self.unread += credits;
        budget.promised -= credits;
        if self.wish == 1 {
            self.stir(budget);
        }
        Ok(())
    }

    #[inline]
    pub fn on_read(&mut self, credits: usize, budget: &mut Budget) {
        self.unread -= credits;
        if self.size != self.wish.min(budget.fair_size) {
            self.fit(budget);
        }
    }

    /// Frames that cannot be read yet fill it, so one more credit is due, whatever the budget says.
    pub fn stretch(&mut self, budget: &mut Budget) {
        if self.size == self.unread && self.size <= MAX_DEPTH {
            (self.size, budget.lent) = (self.size + 1, budget.lent + 1);
        }
    }

    /// The sender is idle, and gave `credits` back.
    pub fn on_return(&mut self, credits: usize, budget: &mut Budget) -> Result<(), Violation> {
        let left = self.promised.checked_sub(credits);
        self.promised = left.ok_or(Violation("back credits that it did not have"))?;
        budget.promised -= credits;
        self.set_wish(1, budget);
        Ok(())
    }

    /// No more frames will be kept, so its credits are void.
    pub fn close(&mut self, budget: &mut Budget) {
        budget.promised -= std::mem::take(&mut self.promised);
        self.set_wish(1, budget);
    }

    /// Half of the budget is kept from connections whose readers may never read.
    fn stir(&mut self, budget: &mut Budget) {
        if (budget.lent + EAGER_SIZE) * 2 <= budget.total {
            self.set_wish(EAGER_SIZE.min(self.depth), budget);
        }
    }

    fn set_wish(&mut self, wish: usize, budget: &mut Budget) {
        budget.count_borrower(self.wish > 1, wish > 1);
        self.wish = wish;
        self.fit(budget);
    }

    fn fit(&mut self, budget: &mut Budget) {
        let most = (self.size + budget.total).saturating_sub(budget.lent).max(1);
        let size = self.wish.min(budget.fair_size).min(most).max(self.promised + self.unread);
        budget.lent = budget.lent + size - self.size;
        self.size = size;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(depth: usize, budget: &mut Budget) -> Window {
        let mut window = Window::new();
        window.join(depth, false, budget);
        window
    }

    /// Grants as a connection does when it has no data to put credits on.
    fn grant_if_urgent(window: &mut Window, budget: &mut Budget) {
        if window.is_urgent() {
            window.grant(window.due(), budget);
        }
        assert!(budget.lent <= budget.total && window.size <= window.depth);
    }

    fn read(window: &mut Window, budget: &mut Budget) {
        window.on_read(1, budget);
        if window.is_urgent() {
            window.widen(budget);
        }
    }

    #[test]
    fn under_any_schedule_the_budget_holds_and_a_drained_connection_has_a_credit() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut budget = Budget::new(random.usize(..200));
            let mut windows: Vec<_> =
                (0..20).map(|_| joined(random.usize(1..100), &mut budget)).collect();
            for _ in 0..5000 {
                let window = &mut windows[random.usize(..20)];
                match random.usize(..40) {
                    0 if window.promised > 1 => {
                        window.on_return(window.promised - 1, &mut budget).unwrap();
                    }
                    1..20 if window.promised > 0 => window.on_arrival(1, &mut budget).unwrap(),
                    20.. if window.unread > 0 => read(window, &mut budget),
                    _ => {}
                }
                grant_if_urgent(window, &mut budget);
                assert!(window.promised + window.unread > 0, "seed {seed}");
            }
            for window in &mut windows {
                window.close(&mut budget);
                (0..window.unread).for_each(|_| window.on_read(1, &mut budget));
            }
            assert_eq!((budget.lent, budget.borrowers), (0, 0));
        }
    }

    #[test]
    fn a_latecomer_gets_its_share_from_a_connection_that_had_it_all() {
        let mut budget = Budget::new(60);
        let mut windows = vec![joined(1000, &mut budget)];
        for expected in [61, 31] {
            for _ in 0..500 {
                for window in &mut windows {
                    grant_if_urgent(window, &mut budget);
                    window.on_arrival(1, &mut budget).unwrap();
                    read(window, &mut budget);
                }
            }
            assert!(windows.iter().all(|window| window.size == expected), "{windows:?}");
            windows.push(joined(1000, &mut budget));
        }
    }

    #[test]
    fn a_frame_or_a_return_without_a_credit_is_a_violation() {
        let mut budget = Budget::new(0);
        let mut window = joined(8, &mut budget);
        assert!(window.on_arrival(1, &mut budget).is_err());
        window.grant(1, &mut budget);
        assert!(window.on_return(2, &mut budget).is_err());
    }
}
