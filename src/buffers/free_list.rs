//! The free slots of a pool, by size class.

use super::{class::Class, slot::Slot};
use std::ptr::NonNull;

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
    /// Calls of `alloc` wait in line, and new ones must not overtake them.
    pub has_waiters: bool,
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
