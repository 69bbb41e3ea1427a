//! The packets from one peer that came ahead of their turn.

use std::collections::VecDeque;

/// Place 0 is that of the next packet expected.
pub struct Reorder<K> {
    places: VecDeque<Option<K>>,
    held: u128,
}

impl<K> Default for Reorder<K> {
    fn default() -> Self {
        Self { places: VecDeque::new(), held: 0 }
    }
}

impl<K> Reorder<K> {
    /// A bit for each place that is taken.
    #[inline]
    pub fn held(&self) -> u128 {
        self.held
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.held.count_ones() as usize
    }

    pub fn has(&self, place: usize) -> bool {
        self.held >> place & 1 == 1
    }

    pub fn insert(&mut self, place: usize, packet: K) {
        self.places.resize_with(self.places.len().max(place + 1), || None);
        self.places[place] = Some(packet);
        self.held |= 1 << place;
    }

    /// Moves on by one place, and gives the packet whose turn it now is.
    #[inline]
    pub fn advance(&mut self) -> Option<K> {
        self.places.pop_front()?;
        self.held = self.held >> 1 & !1;
        self.places.front_mut()?.take()
    }
}
