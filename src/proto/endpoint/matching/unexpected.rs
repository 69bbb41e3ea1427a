use super::{Label, Pattern, chain::Chains};
use slab::Slab;
use std::hash::Hash;

/// What the queue needs to know of a message.
pub trait Message {
    fn label(&self) -> Label;

    /// Its place in the order of arrival. While it waits, that may rise as far as the next one's.
    fn order(&self) -> u64;
}

/// Messages that no receive has taken, in the order of arrival.
///
/// They are indexed only once a search has to look beyond the oldest, and until none is left.
pub struct Unexpected<M> {
    /// Only [`Self::remove`] may take one out.
    pub all: Slab<M>,
    by_order: Chains<()>,
    by_tag: Chains<u64>,
    by_label: Chains<Label>,
    is_indexed: bool,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        let (all, by_order, by_tag, by_label) = Default::default();
        Self { all, by_order, by_tag, by_label, is_indexed: false }
    }
}

impl<M: Message> Unexpected<M> {
    /// Adds the newest.
    #[inline]
    pub fn push(&mut self, message: M) {
        let key = self.all.insert(message);
        self.by_order.insert((), key, None);
        if self.is_indexed {
            self.index(key);
        }
    }

    /// Puts back one that was taken, ahead of all whose order is not lower.
    pub fn restore(&mut self, message: M) {
        fn insert<K: Copy + Hash + Eq>(
            chains: &mut Chains<K>,
            list: K,
            all: &Slab<impl Message>,
            key: usize,
        ) {
            let before = chains.iter(list).find(|&other| all[other].order() >= all[key].order());
            chains.insert(list, key, before);
        }

        let (label, key) = (message.label(), self.all.insert(message));
        insert(&mut self.by_order, (), &self.all, key);
        if self.is_indexed {
            insert(&mut self.by_tag, label.tag, &self.all, key);
            insert(&mut self.by_label, label, &self.all, key);
        }
    }

    /// The key of the oldest that matches and is `wanted`.
    #[inline]
    pub fn find(&mut self, pattern: &Pattern, wanted: impl Fn(&M) -> bool) -> Option<usize> {
        let is_it = |message: &M| pattern.matches(message.label()) && wanted(message);
        let oldest = self.by_order.first(())?;
        if is_it(&self.all[oldest]) { Some(oldest) } else { self.search(pattern, is_it) }
    }

    #[inline(never)]
    fn search(&mut self, pattern: &Pattern, is_it: impl Fn(&M) -> bool) -> Option<usize> {
        if pattern.is_exact() && !std::mem::replace(&mut self.is_indexed, true) {
            let by_order = std::mem::take(&mut self.by_order);
            by_order.iter(()).for_each(|key| self.index(key));
            self.by_order = by_order;
        }
        let is_it = |&key: &usize| is_it(&self.all[key]);
        match pattern.source {
            _ if !pattern.is_exact() => self.by_order.iter(()).find(is_it),
            None => self.by_tag.iter(pattern.tag).find(is_it),
            Some(source) => self.by_label.iter(Label { source, tag: pattern.tag }).find(is_it),
        }
    }

    fn index(&mut self, key: usize) {
        let label = self.all[key].label();
        self.by_tag.insert(label.tag, key, None);
        self.by_label.insert(label, key, None);
    }

    #[inline]
    pub fn remove(&mut self, key: usize) -> M {
        let message = self.all.remove(key);
        self.by_order.remove((), key);
        if self.is_indexed {
            self.by_tag.remove(message.label().tag, key);
            self.by_label.remove(message.label(), key);
            self.is_indexed = !self.all.is_empty();
        }
        message
    }
}
