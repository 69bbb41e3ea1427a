use std::time::Duration;

/// How a deadline for noticing a lost peer is spent.
///
/// Only the transport can tell a lost peer from a busy one, and only while something is outstanding.
/// So a quiet connection sends something within two intervals.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Liveness {
    pub interval: Duration,
    /// The peer is lost when nothing has reached it for `silence`, and it has owed an answer for `grace`.
    pub silence: Duration,
    pub grace: Duration,
}

impl Liveness {
    /// A queue pair that fails is replaced, so it may give up soon, and a lost packet costs little.
    pub const ACK_TIMEOUT: Duration = Duration::from_micros(4000);
    pub const RETRIES: u8 = 7;
    /// A card's path is looked at so often at least, so that an idle connection leaves a dead one within 2 s.
    pub const CARD_INTERVAL: Duration = Duration::from_millis(800);

    pub fn within(deadline: Duration) -> Self {
        // Each of the two is noticed up to an interval late, and begins up to two late.
        Self { interval: deadline / 8, silence: deadline * 2 / 3, grace: deadline / 4 }
    }

    /// The looks after which a card's path that has no timeout of its own is given up.
    pub fn most_unanswered(&self) -> u32 {
        (self.grace.as_nanos() / self.interval.min(Self::CARD_INTERVAL).as_nanos()) as u32
    }
}
