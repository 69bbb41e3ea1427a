//! Doubly linked lists through the entries of a slab, each of which can be on several.

use slab::Slab;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Links {
    previous: u32,
    next: u32,
}

impl Default for Links {
    fn default() -> Self {
        Self { previous: NONE, next: NONE }
    }
}

/// An entry with links for each `KIND` of list.
pub struct Node<T, const KINDS: usize> {
    pub value: T,
    links: [Links; KINDS],
}

impl<T, const KINDS: usize> Node<T, KINDS> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self { value, links: [Links::default(); KINDS] }
    }
}

/// The two ends of one list, which uses its entries' links number `KIND`.
#[derive(Clone, Copy, Debug)]
pub struct Chain<const KIND: usize> {
    first: u32,
    last: u32,
}

impl<const KIND: usize> Default for Chain<KIND> {
    fn default() -> Self {
        Self { first: NONE, last: NONE }
    }
}

#[inline]
fn key(link: u32) -> Option<usize> {
    (link != NONE).then_some(link as usize)
}

impl<const KIND: usize> Chain<KIND> {
    #[inline]
    pub fn first(&self) -> Option<usize> {
        key(self.first)
    }

    #[inline]
    pub fn after<T, const N: usize>(nodes: &Slab<Node<T, N>>, entry: usize) -> Option<usize> {
        key(nodes[entry].links[KIND].next)
    }

    /// The first entry that is `wanted`.
    #[inline]
    pub fn find<T, const N: usize>(
        &self,
        nodes: &Slab<Node<T, N>>,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<usize> {
        std::iter::successors(self.first(), |&entry| Self::after(nodes, entry))
            .find(|&entry| wanted(&nodes[entry].value))
    }

    /// Puts `entry` ahead of `before`, or at the end.
    #[inline]
    pub fn insert<T, const N: usize>(
        &mut self,
        nodes: &mut Slab<Node<T, N>>,
        entry: usize,
        before: Option<usize>,
    ) {
        let next = before.map_or(NONE, |before| before as u32);
        let previous = std::mem::replace(self.link_back_from(nodes, next), entry as u32);
        *self.link_on_from(nodes, previous) = entry as u32;
        nodes[entry].links[KIND] = Links { previous, next };
    }

    #[inline]
    pub fn remove<T, const N: usize>(&mut self, nodes: &mut Slab<Node<T, N>>, entry: usize) {
        let Links { previous, next } = nodes[entry].links[KIND];
        *self.link_on_from(nodes, previous) = next;
        *self.link_back_from(nodes, next) = previous;
    }

    #[inline]
    fn link_on_from<'a, T, const N: usize>(
        &'a mut self,
        nodes: &'a mut Slab<Node<T, N>>,
        link: u32,
    ) -> &'a mut u32 {
        key(link).map_or(&mut self.first, |entry| &mut nodes[entry].links[KIND].next)
    }

    #[inline]
    fn link_back_from<'a, T, const N: usize>(
        &'a mut self,
        nodes: &'a mut Slab<Node<T, N>>,
        link: u32,
    ) -> &'a mut u32 {
        key(link).map_or(&mut self.last, |entry| &mut nodes[entry].links[KIND].previous)
    }
}

/// A list for each key. An empty one takes no room.
pub struct Chains<K, const KIND: usize>(foldhash::HashMap<K, Chain<KIND>>);

impl<K, const KIND: usize> Default for Chains<K, KIND> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<K: std::hash::Hash + Eq, const KIND: usize> Chains<K, KIND> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self, key: &K) -> Option<usize> {
        self.0.get(key)?.first()
    }

    pub fn of(&mut self, key: K) -> &mut Chain<KIND> {
        self.0.entry(key).or_default()
    }

    pub fn remove<T, const N: usize>(
        &mut self,
        key: K,
        nodes: &mut Slab<Node<T, N>>,
        entry: usize,
    ) {
        if let std::collections::hash_map::Entry::Occupied(mut chain) = self.0.entry(key) {
            chain.get_mut().remove(nodes, entry);
            if chain.get().first().is_none() {
                chain.remove();
            }
        }
    }
}
