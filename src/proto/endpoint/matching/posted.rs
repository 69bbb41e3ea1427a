use super::{
    Label, Pattern,
    chain::{Chain, Chains, Node},
};
use slab::Slab;

/// Up to so many receives are searched one by one, which is quicker than hashing.
const FEW: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Searched,
    Indexed,
    /// It takes no message any more.
    Retired,
}

struct Receive<R> {
    state: R,
    pattern: Pattern,
    order: u64,
    place: Place,
}

/// Receives, each with its state `R`, under a key that holds until it is removed.
pub struct Posted<R> {
    nodes: Slab<Node<Receive<R>, 1>>,
    /// Those with a mask, and the first few others.
    searched: Chain<0>,
    searched_len: usize,
    indexed: Chains<(u64, Option<u32>), 0>,
    next_order: u64,
}

impl<R> Default for Posted<R> {
    fn default() -> Self {
        let (nodes, searched, indexed) = Default::default();
        Self { nodes, searched, searched_len: 0, indexed, next_order: 0 }
    }
}

impl<R> Posted<R> {
    #[inline]
    pub fn post(&mut self, pattern: Pattern, state: R) -> usize {
        let indexed = pattern.is_exact() && self.searched_len >= FEW;
        let place = if indexed { Place::Indexed } else { Place::Searched };
        self.next_order += 1;
        let key =
            self.nodes.insert(Node::new(Receive { state, pattern, order: self.next_order, place }));
        let chain = if indexed {
            self.indexed.of((pattern.tag, pattern.source))
        } else {
            self.searched_len += 1;
            &mut self.searched
        };
        chain.insert(&mut self.nodes, key, None);
        key
    }

    /// The receive that was posted first among those that take such a message.
    #[inline]
    pub fn find(&self, label: Label) -> Option<usize> {
        let searched = self.searched.find(&self.nodes, |receive| receive.pattern.matches(label));
        if self.indexed.is_empty() { searched } else { self.find_indexed(label, searched) }
    }

    fn find_indexed(&self, label: Label, searched: Option<usize>) -> Option<usize> {
        let indexed = |source| self.indexed.first(&(label.tag, source));
        [searched, indexed(None), indexed(Some(label.source))]
            .into_iter()
            .flatten()
            .min_by_key(|&key| self.nodes[key].value.order)
    }

    /// Has a receive take no further message. It stays until it is removed.
    #[inline(always)]
    pub fn retire(&mut self, key: usize) -> (Pattern, &mut R) {
        let receive = &mut self.nodes[key].value;
        let pattern = receive.pattern;
        match std::mem::replace(&mut receive.place, Place::Retired) {
            Place::Searched => {
                self.searched.remove(&mut self.nodes, key);
                self.searched_len -= 1;
            }
            Place::Indexed => {
                self.indexed.remove((pattern.tag, pattern.source), &mut self.nodes, key)
            }
            Place::Retired => {}
        }
        (pattern, &mut self.nodes[key].value.state)
    }

    #[inline]
    pub fn state(&mut self, key: usize) -> &mut R {
        &mut self.nodes[key].value.state
    }

    /// The pattern and the state of a receive, unless it was removed.
    pub fn get(&mut self, key: usize) -> Option<(Pattern, &mut R)> {
        self.nodes.get_mut(key).map(|node| (node.value.pattern, &mut node.value.state))
    }

    /// Visits all, with their keys.
    pub fn each(&self, mut visit: impl FnMut(usize, &Pattern, &R)) {
        self.nodes
            .iter()
            .for_each(|(key, node)| visit(key, &node.value.pattern, &node.value.state));
    }

    #[inline]
    pub fn remove(&mut self, key: usize) -> R {
        self.retire(key);
        self.nodes.remove(key).value.state
    }

    /// The keys of the receives that still wait, and whose pattern is `wanted`.
    pub fn waiting(&self, wanted: impl Fn(&Pattern) -> bool) -> Vec<usize> {
        let waits =
            |receive: &Receive<R>| receive.place != Place::Retired && wanted(&receive.pattern);
        self.nodes.iter().filter(|(_, node)| waits(&node.value)).map(|(key, _)| key).collect()
    }
}
