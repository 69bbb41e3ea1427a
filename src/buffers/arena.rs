//! The slow side of a pool: registered arenas, cut into slabs of one size class each.

use super::{
    Domain, charge::Charge, class::Class, free_list::FreeLists, lock::BriefLock, slot::Slot,
};
use crate::{
    Result,
    fabric::{Fabric, HUGE_PAGE, Region},
    sync::atomic::AtomicU32,
};
use std::{
    cell::Cell,
    ops::{Range, RangeInclusive},
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// Slabs are multiples of this.
const CHUNK: usize = 16 << 10;
/// Arenas are multiples of this, the largest base page that Linux has.
pub(super) const ARENA_STEP: usize = 64 << 10;
/// Shared arenas grow with the pool, to keep registrations few, up to an eighth of its limit
/// within these bounds.
const LARGEST_SHARED_ARENA: RangeInclusive<usize> = 128 << 10..=64 << 20;

/// What an arena is for. Small buffers stay posted for as long as no message comes, and if they
/// lay all over the pool, a large buffer would never find room between them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// Buffers of up to a [`CHUNK`].
    Small,
    Large,
    /// One buffer that is too large for a shared arena, and the length that it needs.
    Single(usize),
}

pub(super) struct Arenas {
    slabs: slab::Slab<Slab>,
    arenas: slab::Slab<Arena>,
    fabric: Arc<dyn Fabric>,
    limit: usize,
    registered: usize,
    /// The arenas of all pools that share the limit, if it is the process's locked-memory limit.
    shared: Option<Arc<AtomicUsize>>,
    /// How many slots each class has, free or not.
    class_slots: Box<[usize; 256]>,
}

struct Arena {
    region: Box<dyn Region>,
    len: usize,
    purpose: Purpose,
    /// The stretches that no slab uses, in order and never adjacent.
    gaps: Vec<Range<usize>>,
    _charge: Option<Charge>,
}

struct Slab {
    arena: usize,
    bytes: Range<usize>,
    class: Class,
    /// A `Vec` rather than a `Box`, because moving it must not invalidate pointers into it.
    slots: Vec<Slot>,
}

// SAFETY: the slots' pointers are to memory that is not tied to a thread.
unsafe impl Send for Slab {}

impl Arenas {
    pub fn new(fabric: Arc<dyn Fabric>, limit: usize, shared: Option<Arc<AtomicUsize>>) -> Self {
        let (slabs, arenas) = Default::default();
        Self {
            slabs,
            arenas,
            fabric,
            limit,
            registered: 0,
            shared,
            class_slots: Box::new([0; 256]),
        }
    }

    pub fn registered(&self) -> usize {
        self.registered
    }

    pub fn slot_count(&self) -> usize {
        self.class_slots.iter().sum()
    }

    fn slots_of(&self, class: Class) -> usize {
        self.class_slots[class.index()]
    }

    /// The bytes of all slots in use.
    pub fn bytes_in_use(&self, free: &FreeLists) -> usize {
        let in_use = |class: Class| {
            (self.slots_of(class) - free.classes[class.index()].len()) * class.size()
        };
        Class::up_to(self.limit).map(in_use).sum()
    }

    /// Adds a slab of `class` to the free lists of the store at `home`. False means that the
    /// limit is reached.
    pub fn grow(
        &mut self,
        lists: &BriefLock<FreeLists>,
        home: NonNull<()>,
        class: Class,
    ) -> Result<bool> {
        let Some((arena, bytes)) = self.find_place(lists, class)? else { return Ok(false) };
        let (region, slab) = (&self.arenas[arena].region, self.slabs.vacant_key() as u32);
        let slots = (0..bytes.len() / class.size()).map(|index| Slot {
            spans: AtomicU32::new(1),
            key: region.key(),
            domain: Domain::of(&self.fabric),
            // SAFETY: the slab lies within the arena.
            start: unsafe { region.start().add(bytes.start + index * class.size()) },
            store: Some(home),
            next: Cell::new(None),
            home: home.addr().get() + class.index(),
            slab,
            class,
            writable: true,
            is_charged: true,
        });
        let slots: Vec<_> = slots.collect();
        let mut free = lists.lock();
        for slot in slots.iter().rev() {
            // SAFETY: the slot is new, and its slab goes only after it is taken off the list.
            unsafe { free.put(slot.into()) };
        }
        drop(free);
        self.class_slots[class.index()] += slots.len();
        self.slabs.insert(Slab { arena, bytes, class, slots });
        Ok(true)
    }

