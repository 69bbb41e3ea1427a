//! The view of a slot's bytes that buffers share.

use super::{
    foreign::Foreign,
    slot::{Domain, Slot},
    store::Store,
};
use crate::{fabric::Sge, sync::atomic::Ordering};
use std::{mem::ManuallyDrop, ptr::NonNull};

/// A counted view of part of a slot: `len` bytes in use out of `capacity`.
#[derive(Debug)]
pub(crate) struct Span {
    slot: NonNull<Slot>,
    start: NonNull<u8>,
    len: u32,
    capacity: u32,
}

// SAFETY: the count is atomic, the link is used only under the store's lock, and the rest of a slot
// never changes. The wrappers keep to Rust's rules for the bytes, and foreign owners are `Send`.
unsafe impl Send for Span {}
// SAFETY: as above; a shared reference only reads, or adds to the count.
unsafe impl Sync for Span {}

impl Span {
    /// # Safety
    /// The caller gives up the slot's one count, and the slot has `capacity` initialised bytes.
    #[inline]
    pub(super) unsafe fn whole(slot: NonNull<Slot>, capacity: u32) -> Self {
        // SAFETY: the caller's count keeps the slot alive.
        Self { slot, start: unsafe { slot.as_ref() }.start, len: 0, capacity }
    }

    #[inline]
    pub(super) fn slot(&self) -> &Slot {
        // SAFETY: this span's count keeps the slot alive.
        unsafe { self.slot.as_ref() }
    }

    #[inline]
    pub(super) fn slot_pointer(&self) -> NonNull<Slot> {
        self.slot
    }

    #[inline]
    pub(crate) fn domain(&self) -> Domain {
        self.slot().domain
    }

    /// Whether it counts against a pool's limit.
    #[inline]
    pub(crate) fn is_pooled(&self) -> bool {
        self.slot().is_charged
    }

    #[inline]
    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Sets the length, up to the capacity. All bytes are initialised, but some may be stale.
    #[inline]
    pub(super) fn set_len(&mut self, len: usize) {
        self.len = len.min(self.capacity()) as u32;
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and written only through a `&mut Buffer` or by a
        // device while the poller holds the buffer and reads none of it.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len()) }
    }

    /// The bytes in use, for sending.
    #[inline]
    pub(crate) fn filled(&self) -> Sge {
        let address = self.start.as_ptr().expose_provenance() as u64;
        Sge { address, len: self.len, key: self.slot().key }
    }

    /// The whole capacity, for receiving.
    #[inline]
    pub(crate) fn room(&self) -> Sge {
        Sge { len: self.capacity, ..self.filled() }
    }

    /// Sets the length to what the caller knows to be within the capacity.
    ///
    /// # Safety
    /// `len` is at most the capacity.
    #[inline]
    pub(super) unsafe fn set_len_unchecked(&mut self, len: usize) {
        self.len = len as u32;
    }

    /// Drops `count` bytes from the front, or panics if there are fewer in the capacity.
    #[inline]
    #[track_caller]
    pub(super) fn skip(&mut self, count: usize) {
        assert!(count <= self.capacity(), "{count} is past a buffer of {} bytes", self.capacity);
        // SAFETY: the new start is within the slot, or at its end.
        self.start = unsafe { self.start.add(count) };
        self.len = self.len.saturating_sub(count as u32);
        self.capacity -= count as u32;
    }

    /// Drops all after the first `capacity` bytes.
    #[inline]
    pub(super) fn limit(&mut self, capacity: usize) {
        self.capacity = capacity.min(self.capacity()) as u32;
        self.len = self.len.min(self.capacity);
    }

    /// Another view of the same bytes. The caller keeps writers from overlapping.
    #[inline]
    pub(crate) fn share(&self) -> Self {
        self.count_up(1);
        Self { ..*self }
    }

    #[inline]
    fn count_up(&self, views: u16) {
        // As in `Arc`: only forgetting two thousand million views gets here.
        if self.slot().spans.fetch_add(views.into(), Ordering::Relaxed) > u32::MAX / 2 {
            std::process::abort();
        }
    }

    /// Takes a view of the first `at` bytes of the capacity off the front, or panics if there are fewer.
    #[inline]
    #[track_caller]
    pub(super) fn split_to(&mut self, at: usize) -> Self {
        let Self { slot, start, len, .. } = *self;
        self.skip(at);
        self.count_up(1);
        Self { slot, start, len: len.min(at as u32), capacity: at as u32 }
    }

    /// Takes `count` views of `len` bytes off the front. Any that the caller leaves is leaked.
    #[inline]
    pub(super) fn split_run(
        &mut self,
        len: usize,
        count: u16,
    ) -> impl Iterator<Item = Self> + use<> {
        let (slot, first) = (self.slot, self.start);
        let total = len.checked_mul(count.into()).filter(|total| *total <= self.len());
        self.skip(total.expect("a run lies within the bytes in use"));
        self.count_up(count);
        (0..usize::from(count)).map(move |index| {
            // SAFETY: the whole run is within the slot.
            let start = unsafe { first.add(index * len) };
            Self { slot, start, len: len as u32, capacity: len as u32 }
        })
    }

    /// Gives up the views at the front of `others` that are of the same slot, in one step. Gives
    /// the view after them.
    #[inline]
    pub(super) fn absorb(&self, others: &mut impl Iterator<Item = Self>) -> Option<Self> {
        let mut count = 0;
        let next = loop {
            match others.next() {
                Some(other) if other.slot == self.slot => std::mem::forget(other),
                next => break next,
            }
            count += 1;
        };
        if count > 0 {
            // This view is left, so the count stays above 0.
            self.slot().spans.fetch_sub(count, Ordering::Release);
        }
        next
    }

    #[inline]
    pub(crate) fn is_unique(&self) -> bool {
        self.slot().spans.load(Ordering::Acquire) == 1
    }

    /// Takes over `next` if it starts where these bytes end, in the same slot.
    pub(super) fn join(&mut self, next: Self) -> Result<(), Self> {
        let end = self.start.as_ptr().wrapping_add(self.len());
        if self.slot != next.slot || self.len != self.capacity || end != next.start.as_ptr() {
            return Err(next);
        }
        self.len += next.len;
        self.capacity += next.capacity;
        Ok(())
    }

    /// Gives up this view. If it was the last, the caller gets the slot with its one count.
    #[inline]
    pub(super) fn release(self) -> Option<NonNull<Slot>> {
        let this = ManuallyDrop::new(self);
        this.slot().count_down().then_some(this.slot)
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        if !self.slot().count_down() {
            return;
        }
        match self.slot().store {
            // SAFETY: this was the slot's last view, and a store outlives its slots in use.
            Some(store) => unsafe { Store::give_back(store.cast(), self.slot) },
            // SAFETY: this was the last view of a slot that heads a `Foreign`.
            None => unsafe { Foreign::free(self.slot) },
        }
    }
}
