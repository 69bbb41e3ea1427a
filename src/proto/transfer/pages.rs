//! What a transfer moves, and how that is cut into slices.

use crate::{Error, Result};
use std::{fmt, ops::Range, sync::Arc};

/// The ranges that a transfer moves, each with its place in the local region and in the peer's
/// lease. Neighbours that touch on both sides are merged.
///
/// It is prepared once. Clones share the list, and any number of transfers can use it.
///
/// ```
/// use verbline::transfer::Pages;
/// // Local pages 7, 8 and 2 go with the lease's first three.
/// let pages = Pages::numbered(4096, [7, 8, 2], 0..3)?;
/// assert_eq!((pages.byte_len(), pages.range_count()), (3 * 4096, 2));
/// # Ok::<(), verbline::Error>(())
/// ```
#[derive(Clone)]
pub struct Pages(Arc<List>);

#[derive(Default)]
struct List {
    /// None is empty.
    entries: Vec<Entry>,
    len: u64,
    /// The least range of the region that holds them all, and the length that the lease needs.
    local: Range<u64>,
    remote_end: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    local: u64,
    remote: u64,
    /// The bytes of the transfer that it stands for.
    start: u64,
    end: u64,
}

/// Bytes that lie together on both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stretch {
    pub local: u64,
    pub remote: u64,
    pub len: u32,
}

/// A part of a transfer that goes one way and is confirmed as one.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    /// Counted through the list.
    pub bytes: Range<u64>,
    entries: Range<usize>,
}

impl Slice {
    #[inline]
    pub fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }

    #[inline]
    pub fn stretch_count(&self) -> usize {
        self.entries.len()
    }
}

