use std::time::Duration;

/// How a deadline for noticing a lost peer is spent.
///
/// Only the transport can tell a lost peer from a busy one, and only while a request is outstanding.
/// So a quiet connection sends one within two intervals, and the transport gives it eight tries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Liveness {
    pub interval: Duration,
    pub ack_timeout: Duration,
}

impl Liveness {
    pub const RETRIES: u8 = 7;

    pub fn within(deadline: Duration) -> Self {
        // A card rounds up to 4.096 µs times a power of two, so round down to one here. The tries
        // take half of the deadline at most, as a card's timer may run late.
        let steps = (deadline.as_nanos() / 16 / 4096).max(1);
        Self { interval: deadline / 8, ack_timeout: Duration::from_nanos(4096 << steps.ilog2()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_and_all_retries_fit_the_deadline_and_outlast_a_quarter_of_it() {
        for deadline in (2..3600).map(Duration::from_secs) {
            let Liveness { interval, ack_timeout } = Liveness::within(deadline);
            let tries = ack_timeout * (u32::from(Liveness::RETRIES) + 1);
            assert!(2 * interval + tries <= deadline * 3 / 4 && tries > deadline / 4);
        }
    }
}
