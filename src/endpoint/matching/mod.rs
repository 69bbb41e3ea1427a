//! Tag matching: receives that wait for a message, and messages that wait for a receive.
//!
//! An exact tag is found in constant time, however much else waits. While things are taken in the
//! order in which they came, nothing is hashed. This knows nothing of the crate around it, so that
//! benchmarks can include it.

mod chain;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub use posted::Posted;
pub use unexpected::Unexpected;

/// Who sent a message, and under which tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub source: u32,
    pub tag: u64,
}

/// The messages that a receive takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub source: Option<u32>,
    pub tag: u64,
    /// The bits of the tag that count.
    pub mask: u64,
}

impl Pattern {
    #[inline]
    pub fn matches(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & self.mask == 0
            && self.source.is_none_or(|source| source == label.source)
    }

    #[inline]
    fn is_exact(&self) -> bool {
        self.mask == u64::MAX
    }
}
