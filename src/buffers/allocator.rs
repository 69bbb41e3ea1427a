use super::{
    Buffer, Domain, Gather, Span, Wakeup,
    arena::{ARENA_STEP, Arenas},
    charge::Charge,
    class::{Class, MAX_SIZE},
    free_list::{FreeList, FreeLists, Watch},
    lock::{BriefGuard, BriefLock},
    overflow::Overflow,
    slot::Slot,
    store::Store,
};
use crate::{
    Error, ErrorKind, Result,
    error::ByteSize,
    fabric::{Fabric, locked_memory_limit},
    sync::{Mutex, PerProcess, Process},
};
use std::{
    ptr::NonNull,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

const SMALL: usize = 32 << 10;
const LEAST_FOR_PROTOCOLS: usize = 1 << 20;

/// A pool's memory. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// The most that it will register.
    pub limit: usize,
    /// What it has registered.
    pub registered: usize,
    /// What buffers hold, each rounded up to its size class. Posted receives count too.
    pub in_use: usize,
    /// How often a message or a buffer went into ordinary memory because the pool was short. If this
    /// grows, a larger limit would be faster.
    pub overflows: u64,
}

/// The pools whose limit is the process's locked-memory limit, which they must share.
#[derive(Default)]
struct Sharers {
    registered: Arc<AtomicUsize>,
    pools: Mutex<Vec<Weak<Allocator>>>,
}

static SHARERS: PerProcess<Sharers> = PerProcess::new();

/// The side of a pool that never waits. When it has no room, it raises the poller's wake-up as soon
/// as a buffer comes back.
pub(crate) struct Allocator {
    store: NonNull<Store>,
    fabric: Arc<dyn Fabric>,
    limit: usize,
    largest: usize,
    /// It is one of the [`Sharers`].
    shares_limit: bool,
    /// A copy of the arenas' count, which can be read without their lock.
    registered: AtomicUsize,
    /// Connections or endpoints have used it, and so may hold part of it.
    has_protocols: AtomicBool,
    overflow: Overflow,
}

// SAFETY: the store is made of locks and of values that never change.
unsafe impl Send for Allocator {}
// SAFETY: as above.
unsafe impl Sync for Allocator {}

impl Allocator {
    pub fn new(
        fabric: Arc<dyn Fabric>,
        limit: Option<usize>,
        wakeup: Arc<Wakeup>,
    ) -> Result<Arc<Self>> {
        if limit.is_some_and(|limit| limit < ARENA_STEP) {
            return Err(Error::invalid("a pool's limit is at least 64 KiB"));
        }
        let locks_memory = fabric.info().capabilities.locks_memory;
        let locked = locked_memory_limit().filter(|_| locks_memory && limit.is_none());
        let limit = limit.unwrap_or_else(|| default_limit(locked)) / ARENA_STEP * ARENA_STEP;
        let shared = locked.map(|_| SHARERS.get().registered.clone());
        let store = Box::leak(Box::new(Store {
            free: BriefLock::new(FreeLists {
                watch: Watch::Nothing,
                has_waiters: false,
                classes: [FreeList::default(); 256],
            }),
            arenas: Mutex::new(Arenas::new(fabric.clone(), limit, shared)),
            wakeup,
            process: Process::current(),
        }));
        let this = Arc::new(Self {
            store: store.into(),
            fabric,
            limit,
            largest: Class::within(limit).size(),
            shares_limit: locked.is_some(),
            registered: AtomicUsize::new(0),
            has_protocols: AtomicBool::new(false),
            overflow: Overflow::default(),
        });
        if this.shares_limit {
            let mut pools = SHARERS.get().pools.lock();
            pools.retain(|pool| pool.strong_count() > 0);
            pools.push(Arc::downgrade(&this));
        }
        Ok(this)
    }

    #[inline]
    fn store(&self) -> &Store {
        // SAFETY: the store outlives its allocator.
        unsafe { self.store.as_ref() }
    }

