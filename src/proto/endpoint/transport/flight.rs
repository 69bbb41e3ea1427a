//! The packets to one peer that it has not acknowledged.

use super::{Tail, Time, path::Path};
use std::collections::VecDeque;

pub struct Sent<P> {
    /// A message that was sent by reference lies whole in its last packet, and its others have none.
    pub payload: Option<P>,
    /// Its number among those.
    fragment: Option<u8>,
    /// Of its latest transmission.
    stamp: Time,
    resent: bool,
}

pub struct Flight<P> {
    /// Oldest first, with no gap in their sequence numbers.
    pub packets: VecDeque<Sent<P>>,
    /// A bit for each place whose packet the peer holds behind a gap, and for each that is lost.
    held: u128,
    lost: u128,
}

impl<P> Default for Flight<P> {
    fn default() -> Self {
        Self { packets: VecDeque::new(), held: 0, lost: 0 }
    }
}

impl<P> Flight<P> {
    /// How many are thought to be in the network.
    #[inline]
    pub fn in_flight(&self) -> usize {
        match self.held | self.lost {
            0 => self.packets.len(),
            others => self.packets.len() - others.count_ones() as usize,
        }
    }

    #[inline]
    pub fn has_lost(&self) -> bool {
        self.lost != 0
    }

    #[inline(always)]
    pub fn push(&mut self, payload: P, stamp: Time) {
        self.packets.push_back(Sent {
            payload: Some(payload),
            fragment: None,
            stamp,
            resent: false,
        });
    }

    /// Adds the packets that a message which is sent by reference stands for.
    #[inline]
    pub fn push_referenced(&mut self, message: P, fragments: usize, stamp: Time) {
        let sent = |number| Sent {
            payload: None,
            fragment: (fragments > 1).then_some(number),
            stamp,
            resent: false,
        };
        self.packets.extend((0..fragments as u8 - 1).map(sent));
        self.packets.push_back(Sent { payload: Some(message), ..sent(fragments as u8 - 1) });
    }

    /// The oldest lost packet and its place, which from now on counts as sent at `stamp`.
    pub fn resend(&mut self, stamp: Time) -> Option<(usize, Tail<'_, P>)> {
        let place = self.lost.trailing_zeros() as usize;
        let sent = self.packets.get_mut(place)?;
        (sent.stamp, sent.resent) = (stamp, true);
        self.lost &= !(1 << place);
        let fragment = sent.fragment;
        let payload = self.packets.range(place..).find_map(|sent| sent.payload.as_ref())?;
        Some((
            place,
            fragment.map_or(Tail::Payload(payload), |it| Tail::Fragment(payload, it.into())),
        ))
    }

    /// Takes the oldest `count` off.
    #[inline(always)]
    pub fn acknowledge(&mut self, count: usize, mut each: impl FnMut(&P)) {
        for _ in 0..count {
            let Some(sent) = self.packets.front() else { break };
            sent.payload.iter().for_each(&mut each);
            self.packets.pop_front();
        }
        if self.held | self.lost != 0 {
            self.held = self.held.unbounded_shr(count as u32);
            self.lost = self.lost.unbounded_shr(count as u32);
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
        let before = (self.held, self.lost);
        for (place, sent) in self.packets.iter().enumerate() {
            let bit = 1 << place;
            let was_held = self.held & bit != 0;
            // A peer that held the oldest would have acknowledged it.
            if place > 0 && (was_held || held & bit != 0) {
                (self.held, self.lost) = (self.held | bit, self.lost & !bit);
            } else if self.lost & bit == 0 && (was_held || sent.stamp < overdue) {
                (self.held, self.lost) = (self.held & !bit, self.lost | bit);
                path.note_lost();
            }
        }
        (self.held, self.lost) != before
    }
}
