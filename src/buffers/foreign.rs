//! The slot of memory that the user already owns.

use super::slot::Slot;
use crate::fabric::{Fabric, Region};
use std::{any::Any, ptr::NonNull, sync::Arc};

/// The slot comes first, so that a pointer to it is one to the whole.
#[repr(C)]
pub(super) struct Foreign {
    pub slot: Slot,
    /// Dropped before the owner, so the device lets go first.
    pub region: Box<dyn Region>,
    /// A `Vec` of the one owner: unlike a `Box`, moving it leaves pointers into it valid.
    pub owner: Box<dyn Any + Send>,
    pub _fabric: Arc<dyn Fabric>,
}

impl Foreign {
    /// # Safety
    /// The slot heads a `Foreign`, and the caller gives up its one count.
    #[cold]
    pub unsafe fn free(slot: NonNull<Slot>) {
        // SAFETY: the caller's terms; `register` made the `Box`.
        let foreign = unsafe { Box::from_raw(slot.cast::<Self>().as_ptr()) };
        crate::defer::until_unlocked(move || drop(foreign));
    }
}
