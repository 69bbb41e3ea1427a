//! Doubly linked lists of a slab's keys, so that an entry leaves its list in constant time.

use std::{collections::hash_map::Entry, hash::Hash};

#[derive(Clone, Copy, Default)]
struct Links {
    previous: u32,
    next: u32,
}

/// A circular list for each `K`. An entry is on one of them at most, and an empty one takes no room.
/// With `()` for `K` there is a single list, and nothing is hashed.
#[derive(Default)]
pub struct Chains<K> {
    links: Vec<Links>,
    firsts: foldhash::HashMap<K, u32>,
    first_of_single: Option<u32>,
}

impl<K: Copy + Hash + Eq> Chains<K> {
    const IS_SINGLE: bool = size_of::<K>() == 0;

    #[inline]
    pub fn first(&self, list: K) -> Option<usize> {
        let is_unhashed = Self::IS_SINGLE || self.firsts.is_empty();
        let first =
            if is_unhashed { self.first_of_single } else { self.firsts.get(&list).copied() };
        first.map(|first| first as usize)
    }

    #[inline]
    pub fn iter(&self, list: K) -> impl Iterator<Item = usize> {
        let first = self.first(list);
        std::iter::successors(first, move |&entry| {
            Some(self.links[entry].next as usize).filter(|&next| Some(next) != first)
        })
    }

    /// Puts `entry` ahead of `before`, or at the end.
    #[inline(always)]
    pub fn insert(&mut self, list: K, entry: usize, before: Option<usize>) {
        if self.links.len() <= entry {
            self.links.resize(entry + 1, Links::default());
        }
        let new = entry as u32;
        self.links[entry] = Links { previous: new, next: new };
        let first = match Self::IS_SINGLE {
            true => self.first_of_single.get_or_insert(new),
            false => self.firsts.entry(list).or_insert(new),
        };
        let next = before.unwrap_or(*first as usize);
        if before == Some(*first as usize) {
            *first = new;
        }
        let previous = std::mem::replace(&mut self.links[next].previous, new);
        self.links[previous as usize].next = new;
        self.links[entry] = Links { previous, next: next as u32 };
    }

    #[inline(always)]
    pub fn remove(&mut self, list: K, entry: usize) {
        let Links { previous, next } = self.links[entry];
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        let successor = Some(next).filter(|&next| next as usize != entry);
        if Self::IS_SINGLE && self.first_of_single == Some(entry as u32) {
            self.first_of_single = successor;
        } else if !Self::IS_SINGLE
            && let Entry::Occupied(mut first) = self.firsts.entry(list)
            && *first.get() as usize == entry
        {
            match successor {
                Some(next) => first.insert(next),
                None => first.remove(),
            };
        }
    }
}
