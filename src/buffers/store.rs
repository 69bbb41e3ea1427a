//! A pool's free lists. The store lives until its allocator and all its buffers are gone.

use super::{
    Wakeup,
    arena::Arenas,
    class::Class,
    lock::{BriefGuard, BriefLock},
    slot::Slot,
};
use crate::sync::{Mutex, Process};
use std::{ptr::NonNull, sync::Arc};

pub(super) struct Store {
    pub free: BriefLock<FreeLists>,
    /// Taken before `free`, and held while registering.
    pub arenas: Mutex<Arenas>,
    pub wakeup: Arc<Wakeup>,
    pub process: Process,
}

#[derive(Clone, Copy, Default)]
pub(super) struct FreeList {
    head: Option<NonNull<Slot>>,
    len: usize,
}

/// What the next slot to come back must set off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Watch {
    Nothing,
    /// Somebody waits for memory.
    Wanted,
    /// The allocator is gone, and so many slots are still in use.
    Closing(usize),
}

pub(super) struct FreeLists {
    pub watch: Watch,
    /// One for each value of a `u8`, which spares the bounds check.
    pub classes: [FreeList; 256],
}

// SAFETY: the lists own their slots, which nothing else reaches.
unsafe impl Send for FreeLists {}

impl FreeList {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn pop(&mut self) -> Option<NonNull<Slot>> {
        let slot = self.head?;
        // SAFETY: a listed slot is alive.
        self.head = unsafe { slot.as_ref() }.next.get();
        self.len -= 1;
        Some(slot)
    }

    /// # Safety
    /// The slot is the caller's alone, and stays alive while it is listed.
    #[inline]
    pub unsafe fn push(&mut self, slot: NonNull<Slot>) {
        // SAFETY: the caller's terms.
        unsafe { slot.as_ref() }.next.set(self.head.replace(slot));
        self.len += 1;
    }
}

impl FreeLists {
    #[inline]
    pub fn of(&mut self, class: Class) -> &mut FreeList {
        &mut self.classes[class.index()]
    }

    /// # Safety
    /// The slot is of this store, and the caller gives up its one count.
    #[inline]
    pub unsafe fn put(&mut self, slot: NonNull<Slot>) {
        // SAFETY: the caller's terms.
        unsafe { self.of(slot.as_ref().class).push(slot) }
    }
}

impl Store {
    /// # Safety
    /// The slot is of this store, and the caller gives up its one count.
    #[inline]
    pub unsafe fn give_back(this: NonNull<Self>, slot: NonNull<Slot>) {
        // SAFETY: the store outlives its slots in use, and this one counts until the lock is left.
        match unsafe { this.as_ref() }.free.try_lock() {
            // SAFETY: the caller's terms.
            Some(free) => unsafe { Self::give_back_locked(this, free, slot) },
            // SAFETY: the caller's terms.
            None => unsafe { Self::give_back_contended(this, slot) },
        }
    }

    /// # Safety
    /// As for [`Self::give_back`].
    #[cold]
    unsafe fn give_back_contended(this: NonNull<Self>, slot: NonNull<Slot>) {
        // SAFETY: as in `give_back`.
        let store = unsafe { this.as_ref() };
        // In a forked child, the lock's holder does not exist.
        if store.process.is_current() {
            // SAFETY: the caller's terms.
            unsafe { Self::give_back_locked(this, store.free.lock(), slot) };
        }
    }

    /// # Safety
    /// As for [`Self::give_back`], and `free` is this store's guard.
    #[inline]
    unsafe fn give_back_locked(
        this: NonNull<Self>,
        mut free: BriefGuard<'_, FreeLists>,
        slot: NonNull<Slot>,
    ) {
        // SAFETY: the caller's terms.
        unsafe { free.put(slot) };
        if free.watch != Watch::Nothing {
            // SAFETY: the caller's terms.
            unsafe { Self::announce(this, free) };
        }
    }

    /// Acts on the watch after a slot came back.
    ///
    /// # Safety
    /// `free` is the guard of this store, which the caller may use afterwards only if it holds the
    /// allocator.
    #[cold]
    pub unsafe fn announce(this: NonNull<Self>, mut free: BriefGuard<'_, FreeLists>) {
        match free.watch {
            Watch::Nothing => {}
            // SAFETY: the store is alive while it is locked.
            _ if !unsafe { this.as_ref() }.process.is_current() => {}
            Watch::Wanted => {
                free.watch = Watch::Nothing;
                // SAFETY: the store is alive while it is locked; after that it may not be.
                let wakeup = unsafe { this.as_ref() }.wakeup.clone();
                drop(free);
                wakeup.raise();
            }
            Watch::Closing(1) => {
                drop(free);
                // SAFETY: the allocator and the last buffer are gone, so nothing else reaches it.
                drop(unsafe { Box::from_raw(this.as_ptr()) });
            }
            Watch::Closing(in_use) => free.watch = Watch::Closing(in_use - 1),
        }
    }

    /// Frees the store now, or when its last buffer comes back.
    ///
    /// # Safety
    /// `this` came from a `Box`, and the caller is its allocator and uses it no more.
    pub unsafe fn close(this: NonNull<Self>) {
        // SAFETY: the store is alive until it is closed.
        let store = unsafe { this.as_ref() };
        if !store.process.is_current() {
            return;
        }
        let slots = store.arenas.lock().slot_count();
        let mut free = store.free.lock();
        let in_use = slots - free.classes.iter().map(FreeList::len).sum::<usize>();
        // The allocator counts as one more user, and leaves as a buffer does.
        free.watch = Watch::Closing(in_use + 1);
        // SAFETY: the guard is this store's.
        unsafe { Self::announce(this, free) };
    }
}