    pub fn fabric(&self) -> &Arc<dyn Fabric> {
        &self.fabric
    }

    #[inline]
    pub fn domain(&self) -> Domain {
        Domain::of(&self.fabric)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The largest buffer that an otherwise empty pool gives.
    pub fn largest(&self) -> usize {
        self.largest
    }

    /// Refuses a pool in which `protocols` could come to wait for ever for their own buffers.
    pub fn check_room_for(&self, protocols: &str) -> Result<()> {
        if self.limit >= LEAST_FOR_PROTOCOLS {
            self.has_protocols.store(true, Relaxed);
            return Ok(());
        }
        let least = ByteSize(LEAST_FOR_PROTOCOLS);
        let message = format!("{protocols} need a pool of {least}: {}", self.advice());
        Err(Error::new(ErrorKind::PoolExhausted, message))
    }

    /// How many buffers of `size` bytes the limit has room for.
    pub fn room_for(&self, size: usize) -> usize {
        if size > self.largest { 0 } else { self.limit / Class::of(size).size() }
    }

    /// A slot with room for `size` bytes, if one is free and nobody holds the lock or waits.
    #[inline]
    pub fn take_at_hand(&self, size: usize) -> Option<Taken> {
        let class = Class::try_of(size)?;
        self.store().free.try_lock().filter(|free| !free.has_waiters)?.of(class).pop().map(Taken)
    }

    /// A slot with room for `size` bytes, or `None` if the pool is spent.
    #[cold]
    fn take_slowly(&self, size: usize) -> Result<Option<Taken>> {
        Ok(self.reserve(size, 1)?.and_then(|mut reserved| reserved.list.pop().map(Taken)))
    }

    /// An empty buffer with room for `size` bytes, or `None` if the pool is spent.
    #[inline]
    pub fn take(&self, size: usize) -> Result<Option<Buffer>> {
        let taken = match self.take_at_hand(size) {
            None => self.take_slowly(size)?,
            taken => taken,
        };
        // SAFETY: it was taken for this size.
        Ok(taken.map(|taken| unsafe { taken.into_buffer(size) }))
    }

    /// Whether a protocol may take `size` bytes for a message. It takes only while half of the pool is
    /// free, so that the program's own `alloc` never waits for messages that it holds.
    pub fn has_spare(&self, size: usize) -> bool {
        let is_open = |pool: &&Weak<Self>| pool.strong_count() > 0;
        let sharers =
            self.shares_limit.then(|| SHARERS.get().pools.lock().iter().filter(is_open).count());
        let wanted = size + self.overflow.allocated.load(Relaxed);
        let fits = |used: usize| used + wanted <= self.limit / 2 / sharers.unwrap_or(1).max(1);
        !self.has_waiters() && (fits(self.registered.load(Relaxed)) || fits(self.usage().in_use))
    }

    /// An empty buffer for a protocol's message, if the pool [can spare it](Self::has_spare).
    pub fn take_spare(&self, size: usize) -> Option<Buffer> {
        self.has_spare(size).then(|| self.take(size).ok().flatten()).flatten()
    }

    /// An empty buffer in ordinary memory. It is registered where that pins nothing, and then serves
    /// like any other.
    pub fn overflow(&self, size: usize) -> Result<Buffer> {
        self.take_overflow(size, !self.locks_memory(), None)
    }

    /// Replaces the pool's memory in `buffers` by copies in ordinary memory, as far as there is any.
    pub fn move_out(&self, buffers: &mut impl Gather) {
        buffers.each_span_mut(&mut |span| {
            if let Some(Ok(mut copy)) = span.is_pooled().then(|| self.overflow(span.capacity())) {
                copy.extend_from_slice(span.bytes());
                *span = copy.0;
            }
        });
    }

    pub fn take_spare_or_overflow(&self, size: usize) -> Result<Buffer> {
        self.take_spare(size).map_or_else(|| self.overflow(size), Ok)
    }

    /// Likewise, but a small buffer that is free already is not worth a look at the whole pool.
    #[inline]
    pub fn take_for_copy(&self, size: usize) -> Result<Buffer> {
        match (size <= SMALL).then(|| self.take_at_hand(size)).flatten() {
            // SAFETY: it was taken for this size.
            Some(taken) => Ok(unsafe { taken.into_buffer(size) }),
            None => self.take_spare_or_overflow(size),
        }
    }

    /// One of the few buffers that progress depends on, so it is registered beside a spent pool.
    /// Each connection may need some, so they do not count against what `alloc` may have.
    pub fn take_vital(&self, size: usize) -> Result<Buffer> {
        self.take(size).ok().flatten().map_or_else(|| self.take_overflow(size, true, None), Ok)
    }

    /// A copy in ordinary memory.
    pub fn copy_out(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut copy = self.overflow(bytes.len())?;
        copy.extend_from_slice(bytes);
        Ok(copy)
    }

    /// Whether an `alloc` of `size` bytes that finds no room may go beside the pool: if what keeps it
    /// out is the way that buffers lie, or what the protocols hold.
    pub fn has_room_beside(&self, size: usize) -> bool {
        let bound = self.limit * if self.has_protocols() { 2 } else { 1 };
        let used = self.usage().in_use + self.overflow.allocated.load(Relaxed);
        // A pool that is spent may have wasted a quarter on the ends of slabs and arenas.
        bound.checked_sub(size).is_some_and(|left| used <= left / 4 * 3)
    }

    /// A buffer in ordinary memory for `alloc`. It counts towards [`Self::has_room_beside`].
    pub fn take_beside(&self, size: usize, registered: bool) -> Result<Buffer> {
        self.take_overflow(
            size,
            registered,
            Some(Charge::new(&self.overflow.allocated, size.max(64))),
        )
    }

    fn take_overflow(
        &self,
        size: usize,
        registered: bool,
        charge: Option<Charge>,
    ) -> Result<Buffer> {
        let buffer = self.overflow.take(&self.fabric, size, registered, charge)?;
        if self.overflow.count.fetch_add(1, Relaxed) == 0 {
            let advice = self.advice();
            crate::log::warn!(
                "the pool is short, so messages use ordinary memory, which is slower: {advice}"
            );
        }
        Ok(buffer)
    }

    pub fn locks_memory(&self) -> bool {
        self.fabric.info().capabilities.locks_memory
    }

    pub fn has_protocols(&self) -> bool {
        self.has_protocols.load(Relaxed)
    }

    pub fn has_waiters(&self) -> bool {
        self.store().free.lock().has_waiters
    }

    pub fn set_has_waiters(&self, has_waiters: bool) {
        self.store().free.lock().has_waiters = has_waiters;
    }

    /// Fails if the limit can never allow `count` buffers of `size` bytes.
    pub fn check_possible(&self, size: usize, count: usize) -> Result<()> {
        if count > self.room_for(size) { Err(self.never(size, count)) } else { Ok(()) }
    }

    /// Locks the pool with `count` buffers of `size` bytes free, or gives `None` if it is spent.
    #[inline]
    pub fn reserve(&self, size: usize, count: usize) -> Result<Option<Reserved<'_>>> {
        if size > self.largest {
            return Err(self.never(size, count));
        }
        let class = Class::of(size);
        loop {
            let mut free = self.store().free.lock();
            let list = *free.of(class);
            if list.len() >= count {
                return Ok(Some(Reserved { free, class, list, size: size as u32, count }));
            }
            drop(free);
            if !self.grow(class, count)? {
                return Ok(None);
            }
        }
    }

