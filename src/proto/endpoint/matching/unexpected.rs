use super::{
    Label, Pattern,
    chain::{Chain, Chains, Node},
};
use slab::Slab;

struct Waiting<M> {
    item: M,
    label: Label,
    order: u64,
    indexed: bool,
}

type Nodes<M> = Slab<Node<Waiting<M>, 3>>;

/// Messages that no receive has taken, in the order of arrival.
///
/// They are indexed only when a search has to look beyond the oldest.
pub struct Unexpected<M> {
    nodes: Nodes<M>,
    all: Chain<0>,
    by_tag: Chains<u64, 1>,
    by_label: Chains<Label, 2>,
    /// It and all that are newer are not indexed.
    first_unindexed: Option<usize>,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        let (nodes, all, by_tag, by_label) = Default::default();
        Self { nodes, all, by_tag, by_label, first_unindexed: None }
    }
}

impl<M> Unexpected<M> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Adds the newest. `order` is at least that of every other.
    #[inline]
    pub fn push(&mut self, label: Label, order: u64, item: M) {
        let key = self.nodes.insert(Node::new(Waiting { item, label, order, indexed: false }));
        self.all.insert(&mut self.nodes, key, None);
        self.first_unindexed.get_or_insert(key);
    }

    /// Puts back one that was taken, ahead of all whose `order` is not lower.
    pub fn restore(&mut self, label: Label, order: u64, item: M) {
        fn insert<M, const KIND: usize>(chain: &mut Chain<KIND>, nodes: &mut Nodes<M>, key: usize) {
            let order = nodes[key].value.order;
            let before = chain.find(nodes, |other| other.order >= order);
            chain.insert(nodes, key, before);
        }

        self.index();
        let key = self.nodes.insert(Node::new(Waiting { item, label, order, indexed: true }));
        insert(&mut self.all, &mut self.nodes, key);
        insert(self.by_tag.of(label.tag), &mut self.nodes, key);
        insert(self.by_label.of(label), &mut self.nodes, key);
    }

    /// The key of the oldest that matches.
    #[inline]
    pub fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        let oldest = self.all.first()?;
        if pattern.matches(self.nodes[oldest].value.label) {
            return Some(oldest);
        }
        if !pattern.is_exact() {
            return self.all.find(&self.nodes, |waiting| pattern.matches(waiting.label));
        }
        self.index();
        match pattern.source {
            None => self.by_tag.first(&pattern.tag),
            Some(source) => self.by_label.first(&Label { source, tag: pattern.tag }),
        }
    }

    /// The key of the oldest that matches and is `wanted`, by a search.
    pub fn find_where(&mut self, pattern: &Pattern, wanted: impl Fn(&M) -> bool) -> Option<usize> {
        let wanted = |waiting: &Waiting<M>| pattern.matches(waiting.label) && wanted(&waiting.item);
        if !pattern.is_exact() {
            return self.all.find(&self.nodes, wanted);
        }
        self.index();
        let after = |&key: &usize| Chain::<1>::after(&self.nodes, key);
        std::iter::successors(self.by_tag.first(&pattern.tag), after)
            .find(|&key| wanted(&self.nodes[key].value))
    }

    fn index(&mut self) {
        while let Some(key) = self.first_unindexed {
            let waiting = &mut self.nodes[key].value;
            waiting.indexed = true;
            let label = waiting.label;
            self.by_tag.of(label.tag).insert(&mut self.nodes, key, None);
            self.by_label.of(label).insert(&mut self.nodes, key, None);
            self.first_unindexed = Chain::<0>::after(&self.nodes, key);
        }
    }

    /// An item and its order, which may be raised as far as that of the next.
    #[inline]
    pub fn get(&mut self, key: usize) -> (&mut u64, &mut M) {
        let waiting = &mut self.nodes[key].value;
        (&mut waiting.order, &mut waiting.item)
    }

    #[inline]
    pub fn remove(&mut self, key: usize) -> M {
        let Waiting { label, indexed, .. } = self.nodes[key].value;
        if indexed {
            self.by_tag.remove(label.tag, &mut self.nodes, key);
            self.by_label.remove(label, &mut self.nodes, key);
        } else if self.first_unindexed == Some(key) {
            self.first_unindexed = Chain::<0>::after(&self.nodes, key);
        }
        self.all.remove(&mut self.nodes, key);
        self.nodes.remove(key).value.item
    }

    /// The keys of all that are `wanted`, in no order.
    pub fn keys(&self, wanted: impl Fn(&M) -> bool) -> Vec<usize> {
        self.nodes.iter().filter(|(_, node)| wanted(&node.value.item)).map(|(key, _)| key).collect()
    }
}
