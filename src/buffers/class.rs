/// A size class: multiples of 64 bytes up to 512, then four steps for each doubling, so that
/// rounding wastes under a quarter and every slot starts on a cache line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class(u8);

/// The largest buffer, which is also the largest message of verbs.
pub(super) const MAX_SIZE: usize = 1 << 31;

impl Class {
    /// The smallest class that holds `size` bytes, which is at most [`MAX_SIZE`].
    #[inline]
    pub fn of(size: usize) -> Self {
        let last = size.saturating_sub(1);
        let doublings = (last | 256).ilog2() - 8;
        Self((doublings as usize * 4 + (last >> (doublings + 6))) as u8)
    }

    /// Like [`Self::of`] for any size, and quicker for the smallest.
    #[inline]
    pub fn try_of(size: usize) -> Option<Self> {
        match size.wrapping_sub(1) {
            last @ 0..512 => Some(Self((last / 64) as u8)),
            _ => (size <= MAX_SIZE).then(|| Self::of(size)),
        }
    }

    /// The largest class of at most `size` bytes, which is at least 64.
    pub fn within(size: usize) -> Self {
        let class = Self::of(size.min(MAX_SIZE));
        if class.size() > size { Self(class.0 - 1) } else { class }
    }

    /// All classes of at most `size` bytes.
    pub fn up_to(size: usize) -> impl Iterator<Item = Self> {
        (0..=Self::within(size).0).map(Self)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }

    pub fn size(self) -> usize {
        let doublings = (self.index() / 4).saturating_sub(1);
        (self.index() - doublings * 4 + 1) << (doublings + 6)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_gets_the_smallest_class_that_holds_it() {
        let edges = (6..31).flat_map(|bit| (4..8).map(move |step| step << bit >> 2));
        for size in (0..5000).chain(edges.flat_map(|n: usize| [n - 1, n, n + 1])).chain([MAX_SIZE])
        {
            let class = Class::of(size);
            assert_eq!(Class::try_of(size), Some(class));
            assert!(class.size() >= size && class.size().is_multiple_of(64), "{size}");
            assert!(class.0 == 0 || Class(class.0 - 1).size() < size, "{size}");
        }
        assert_eq!(Class::within(7 << 20 | 1).size(), 7 << 20);
    }
}