    /// Frees buffers, with one lock for each run of this pool's of one size class.
    // On its own it has the registers for a tight loop.
    #[inline(never)]
    pub fn free_many(&self, mut spans: impl Iterator<Item = Span>) {
        let mut next = spans.next();
        while let Some(first) = next {
            next = match first.slot().store == Some(self.store.cast()) {
                true => self.free_run(first, &mut spans),
                false => {
                    drop(first);
                    spans.next()
                }
            };
        }
    }

    /// Frees `first`, which is of this pool, and those after it that are alike. Gives the next.
    #[inline]
    fn free_run(&self, first: Span, rest: &mut impl Iterator<Item = Span>) -> Option<Span> {
        let (class, home) = (first.slot().class, first.slot().home);
        let mut free = self.store().free.lock();
        // A local copy stays in registers.
        let mut list = *free.of(class);
        let mut put = |span: Span| {
            if let Some(slot) = span.release() {
                // SAFETY: the slot is of this store and class, and its last view is gone.
                unsafe { list.push(slot) };
            }
        };
        put(first);
        let other = rest.find_map(|span| {
            if span.slot().home == home {
                put(span);
                None
            } else {
                Some(span)
            }
        });
        *free.of(class) = list;
        if free.watch != Watch::Nothing {
            // SAFETY: the guard is this store's, and this is its allocator.
            unsafe { Store::announce(self.store, free) };
        }
        other
    }

