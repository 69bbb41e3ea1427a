//! Who uses which bytes of a region, so that the program holds no reference to bytes that may change.

use crate::proto::transfer::Pages;
use slab::Slab;
use std::ops::Range;

/// Bytes of a region.
#[derive(Clone)]
pub(crate) enum Extent {
    Range(Range<u64>),
    Pages(Pages),
}

impl Extent {
    pub(super) fn bounds(&self) -> Range<u64> {
        match self {
            Self::Range(range) => range.clone(),
            Self::Pages(pages) => pages.local_bounds(),
        }
    }

    /// Two lists are compared by the bounds of one.
    fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Range(one), Self::Range(other)) => {
                one.start.max(other.start) < one.end.min(other.end)
            }
            (Self::Pages(pages), other) | (other, Self::Pages(pages)) => {
                !other.bounds().is_empty() && pages.touches(&other.bounds())
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    /// A reference.
    Program,
    /// A lease, a transfer or a copy. They may overlap each other.
    Device,
}

/// Why bytes cannot be claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Conflict {
    With(Holder),
    /// A lease or transfer that is ending has not let go yet.
    Ending,
}

#[derive(Clone, Copy)]
pub(super) struct ClaimId(Holder, usize);

struct Entry {
    extent: Extent,
    writes: bool,
    is_ending: bool,
}

#[derive(Default)]
pub(super) struct Claims {
    of_program: Slab<Entry>,
    of_device: Slab<Entry>,
    /// Those that are ending, and whose late bytes could land on newer ones.
    ending_writers: usize,
    /// Somebody waits for an ending one.
    pub is_awaited: bool,
}

impl Claims {
    pub fn check(&self, holder: Holder, extent: &Extent, writes: bool) -> Result<(), Conflict> {
        let clashes = |entry: &&Entry| (writes || entry.writes) && entry.extent.overlaps(extent);
        if self.of_program.iter().any(|(_, entry)| clashes(&entry)) {
            return Err(Conflict::With(Holder::Program));
        }
        let others = self.of_device.iter().map(|(_, entry)| entry);
        let mut conflict = None;
        if holder == Holder::Program {
            for entry in others.filter(clashes) {
                if !entry.is_ending {
                    return Err(Conflict::With(Holder::Device));
                }
                conflict = Some(Conflict::Ending);
            }
        } else if self.ending_writers > 0 {
            let mut late = others.filter(|entry| entry.is_ending && entry.writes);
            conflict = late.find(clashes).map(|_| Conflict::Ending);
        }
        conflict.map_or(Ok(()), Err)
    }

    pub fn add(&mut self, holder: Holder, extent: Extent, writes: bool) -> ClaimId {
        ClaimId(holder, self.of(holder).insert(Entry { extent, writes, is_ending: false }))
    }

    pub fn begin_ending(&mut self, ClaimId(holder, index): ClaimId) {
        let entry = &mut self.of(holder)[index];
        if !std::mem::replace(&mut entry.is_ending, true) {
            self.ending_writers += usize::from(self.of(holder)[index].writes);
        }
    }

    pub fn remove(&mut self, ClaimId(holder, index): ClaimId) {
        let entry = self.of(holder).remove(index);
        self.ending_writers -= usize::from(entry.is_ending && entry.writes);
    }

    fn of(&mut self, holder: Holder) -> &mut Slab<Entry> {
        match holder {
            Holder::Program => &mut self.of_program,
            Holder::Device => &mut self.of_device,
        }
    }
}
