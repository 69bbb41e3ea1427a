//! When to look for the answer to a lone message.
//!
//! A look at the peer's ring takes a cache line from the peer, which must fetch it back before it can
//! write there. So the first look waits for about as long as answers have lately taken. The line then
//! crosses between the cores once, not twice.

/// The turns of an empty loop in one step of the pause: 2 to 3 ns.
const STEP: u32 = 8;
const MOST_STEPS: u32 = 200;
/// An answer that takes more looks is too slow for any pause.
const MOST_LOOKS: u32 = 32;

#[derive(Default)]
pub(super) struct Backoff {
    steps: u32,
    /// The looks since a message was sent, until something arrives.
    looks: Option<u32>,
}

impl Backoff {
    #[inline]
    pub fn on_send(&mut self) {
        if self.looks.replace(0).is_some() {
            self.steps /= 2;
        }
    }

    #[inline]
    pub fn awaits_answer(&self) -> bool {
        self.looks.is_some()
    }

    /// Comes before each look.
    #[inline]
    pub fn pause(&mut self) {
        if let Some(looks) = &mut self.looks {
            if *looks == 0 {
                (0..self.steps * STEP).for_each(|_| std::hint::black_box(()));
            }
            *looks = looks.saturating_add(1);
        }
    }

    /// Being early costs more than being a little late, so a third of the first looks are early.
    #[inline]
    pub fn on_arrival(&mut self) {
        self.steps = match self.looks.take() {
            None => return,
            Some(..=1) => self.steps.saturating_sub(1),
            Some(..=MOST_LOOKS) => MOST_STEPS.min(self.steps + 2),
            Some(_) => self.steps / 2,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause after many answers that each take `steps`, where a look takes four.
    fn after_answers(backoff: &mut Backoff, steps: u32) -> u32 {
        for _ in 0..500 {
            backoff.on_send();
            let vain_looks = steps.saturating_sub(backoff.steps).div_ceil(4);
            (0..=vain_looks).for_each(|_| backoff.pause());
            backoff.on_arrival();
        }
        backoff.steps
    }

    #[test]
    fn the_pause_follows_quick_answers_and_ends_with_slow_ones_or_none() {
        let backoff = &mut Backoff::default();
        assert!(after_answers(backoff, 100).abs_diff(100) <= 2);
        assert!(after_answers(backoff, 30).abs_diff(30) <= 2);
        assert_eq!(after_answers(backoff, 1000), 0);
        assert!(after_answers(backoff, 100) > 0);
        (0..10).for_each(|_| backoff.on_send());
        assert_eq!(backoff.steps, 0);
    }
}