    /// Like [`Self::free_many`], for buffers of which neighbours are often slices of one.
    #[inline]
    pub fn free_slices(&self, mut spans: impl Iterator<Item = Span>) {
        // With a `Peekable`, the optimiser branches on its unset item, which memcheck reports.
        let mut next = spans.next();
        self.free_many(std::iter::from_fn(move || {
            next.take().inspect(|span| next = span.absorb(&mut spans))
        }));
    }

    /// Frees the buffers of `lists` with one lock. Those of other pools wait in `others` until it
    /// is left.
    #[inline(never)]
    pub fn free_lists(&self, lists: impl Iterator<Item = impl Gather>, others: &mut Vec<Span>) {
        let mut free = self.store().free.lock();
        // A local copy of the last class's list stays in registers.
        let mut class = Class::of(0);
        let mut list = *free.of(class);
        for parts in lists {
            parts.into_each(&mut |part| {
                if part.0.slot().store != Some(self.store.cast()) {
                    return others.push(part.0);
                }
                if part.0.slot().class != class {
                    *free.of(class) = list;
                    class = part.0.slot().class;
                    list = *free.of(class);
                }
                if let Some(slot) = part.0.release() {
                    // SAFETY: the slot is of this store and class, and its last view is gone.
                    unsafe { list.push(slot) };
                }
            });
        }
        *free.of(class) = list;
        // SAFETY: the guard is this store's, and this is its allocator.
        unsafe { Store::announce(self.store, free) };
        others.clear();
    }

    /// Whether `count` slots of `class` are worth looking for again.
    #[cold]
    fn grow(&self, class: Class, count: usize) -> Result<bool> {
        self.check_possible(class.size(), count)?;
        let has_grown = self.grow_within_limit(class, count)? || self.trim_others();
        self.registered.store(self.store().arenas.lock().registered(), Relaxed);
        Ok(has_grown)
    }

    /// Has the pools that share its limit give up what they do not use, and says whether any did.
    fn trim_others(&self) -> bool {
        let pools = self.shares_limit.then(|| SHARERS.get().pools.lock().clone());
        let mut others = pools.iter().flatten().filter_map(Weak::upgrade);
        let trim = |other: Arc<Self>| {
            !std::ptr::eq(&*other, self) && other.store().arenas.lock().trim(&other.store().free)
        };
        others.any(trim)
    }

