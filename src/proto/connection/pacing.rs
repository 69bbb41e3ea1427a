//! Keeps the frames of a path within the receives that its peer has posted.
//!
//! On iWARP a frame that finds no receive ends the path, and credits cover neither control frames nor
//! a short pool. So each frame says how many receives its sender has posted since the path began. The
//! last receive is kept for a frame that raises that count, or both ends could wait for each other.

use super::limits::{MAX_DEPTH, Violation};

/// Each count is modulo 2¹⁶.
pub(crate) struct Pacing {
    sent: u16,
    /// The receives that the peer has posted.
    limit: u16,
    arrived: u16,
    /// The receives of this end that the peer knows of.
    told: u16,
}

impl Pacing {
    /// The length of the count in a frame.
    pub const LEN: usize = 2;
    /// The receives that each end posts before it connects, and keeps posted.
    pub const LEAST: usize = 4;

    pub fn new() -> Self {
        Self { sent: 0, limit: Self::LEAST as u16, arrived: 0, told: Self::LEAST as u16 }
    }

    /// Of the receives that the peer knows of, those that no frame has used yet.
    fn unused(&self) -> usize {
        self.told.wrapping_sub(self.arrived).into()
    }

    /// `posted` counts this end's receives but for those whose frames have [arrived](Self::on_arrival).
    pub fn may_send(&self, posted: usize) -> bool {
        let kept = u16::from(posted <= self.unused());
        self.limit.wrapping_sub(self.sent) > kept
    }

    /// Whether the peer is so short of receives that telling it is worth a frame.
    pub fn owes_count(&self, posted: usize) -> bool {
        self.unused() * 2 <= posted && posted > 0
    }

    /// Uses up a receive of the peer's, if it has one, and gives the count for that frame.
    pub fn on_send(&mut self, posted: usize) -> Option<u16> {
        (self.sent != self.limit).then(|| {
            self.sent = self.sent.wrapping_add(1);
            self.told = self.arrived.wrapping_add(posted.max(self.unused()) as u16);
            self.told
        })
    }

    pub fn on_arrival(&mut self, count: u16) -> Result<(), Violation> {
        let more = usize::from(count.wrapping_sub(self.limit));
        if self.unused() == 0 || more + usize::from(self.limit.wrapping_sub(self.sent)) > MAX_DEPTH
        {
            return Err(Violation("a frame for no receive, or a wrong count of receives"));
        }
        (self.arrived, self.limit) = (self.arrived.wrapping_add(1), count);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::VecDeque;

    struct End {
        pacing: Pacing,
        posted: usize,
        unsent: usize,
        /// The counts of the frames on their way to it.
        coming: VecDeque<u16>,
    }

    #[test]
    fn under_any_schedule_no_frame_lacks_a_receive_and_all_leave_and_then_it_is_quiet() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ends = [70_000 * (seed as usize % 20 / 19), 300].map(|unsent| End {
                pacing: Pacing::new(),
                posted: Pacing::LEAST,
                unsent,
                coming: VecDeque::new(),
            });
            let wants_to_send = |end: &End| end.unsent > 0 || end.pacing.owes_count(end.posted);
            let can_send = |end: &End| wants_to_send(end) && end.pacing.may_send(end.posted);
            for step in 0.. {
                assert!(step < 2_000_000, "seed {seed} never falls quiet");
                if ends.iter().all(|end| end.coming.is_empty() && !can_send(end)) {
                    break;
                }
                ends.rotate_left(random.usize(..2));
                let [end, peer] = &mut ends;
                if random.bool() && can_send(end) {
                    end.unsent = end.unsent.saturating_sub(1);
                    peer.coming.push_back(end.pacing.on_send(end.posted).unwrap());
                    assert!(peer.coming.len() <= peer.posted, "seed {seed}");
                } else if let Some(count) = end.coming.pop_front() {
                    end.pacing.on_arrival(count).unwrap();
                    let refill = if random.u8(..16) == 0 { random.usize(..24) } else { 0 };
                    end.posted = (end.posted - 1).max(Pacing::LEAST).max(refill);
                }
            }
            assert!(ends.iter().all(|end| end.unsent == 0), "seed {seed} is stuck");
        }
    }

    #[test]
    fn a_count_that_falls_or_a_frame_for_no_receive_is_a_violation() {
        assert!(Pacing::new().on_arrival(3).is_err());
        let mut pacing = Pacing::new();
        (0..Pacing::LEAST).for_each(|_| pacing.on_arrival(4).unwrap());
        assert!(pacing.on_arrival(4).is_err());
    }
}