impl Pages {
    /// Pairs the bytes of the `local` ranges, in order, with those of the `remote` ones. The two
    /// lists may be cut differently.
    ///
    /// ```
    /// let pages = verbline::transfer::Pages::new([100..200, 0..50], [4096..4246])?;
    /// assert_eq!(pages.byte_len(), 150);
    /// # Ok::<(), verbline::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if a range ends before it starts, or the two lists differ in their bytes.
    pub fn new(
        local: impl IntoIterator<Item = Range<usize>>,
        remote: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Self> {
        Self::zip(local.into_iter().map(Some), remote.into_iter().map(Some))
    }

    /// Pages of `size` bytes, by their numbers on each side.
    ///
    /// # Errors
    /// `InvalidInput` if the two lists differ in length, or a page lies beyond every address.
    pub fn numbered(
        size: usize,
        local: impl IntoIterator<Item = usize>,
        remote: impl IntoIterator<Item = usize>,
    ) -> Result<Self> {
        let page = |number: usize| {
            let start = number.checked_mul(size)?;
            Some(start..start.checked_add(size)?)
        };
        Self::zip(local.into_iter().map(page), remote.into_iter().map(page))
    }

    /// One range, which goes with as many bytes from `remote` on.
    ///
    /// # Errors
    /// `InvalidInput` if it ends before it starts, or beyond every address.
    pub fn contiguous(local: Range<usize>, remote: usize) -> Result<Self> {
        let remote = remote.checked_add(local.len()).map(|end| remote..end);
        Self::zip([Some(local)].into_iter(), [remote].into_iter())
    }

    fn zip(
        mut local: impl Iterator<Item = Option<Range<usize>>>,
        mut remote: impl Iterator<Item = Option<Range<usize>>>,
    ) -> Result<Self> {
        let mut list = List::default();
        list.entries.reserve(local.size_hint().0.min(1 << 16));
        let (mut here, mut there) = (0..0, 0..0);
        loop {
            refill(&mut here, &mut local)?;
            refill(&mut there, &mut remote)?;
            let len = here.len().min(there.len());
            if len == 0 {
                break;
            }
            list.push(here.start as u64, there.start as u64, len as u64)?;
            (here.start, there.start) = (here.start + len, there.start + len);
        }
        if !(here.is_empty() && there.is_empty()) {
            let side = if here.is_empty() { "remote" } else { "local" };
            return Err(Error::invalid(format!(
                "cannot pair the ranges of a transfer: the {side} ones go on after {} bytes, \
                 where the others end",
                list.len
            )));
        }
        Ok(Self(Arc::new(list)))
    }

    /// The bytes in all of them.
    pub fn byte_len(&self) -> u64 {
        self.0.len
    }

    /// How many ranges are left after merging.
    pub fn range_count(&self) -> usize {
        self.0.entries.len()
    }

    pub(crate) fn local_bounds(&self) -> Range<u64> {
        self.0.local.clone()
    }

    pub(crate) fn remote_end(&self) -> u64 {
        self.0.remote_end
    }

    /// Whether any of them has a byte of this part of the region.
    pub(crate) fn touches(&self, range: &Range<u64>) -> bool {
        let touches = |start, end| start < range.end && range.start < end;
        touches(self.0.local.start, self.0.local.end)
            && self.0.entries.iter().any(|it| touches(it.local, it.local + (it.end - it.start)))
    }

    /// The front of `bytes`, which is not empty, as far as it keeps to both limits.
    #[inline]
    pub(crate) fn slice(
        &self,
        bytes: Range<u64>,
        most_bytes: usize,
        most_stretches: usize,
    ) -> Slice {
        let entries = &self.0.entries;
        let first = entries.partition_point(|entry| entry.end <= bytes.start);
        let within = &entries[first..entries.len().min(first + most_stretches)];
        let end = bytes.end.min(bytes.start.saturating_add(most_bytes as u64));
        let count = within.partition_point(|entry| entry.start < end);
        Slice { bytes: bytes.start..end.min(within[count - 1].end), entries: first..first + count }
    }

    /// The stretches of a slice that it has cut, which is shorter than 4 GiB.
    #[inline]
    pub(crate) fn stretches(
        &self,
        slice: &Slice,
    ) -> impl ExactSizeIterator<Item = Stretch> + Clone {
        let Range { start, end } = slice.bytes;
        self.0.entries[slice.entries.clone()].iter().map(move |entry| {
            let skipped = start.saturating_sub(entry.start);
            let len = (entry.end.min(end) - entry.start - skipped) as u32;
            Stretch { local: entry.local + skipped, remote: entry.remote + skipped, len }
        })
    }
}

/// Puts the next range that has bytes into an empty `range`, if there is one.
#[inline]
fn refill(
    range: &mut Range<usize>,
    list: &mut impl Iterator<Item = Option<Range<usize>>>,
) -> Result<()> {
    while range.start == range.end
        && let Some(next) = list.next()
    {
        *range = next.filter(|it| it.start <= it.end).ok_or_else(|| {
            Error::invalid("a range of a transfer ends before it starts, or beyond every address")
        })?;
    }
    Ok(())
}

impl List {
    #[inline]
    fn push(&mut self, local: u64, remote: u64, len: u64) -> Result<()> {
        let too_long = || Error::invalid("the ranges of a transfer add up to more than 16 EiB");
        let (start, end) = (self.len, self.len.checked_add(len).ok_or_else(too_long)?);
        let least = if start == 0 { local } else { self.local.start.min(local) };
        self.local = least..self.local.end.max(local + len);
        (self.len, self.remote_end) = (end, self.remote_end.max(remote + len));
        match self.entries.last_mut() {
            Some(last)
                if last.local + (start - last.start) == local
                    && last.remote + (start - last.start) == remote =>
            {
                last.end = end
            }
            _ => self.entries.push(Entry { local, remote, start, end }),
        }
        Ok(())
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bytes, ranges) = (self.byte_len(), self.range_count());
        f.debug_struct("Pages").field("bytes", &bytes).field("ranges", &ranges).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_of_any_size_pair_each_byte_as_the_two_lists_do() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let total = random.usize(..300);
            let [local, remote] = [(); 2].map(|()| {
                let (mut ranges, mut left, mut end) = (Vec::new(), total, 0);
                while left > 0 {
                    let start = if random.bool() { end } else { random.usize(..1000) };
                    end = start + random.usize(..=left.min(40));
                    left -= end - start;
                    ranges.push(start..end);
                }
                ranges
            });
            let pages = Pages::new(local.clone(), remote.clone()).unwrap();
            let (mut pairs, mut left) = (Vec::new(), 0..pages.byte_len());
            while !left.is_empty() {
                let (most_bytes, most) = (random.usize(1..60), random.usize(1..5));
                let slice = pages.slice(left.clone(), most_bytes, most);
                assert!(slice.len() <= most_bytes && slice.stretch_count() <= most);
                for Stretch { local, remote, len } in pages.stretches(&slice) {
                    assert!(len > 0);
                    pairs.extend((local as usize..).zip(remote as usize..).take(len as usize));
                }
                left.start = slice.bytes.end;
            }
            let bytes = |ranges: Vec<Range<usize>>| ranges.into_iter().flatten();
            let probe = random.u64(..1000);
            let is_listed = bytes(local.clone()).any(|byte| byte as u64 == probe);
            assert_eq!(pages.touches(&(probe..probe + 1)), is_listed);
            assert_eq!(pairs, bytes(local).zip(bytes(remote)).collect::<Vec<_>>());
        }
    }

    #[test]
    fn only_pages_that_touch_on_both_sides_are_merged() {
        let count = |local: [usize; 3]| Pages::numbered(8, local, [4, 5, 9]).unwrap().range_count();
        assert_eq!([count([0, 1, 2]), count([0, 2, 3])], [2, 3]);
    }

    #[test]
    fn lists_that_do_not_pair_up_are_refused() {
        let fault = |pages: Result<Pages>| pages.unwrap_err().to_string();
        assert!(fault(Pages::numbered(8, 0..2, 0..3)).contains("remote ones go on after 16"));
        assert!(fault(Pages::numbered(8, [usize::MAX / 8], [0])).contains("beyond every address"));
        assert!(
            fault(Pages::contiguous(Range { start: 9, end: 2 }, 0)).contains("before it starts")
        );
    }
}
