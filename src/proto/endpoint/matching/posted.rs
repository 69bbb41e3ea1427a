use super::{Label, Pattern, chain::Chains};
use slab::Slab;

/// Up to so many receives are searched one by one, which is quicker than hashing.
const FEW: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Searched,
    Indexed,
    /// It takes no message now.
    Retired,
}

pub struct Receive<R> {
    pub state: R,
    pub pattern: Pattern,
    order: u64,
    place: Place,
}

/// Receives, each with its state `R`.
pub struct Posted<R> {
    /// Only one that is retired may be removed.
    pub all: Slab<Receive<R>>,
    /// Those with a mask, and the first few others.
    searched: Chains<()>,
    searched_len: usize,
    indexed: Chains<(u64, Option<u32>)>,
    next_order: u64,
}

impl<R> Default for Posted<R> {
    fn default() -> Self {
        let (all, searched, indexed) = Default::default();
        Self { all, searched, searched_len: 0, indexed, next_order: 0 }
    }
}

impl<R> Posted<R> {
    /// Adds a receive that takes no message until it is posted, and gives its key.
    #[inline]
    pub fn insert(&mut self, pattern: Pattern, state: R) -> usize {
        self.all.insert(Receive { state, pattern, order: 0, place: Place::Retired })
    }

    /// Has a retired receive wait for a message, behind all that do.
    #[inline(always)]
    pub fn post(&mut self, key: usize) {
        let Receive { pattern, order, place, .. } = &mut self.all[key];
        self.next_order += 1;
        *order = self.next_order;
        if pattern.is_exact() && self.searched_len >= FEW {
            *place = Place::Indexed;
            self.indexed.insert((pattern.tag, pattern.source), key, None);
        } else {
            (*place, self.searched_len) = (Place::Searched, self.searched_len + 1);
            self.searched.insert((), key, None);
        }
    }

    /// The receive that was posted first among those that take such a message.
    #[inline(always)]
    pub fn find(&self, label: Label) -> Option<usize> {
        let searched = self.searched.iter(()).find(|&key| self.all[key].pattern.matches(label));
        if self.all.len() == self.searched_len {
            searched
        } else {
            self.find_indexed(label, searched)
        }
    }

    fn find_indexed(&self, label: Label, searched: Option<usize>) -> Option<usize> {
        let indexed = |source| self.indexed.first((label.tag, source));
        let found = [searched, indexed(None), indexed(Some(label.source))];
        found.into_iter().flatten().min_by_key(|&key| self.all[key].order)
    }

    /// Has a receive take no further message, and says whether it was waiting for one.
    #[inline(always)]
    pub fn retire(&mut self, key: usize) -> bool {
        let Receive { pattern, place, .. } = &mut self.all[key];
        match std::mem::replace(place, Place::Retired) {
            Place::Searched => {
                self.searched.remove((), key);
                self.searched_len -= 1;
            }
            Place::Indexed => self.indexed.remove((pattern.tag, pattern.source), key),
            Place::Retired => return false,
        }
        true
    }

    /// The keys of the receives that still wait, and whose pattern is `wanted`.
    pub fn waiting(&self, wanted: impl Fn(&Pattern) -> bool) -> Vec<usize> {
        let waits = |it: &Receive<R>| it.place != Place::Retired && wanted(&it.pattern);
        self.all.iter().filter(|(_, receive)| waits(receive)).map(|(key, _)| key).collect()
    }
}
