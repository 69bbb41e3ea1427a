//! InfiniBand's five-bit encodings of a time, each rounded up.

use std::time::Duration;

/// Code `n` is 4.096 µs times 2 to the `n`. Code 0, for ever, is never chosen.
pub(super) fn ack_timeout_code(timeout: Duration) -> u8 {
    (1..31).find(|code| Duration::from_nanos(4096 << code) >= timeout).unwrap_or(31)
}

/// Codes 1 to 31 run from 10 µs to 492 ms, and code 0 is the longest, 655 ms.
pub(super) fn rnr_delay_code(delay: Duration) -> u8 {
    let micros = |code: u8| if code == 1 || code.is_multiple_of(2) { 10 } else { 15 } << (code / 2);
    (1..=31).find(|&code| Duration::from_micros(micros(code)) >= delay).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_round_up_to_the_codes_of_the_specification() {
        for (micros, code) in [(0, 1), (67_108, 14), (67_109, 15), (u64::MAX, 31)] {
            assert_eq!(ack_timeout_code(Duration::from_micros(micros)), code);
        }
        for (micros, code) in
            [(0, 1), (11, 2), (30, 3), (640, 12), (641, 13), (491_520, 31), (491_521, 0)]
        {
            assert_eq!(rnr_delay_code(Duration::from_micros(micros)), code);
        }
    }
}