    /// The arena and the bytes for a new slab, by the cheapest means that gives any.
    fn find_place(
        &mut self,
        lists: &BriefLock<FreeLists>,
        class: Class,
    ) -> Result<Option<(usize, Range<usize>)>> {
        let least = class.size().next_multiple_of(CHUNK);
        let usual = self.slab_len(class);
        let purpose = match least {
            CHUNK => Purpose::Small,
            _ if least <= self.largest_shared() => Purpose::Large,
            _ => Purpose::Single(least.next_multiple_of(ARENA_STEP)),
        };
        let mut place = self.find_gap(purpose, usual);
        let mut failure = None;
        if place.is_none() {
            failure = self.add_arena(purpose, least, usual).err();
            place = self.find_gap(purpose, usual).or_else(|| self.find_gap(purpose, least));
        }
        if place.is_none() {
            self.dissolve_free_slabs(lists, Some(class));
            self.rededicate(purpose);
            place = self.find_gap(purpose, least);
        }
        if place.is_none() && self.drop_empty_arenas() {
            failure = self.add_arena(purpose, least, usual).err();
            place = self.find_gap(purpose, least);
        }
        // Mixing the sizes is better than waiting beside free memory.
        for purpose in [Purpose::Small, Purpose::Large] {
            place = place.or_else(|| self.find_gap(purpose, least));
        }
        failure.filter(|_| place.is_none()).map_or(Ok(place), Err)
    }

    /// The first length that slots of `class` fill. In a small pool they may leave a sixteenth, as
    /// longer slabs would leave more of its arenas unused.
    fn slab_len(&self, class: Class) -> usize {
        let small_pool = self.largest_shared() < HUGE_PAGE;
        let mut len = class.size().next_multiple_of(CHUNK);
        while len % class.size() > if small_pool { len / 16 } else { 0 } {
            len += CHUNK;
        }
        len
    }

    /// Spares buffers of changing sizes a registration each: one may have the empty arena of a
    /// larger one, unless that would waste much of the pool.
    fn rededicate(&mut self, purpose: Purpose) {
        let Purpose::Single(len) = purpose else { return };
        let lengths = len..=(self.limit / 2).clamp(len, len.saturating_mul(2));
        let fitting = self.arenas.iter_mut().map(|(_, arena)| arena).filter(|arena| {
            matches!(arena.purpose, Purpose::Single(_))
                && arena.is_empty()
                && lengths.contains(&arena.len)
        });
        if let Some(arena) = fitting.min_by_key(|arena| arena.len) {
            arena.purpose = purpose;
        }
    }

    fn largest_shared(&self) -> usize {
        let (least, most) = LARGEST_SHARED_ARENA.into_inner();
        let len = (self.limit / 8).clamp(least, most);
        len - len % if len < HUGE_PAGE { ARENA_STEP } else { HUGE_PAGE }
    }

    /// Takes `len` bytes from the first gap that has them, which keeps later arenas empty.
    fn find_gap(&mut self, purpose: Purpose, len: usize) -> Option<(usize, Range<usize>)> {
        let mut fitting = self.arenas.iter_mut().filter(|(_, arena)| arena.purpose == purpose);
        fitting.find_map(|(key, arena)| {
            let index = arena.gaps.iter().position(|gap| gap.len() >= len)?;
            let start = arena.gaps[index].start;
            arena.gaps[index].start += len;
            arena.gaps.retain(|gap| !gap.is_empty());
            Some((key, start..start + len))
        })
    }

