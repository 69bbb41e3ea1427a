//! Where a pool's buffers return to. The store lives until its allocator and all its buffers are gone.

use super::{
    Wakeup,
    arena::Arenas,
    free_list::{FreeList, FreeLists, Watch},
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
