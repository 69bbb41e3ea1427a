//! What is known about the way to a peer: its round trip, its room and how much it reorders.

use super::{MAX_WINDOW, Time};

const FIRST_PROBE_DELAY: Time = 10_000_000;
/// A probe is an empty packet, so an early one costs little.
pub const LEAST_PROBE_DELAY: Time = 1_000_000;
/// The window is counted in these parts of a packet.
const PACKET: u32 = 1 << 16;
const FIRST_WINDOW: u32 = 16 * PACKET;
const LEAST_WINDOW: u32 = 2 * PACKET;
/// The patience with an overtaken packet is counted in these parts of a round trip.
const ROUND_TRIP: u8 = 128;

#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// Smoothed, in nanoseconds; 0 before the first sample.
    round_trip: u32,
    deviation: u32,
    window: u32,
    patience: u8,
    has_lost: bool,
}

impl Default for Path {
    fn default() -> Self {
        Self { round_trip: 0, deviation: 0, window: FIRST_WINDOW, patience: 0, has_lost: false }
    }
}

impl Path {
    #[inline]
    pub fn sample(&mut self, round_trip: Time) {
        let sample = round_trip.clamp(1, 1 << 30) as u32;
        if self.round_trip == 0 {
            (self.round_trip, self.deviation) = (sample, sample / 2);
        } else {
            self.deviation =
                self.deviation - self.deviation / 4 + self.round_trip.abs_diff(sample) / 4;
            self.round_trip = self.round_trip - self.round_trip / 8 + sample / 8;
        }
    }

    /// How long an answer may take before the peer is asked for one.
    #[inline]
    pub fn probe_delay(&self) -> Time {
        match Time::from(self.round_trip) {
            0 => FIRST_PROBE_DELAY,
            round_trip => (round_trip + 4 * Time::from(self.deviation)).max(LEAST_PROBE_DELAY),
        }
    }

    /// How much later than a missing packet another must have left, for its arrival to prove a loss.
    #[inline]
    pub fn reorder_margin(&self) -> Time {
        Time::from(self.round_trip) * Time::from(self.patience) / Time::from(ROUND_TRIP)
    }

    /// The congestion window, in packets.
    #[inline]
    pub fn window(&self) -> usize {
        (self.window / PACKET) as usize
    }

    /// The window doubles each round trip until the first loss, and then gains one packet in each.
    #[inline]
    pub fn note_arrived(&mut self, packets: usize) {
        let most = MAX_WINDOW as u32 * PACKET;
        if self.window < most {
            let step = if self.has_lost { PACKET / (self.window / PACKET) } else { PACKET };
            self.window = (self.window + step * packets as u32).min(most);
        }
    }

    /// Each loss costs two packets, so the window falls in proportion to the share that is lost:
    /// congestion closes it within a round trip, while a random loss in a hundred leaves 50.
    pub fn note_lost(&mut self) {
        self.has_lost = true;
        self.window = self.window.saturating_sub(2 * PACKET).max(LEAST_WINDOW);
        self.patience = self.patience.saturating_sub(1);
    }

    /// A packet that was taken for lost had only been overtaken.
    pub fn note_reordering(&mut self) {
        self.patience = (self.patience + ROUND_TRIP / 4).min(ROUND_TRIP);
    }
}
