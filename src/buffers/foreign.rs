//! The slot of memory that is not the pool's: the user's own, or overflow.

use super::{
    class::Class,
    slot::{Domain, Slot},
};
use crate::{
    address::LocalKey,
    fabric::{Fabric, Region},
    sync::atomic::AtomicU32,
};
use std::{any::Any, cell::Cell, ptr::NonNull, sync::Arc};

/// The slot comes first, so that a pointer to it is one to the whole.
#[repr(C)]
pub(super) struct Foreign {
    slot: Slot,
    /// Dropped before the owner, so the device lets go first.
    pub region: Option<Box<dyn Region>>,
    /// A `Vec` of the one owner: unlike a `Box`, moving it leaves pointers into it valid.
    pub owner: Box<dyn Any + Send>,
    _fabric: Arc<dyn Fabric>,
}

impl Foreign {
    /// Gives the slot, with one count.
    pub fn leak(
        fabric: &Arc<dyn Fabric>,
        region: Option<Box<dyn Region>>,
        owner: Box<dyn Any + Send>,
        start: NonNull<u8>,
        writable: bool,
    ) -> NonNull<Slot> {
        let slot = Slot {
            spans: AtomicU32::new(1),
            key: region.as_ref().map_or(LocalKey::new(0), |region| region.key()),
            domain: if region.is_some() { Domain::of(fabric) } else { Domain::UNREGISTERED },
            start,
            store: None,
            next: Cell::new(None),
            home: 0,
            slab: 0,
            class: Class::of(0),
            writable,
            is_charged: false,
        };
        let foreign = Self { slot, region, owner, _fabric: fabric.clone() };
        NonNull::from(Box::leak(Box::new(foreign))).cast()
    }

    /// # Safety
    /// The slot heads a `Foreign`, and the caller gives up its one count.
    #[cold]
    pub unsafe fn free(slot: NonNull<Slot>) {
        // SAFETY: the caller's terms; `leak` made the `Box`.
        let foreign = unsafe { Box::from_raw(slot.cast::<Self>().as_ptr()) };
        crate::defer::until_unlocked(move || drop(foreign));
    }
}
