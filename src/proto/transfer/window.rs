//! How many bytes one way to the peer may have in flight.

use std::{ops::RangeInclusive, time::Duration};

/// The queue that a window may build up. Other traffic waits about this long behind a transfer.
const DELAY: Duration = Duration::from_millis(1);

/// It grows while slices come back soon, and shrinks when they queue. So it follows the way's measured
/// speed, and of several rails each gets the share that it can carry.
pub(crate) struct Window {
    size: usize,
    bounds: RangeInclusive<usize>,
    in_flight: usize,
    /// The shortest time that a slice has taken.
    fastest: Duration,
}

impl Window {
    pub fn new(bounds: RangeInclusive<usize>) -> Self {
        Self { size: *bounds.start(), bounds, in_flight: 0, fastest: Duration::MAX }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.in_flight < self.size
    }

    /// How much of it is in use, in 1,024ths.
    #[inline]
    pub fn load(&self) -> usize {
        self.in_flight * 1024 / self.size
    }

    /// The length of a slice, so that some are still in flight when one comes back.
    #[inline]
    pub fn slice_len(&self) -> usize {
        self.size / 4
    }

    #[inline]
    pub fn on_send(&mut self, len: usize) {
        self.in_flight += len;
    }

    #[inline]
    pub fn on_delivery(&mut self, len: usize, took: Duration) {
        let was_in_use = 2 * self.in_flight >= self.size;
        (self.in_flight, self.fastest) = (self.in_flight - len, self.fastest.min(took));
        if took > 2 * self.fastest + DELAY {
            self.size = self.size.saturating_sub(len / 4).max(*self.bounds.start());
        } else if was_in_use {
            self.size = (self.size + len / 2).min(*self.bounds.end());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::VecDeque;

    /// The share of a link's rate that a window reaches, and the longest wait in its queue at the end.
    fn settle(bytes_a_second: f64, round_trip: f64) -> (f64, f64) {
        let mut window = Window::new(64 << 10..=64 << 20);
        let (mut flights, mut now, mut link_free) = (VecDeque::new(), 0.0, 0.0_f64);
        let (mut start, mut delivered, mut longest) = (0.0, 0, 0.0_f64);
        for step in 0..4000 {
            while window.has_room() {
                let len = window.slice_len().min(256 << 10);
                longest = longest.max(link_free - now);
                link_free = link_free.max(now) + len as f64 / bytes_a_second;
                flights.push_back((len, now, link_free + round_trip));
                window.on_send(len);
            }
            let (len, sent, back) = flights.pop_front().unwrap();
            (now, delivered) = (back, delivered + len);
            window.on_delivery(len, Duration::from_secs_f64(back - sent));
            if step == 2000 {
                (start, delivered, longest) = (now, 0, 0.0);
            }
        }
        (delivered as f64 / (now - start) / bytes_a_second, longest)
    }

    #[test]
    fn it_fills_slow_fast_and_long_links_and_keeps_their_queues_short() {
        for (rate, round_trip) in [(125e6, 1e-4), (12e9, 5e-6), (1e9, 5e-3)] {
            let (share, wait) = settle(rate, round_trip);
            assert!(share > 0.95 && wait < 2e-3 + 2.0 * round_trip, "{rate}: {share}, {wait}");
        }
    }
}
