//! The counted header behind every buffer.

use super::class::Class;
use crate::{
    address::LocalKey,
    fabric::Fabric,
    sync::atomic::{AtomicU32, Ordering, fence},
};
use std::{cell::Cell, ptr::NonNull, sync::Arc};

/// Tells open devices apart. A slot keeps its device open, so no other can take the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Domain(usize);

impl Domain {
    /// Of ordinary memory, which no device knows. A protocol sends it by copying.
    pub(crate) const UNREGISTERED: Self = Self(0);

    pub(crate) fn of(fabric: &Arc<dyn Fabric>) -> Self {
        Self(Arc::as_ptr(fabric).addr())
    }

    /// Whether a protocol on this device can send memory of `other`, if need be by copying it.
    #[inline]
    pub(crate) fn admits(self, other: Self) -> bool {
        other == self || other == Self::UNREGISTERED
    }
}

/// The header of one allocation. It lies apart from the bytes, out of any device's reach.
pub(super) struct Slot {
    /// The spans that view it. A free slot keeps 1, so that allocating need not write it.
    pub spans: AtomicU32,
    pub key: LocalKey,
    pub domain: Domain,
    pub start: NonNull<u8>,
    /// The `Store` that owns it. `None` for the user's own memory, whose slot heads a `Foreign`.
    pub store: Option<NonNull<()>>,
    /// The next free slot, under the store's lock.
    pub next: Cell<Option<NonNull<Slot>>>,
    /// Equal for two slots exactly if they have the same store and class.
    pub home: usize,
    pub slab: u32,
    pub class: Class,
    pub writable: bool,
    /// It counts against a pool's limit: it lies in the pool, or `alloc` put it beside that.
    pub is_charged: bool,
}

impl Slot {
    /// Gives up one count, and says whether it was the last.
    #[inline]
    pub fn count_down(&self) -> bool {
        if self.spans.load(Ordering::Acquire) == 1 {
            return true;
        }
        crate::sync::unlikely();
        if self.spans.fetch_sub(1, Ordering::Release) != 1 {
            return false;
        }
        fence(Ordering::Acquire);
        self.spans.store(1, Ordering::Relaxed);
        true
    }
}