    fn grow_within_limit(&self, class: Class, count: usize) -> Result<bool> {
        let store = self.store();
        let mut arenas = store.arenas.lock();
        let enough = || store.free.lock().of(class).len() >= count;
        // When the system refuses more memory, a ring still waits for what comes back.
        let wanted = |_: &Error| store.free.lock().watch = Watch::Wanted;
        if enough() || arenas.grow(&store.free, self.store.cast(), class).inspect_err(wanted)? {
            return Ok(true);
        }
        // Whatever comes back from here on is announced; look once more for what came before.
        let mut free = store.free.lock();
        free.watch = Watch::Wanted;
        let idle = count > 1 && free.of(class).len() < count && arenas.bytes_in_use(&free) == 0;
        drop(free);
        if enough() || arenas.grow(&store.free, self.store.cast(), class)? {
            return Ok(true);
        }
        if idle && !self.shares_limit {
            // Nothing can come back, so waiting would be for ever: the arenas' ends waste too much.
            return Err(self.never(class.size(), count));
        }
        Ok(false)
    }

    #[cold]
    fn never(&self, size: usize, count: usize) -> Error {
        let times = if count == 1 { String::new() } else { format!("{count} buffers of ") };
        let reason =
            if size > MAX_SIZE { "a buffer holds at most 2 GiB".into() } else { self.advice() };
        Error::new(
            ErrorKind::TooLarge,
            format!("cannot allocate {times}{}: {reason}", ByteSize(size)),
        )
    }

    fn advice(&self) -> String {
        format!(
            "the pool's limit is {}. Raise it (`DeviceBuilder::pool_limit`), \
             and on a card the locked-memory limit (`ulimit -l`) with it",
            ByteSize(self.limit)
        )
    }

    pub fn usage(&self) -> PoolUsage {
        let arenas = self.store().arenas.lock();
        let in_use = arenas.bytes_in_use(&self.store().free.lock());
        PoolUsage {
            limit: self.limit,
            registered: arenas.registered(),
            in_use,
            overflows: self.overflow.count.load(Relaxed),
        }
    }
}

/// A slot off its free list. Unlike a buffer it fits a register, so a rare path that gives one
/// costs the usual path nothing.
#[must_use = "it is lost to the pool unless it becomes a buffer"]
pub(crate) struct Taken(NonNull<Slot>);

impl Taken {
    /// # Safety
    /// It was taken for `size` bytes.
    #[inline]
    pub unsafe fn into_buffer(self, size: usize) -> Buffer {
        // SAFETY: a free slot has one count, and its class has `size` bytes.
        Buffer(unsafe { Span::whole(self.0, size as u32) })
    }
}

/// The pool's lock, held while buffers of one size are taken. Be brief, and drop no buffer meanwhile.
pub(crate) struct Reserved<'a> {
    free: BriefGuard<'a, FreeLists>,
    class: Class,
    /// A local copy stays in registers.
    list: FreeList,
    size: u32,
    count: usize,
}

impl Reserved<'_> {
    /// The buffers that were asked for. Those that are not taken stay in the pool.
    #[inline]
    pub fn buffers(mut self) -> impl ExactSizeIterator<Item = Buffer> {
        (0..self.count).map(move |_| self.take())
    }

    #[inline]
    fn take(&mut self) -> Buffer {
        // SAFETY: the list had `count` slots, each free with one count and `size` bytes.
        Buffer(unsafe { Span::whole(self.list.pop().unwrap_unchecked(), self.size) })
    }
}

impl Drop for Reserved<'_> {
    #[inline]
    fn drop(&mut self) {
        *self.free.of(self.class) = self.list;
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        // SAFETY: the store came from a `Box`, and this is its one allocator.
        unsafe { Store::close(self.store) };
    }
}

/// Room for the largest buffer and as much again; under a locked-memory limit, three quarters of
/// that, because the card's queues count against it too.
fn default_limit(locked: Option<usize>) -> usize {
    let roomy = usize::try_from(4u64 << 30).unwrap_or(1 << 30);
    locked.map_or(roomy, |locked| (locked / 4 * 3).clamp(ARENA_STEP, roomy))
}
