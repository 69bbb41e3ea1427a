//! The packets to one peer that it has not acknowledged.

use super::{Time, path::Path};
use std::collections::VecDeque;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Travelling,
    /// The peer holds it, behind a gap.
    Held,
    Lost,
}

struct Sent<P> {
    payload: P,
    /// Of its latest transmission.
    stamp: Time,
    fate: Fate,
    resent: bool,
}

/// Oldest first, with no gap in their sequence numbers.
pub struct Flight<P> {
    packets: VecDeque<Sent<P>>,
    travelling: usize,
    lost: usize,
}

impl<P> Default for Flight<P> {
    fn default() -> Self {
        Self { packets: VecDeque::new(), travelling: 0, lost: 0 }
    }
}

impl<P> Flight<P> {
    #[inline]
    pub fn len(&self) -> usize {
        self.packets.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// How many are thought to be in the network.
    #[inline]
    pub fn travelling(&self) -> usize {
        self.travelling
    }

    #[inline]
    pub fn has_lost(&self) -> bool {
        self.lost > 0
    }

    #[inline]
    pub fn push(&mut self, payload: P, stamp: Time) {
        self.packets.push_back(Sent { payload, stamp, fate: Fate::Travelling, resent: false });
        self.travelling += 1;
    }

    /// The oldest lost packet and its place, which from now on counts as sent at `stamp`.
    pub fn resend(&mut self, stamp: Time) -> Option<(usize, &P)> {
        let place = self.packets.iter().position(|sent| sent.fate == Fate::Lost)?;
        let sent = &mut self.packets[place];
        (sent.stamp, sent.fate, sent.resent) = (stamp, Fate::Travelling, true);
        self.lost -= 1;
        self.travelling += 1;
        Some((place, &sent.payload))
    }

    /// Takes the oldest `count` off.
    #[inline]
    pub fn acknowledge(&mut self, count: usize, mut each: impl FnMut(P)) {
        for sent in std::iter::from_fn(|| self.packets.pop_front()).take(count) {
            self.travelling -= usize::from(sent.fate == Fate::Travelling);
            self.lost -= usize::from(sent.fate == Fate::Lost);
            each(sent.payload);
        }
    }

    /// Notes which packets the peer has `held`, and takes for lost those that are missing although
    /// a later one, stamped `arrived`, is there. Says whether it learnt anything.
    #[inline]
    pub fn review(&mut self, held: u128, arrived: Time, path: &mut Path) -> bool {
        let suspect = |oldest: &Sent<P>| held != 0 || oldest.resent || oldest.stamp < arrived;
        self.packets.front().is_some_and(suspect) && self.review_each(held, arrived, path)
    }

    fn review_each(&mut self, held: u128, arrived: Time, path: &mut Path) -> bool {
        let overdue = arrived.saturating_sub(path.reorder_margin());
        let mut learnt = false;
        for (place, sent) in self.packets.iter_mut().enumerate() {
            let fate = match sent.fate {
                // A peer that held the oldest would have acknowledged it.
                Fate::Travelling | Fate::Lost if place > 0 && held >> place & 1 == 1 => Fate::Held,
                Fate::Travelling if sent.stamp < overdue => Fate::Lost,
                Fate::Held if place == 0 => Fate::Lost,
                _ => continue,
            };
            self.travelling -= usize::from(sent.fate == Fate::Travelling);
            self.lost -= usize::from(sent.fate == Fate::Lost);
            if fate == Fate::Lost {
                self.lost += 1;
                path.note_lost();
            }
            sent.fate = fate;
            learnt = true;
        }
        learnt
    }

    pub fn clear(&mut self) {
        self.acknowledge(self.len(), drop);
    }
}
