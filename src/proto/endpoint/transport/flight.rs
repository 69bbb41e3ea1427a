//! The packets to one peer that it has not acknowledged.

use super::{Time, path::Path};
use std::collections::VecDeque;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    InFlight,
    /// The peer holds it, behind a gap.
    Held,
    Lost,
}

struct Sent<P> {
    payload: P,
    /// Of its latest transmission.
    stamp: Time,
    status: Status,
    resent: bool,
}

/// Oldest first, with no gap in their sequence numbers.
pub struct Flight<P> {
    packets: VecDeque<Sent<P>>,
    in_flight: usize,
    lost: usize,
}

impl<P> Default for Flight<P> {
    fn default() -> Self {
        Self { packets: VecDeque::new(), in_flight: 0, lost: 0 }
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
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    #[inline]
    pub fn has_lost(&self) -> bool {
        self.lost > 0
    }

    #[inline]
    pub fn push(&mut self, payload: P, stamp: Time) {
        self.packets.push_back(Sent { payload, stamp, status: Status::InFlight, resent: false });
        self.in_flight += 1;
    }

    /// The oldest lost packet and its place, which from now on counts as sent at `stamp`.
    pub fn resend(&mut self, stamp: Time) -> Option<(usize, &P)> {
        let place = self.packets.iter().position(|sent| sent.status == Status::Lost)?;
        let sent = &mut self.packets[place];
        (sent.stamp, sent.status, sent.resent) = (stamp, Status::InFlight, true);
        self.lost -= 1;
        self.in_flight += 1;
        Some((place, &sent.payload))
    }

    /// Takes the oldest `count` off.
    #[inline]
    pub fn acknowledge(&mut self, count: usize, mut each: impl FnMut(&P)) {
        for _ in 0..count {
            let Some(sent) = self.packets.front() else { break };
            self.in_flight -= usize::from(sent.status == Status::InFlight);
            self.lost -= usize::from(sent.status == Status::Lost);
            each(&sent.payload);
            self.packets.pop_front();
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
            let status = match sent.status {
                // A peer that held the oldest would have acknowledged it.
                Status::InFlight | Status::Lost if place > 0 && held >> place & 1 == 1 => {
                    Status::Held
                }
                Status::InFlight if sent.stamp < overdue => Status::Lost,
                Status::Held if place == 0 => Status::Lost,
                _ => continue,
            };
            self.in_flight -= usize::from(sent.status == Status::InFlight);
            self.lost -= usize::from(sent.status == Status::Lost);
            if status == Status::Lost {
                self.lost += 1;
                path.note_lost();
            }
            sent.status = status;
            learnt = true;
        }
        learnt
    }

    pub fn payloads(&mut self) -> impl Iterator<Item = &mut P> {
        self.packets.iter_mut().map(|sent| &mut sent.payload)
    }

    pub fn clear(&mut self) {
        self.acknowledge(self.len(), |_| ());
    }
}
