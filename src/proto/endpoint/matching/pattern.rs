//! What a message is matched by, and what a receive asks for.

/// Who sent a message, and under which tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
    pub(super) fn is_exact(&self) -> bool {
        self.mask == u64::MAX
    }
}