    /// Registers an arena of at least `least` bytes, for slabs of `slab` bytes, if the limit leaves
    /// room for one.
    fn add_arena(&mut self, purpose: Purpose, least: usize, slab: usize) -> Result<()> {
        let least = least.next_multiple_of(ARENA_STEP);
        let taken = self.shared.as_ref().map_or(self.registered, |sum| sum.load(Relaxed));
        let room = self.limit.saturating_sub(taken);
        let mut largest = self.largest_shared();
        if purpose == Purpose::Small && largest < HUGE_PAGE {
            // One kept buffer pins its arena, which a small pool can ill afford.
            largest = *LARGEST_SHARED_ARENA.start();
        }
        if least > room {
            return Ok(());
        }
        let mut wanted = match purpose {
            Purpose::Single(len) => len,
            _ if largest < HUGE_PAGE => largest,
            _ => (self.registered / 2).clamp(least, largest).next_multiple_of(HUGE_PAGE),
        };
        // Whole huge pages are not worth much of a small pool.
        if wanted == largest && wanted % slab > wanted / 8 {
            wanted = (wanted - wanted % slab).next_multiple_of(ARENA_STEP);
        }
        let wanted = wanted.clamp(least, room);
        let (region, len) = match self.fabric.allocate(wanted) {
            Ok(region) => (region, wanted),
            Err(_) if least < wanted => (self.fabric.allocate(least)?, least),
            Err(error) => return Err(error),
        };
        crate::log::debug!(bytes = len, total = self.registered + len, "registered an arena");
        self.registered += len;
        let _charge = self.shared.as_ref().map(|sum| Charge::new(sum, len));
        let gaps = std::iter::once(0..len).collect();
        self.arenas.insert(Arena { region, len, purpose, gaps, _charge });
        Ok(())
    }

    /// Turns the slabs of other classes that have no slot in use back into gaps.
    fn dissolve_free_slabs(&mut self, lists: &BriefLock<FreeLists>, keep: Option<Class>) {
        let mut free_slots = Vec::new();
        let mut free = lists.lock();
        for (_, list) in
            free.classes.iter_mut().enumerate().filter(|(i, _)| Some(*i) != keep.map(Class::index))
        {
            free_slots.extend(std::iter::from_fn(|| list.pop()));
        }
        drop(free);

        // SAFETY: the slots were free, and their slabs are alive until they are removed below.
        let slab_of = |slot: &NonNull<Slot>| unsafe { slot.as_ref() }.slab as usize;
        free_slots.sort_unstable_by_key(slab_of);
        let mut unused = Vec::new();
        for slots in free_slots.chunk_by(|a, b| slab_of(a) == slab_of(b)) {
            let key = slab_of(&slots[0]);
            if slots.len() == self.slabs[key].slots.len() {
                unused.push(key);
            } else {
                let mut free = lists.lock();
                // SAFETY: they came off these lists, and their slab stays.
                slots.iter().for_each(|&slot| unsafe { free.put(slot) });
            }
        }
        for key in unused {
            let slab = self.slabs.remove(key);
            self.class_slots[slab.class.index()] -= slab.slots.len();
            self.arenas[slab.arena].add_gap(slab.bytes);
        }
    }

    /// Deregisters all that holds no buffer in use, and says whether there was any.
    pub fn trim(&mut self, lists: &BriefLock<FreeLists>) -> bool {
        self.dissolve_free_slabs(lists, None);
        self.drop_empty_arenas()
    }

    fn drop_empty_arenas(&mut self) -> bool {
        let before = self.registered;
        self.arenas.retain(|_, arena| !arena.is_empty());
        self.registered = self.arenas.iter().map(|(_, arena)| arena.len).sum();
        self.registered < before
    }
}

impl Arena {
    fn is_empty(&self) -> bool {
        self.gaps.first() == Some(&(0..self.len))
    }

    fn add_gap(&mut self, gap: Range<usize>) {
        let index = self.gaps.partition_point(|other| other.start < gap.start);
        self.gaps.insert(index, gap);
        self.gaps.dedup_by(|next, earlier| {
            let adjacent = earlier.end == next.start;
            if adjacent {
                earlier.end = next.end;
            }
            adjacent
        });
    }
}
