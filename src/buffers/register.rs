//! Turning the user's own memory into a buffer, and back.

use super::{Buffer, SharedBuffer, Span, class::MAX_SIZE, foreign::Foreign};
use crate::{Error, ErrorKind, Failed, Result, error::ByteSize, fabric::Fabric};
use std::{ptr::NonNull, sync::Arc};

impl Span {
    /// # Safety
    /// While the one `owner` is left alone, `bytes` are valid and nothing else writes them, nor
    /// reads them if they are `writable`.
    pub(crate) unsafe fn register<M: Send + 'static>(
        fabric: &Arc<dyn Fabric>,
        mut owner: Vec<M>,
        bytes: NonNull<[u8]>,
        writable: bool,
    ) -> Result<Span, Failed<M>> {
        let (start, len) = (bytes.cast(), bytes.len());
        let region = match len {
            0 => Err(Error::invalid("cannot register 0 bytes")),
            // SAFETY: the region is dropped before the owner.
            1..=MAX_SIZE => unsafe { fabric.register(start, len, writable) },
            _ => Err(Error::new(
                ErrorKind::TooLarge,
                format!("cannot register {}: register it in parts of up to 2 GiB", ByteSize(len)),
            )),
        };
        let region = region.map_err(|error| Failed::new(error, owner.remove(0)))?;
        let slot = Foreign::leak(fabric, Some(region), Box::new(owner), start, writable);
        // SAFETY: the slot is new, with one count and `len` initialised bytes.
        let mut span = unsafe { Span::whole(slot, len as u32) };
        span.set_len(len);
        Ok(span)
    }

    fn into_memory<M: 'static>(self) -> Result<M, Self> {
        if self.slot().store.is_some() || !self.is_unique() {
            return Err(self);
        }
        let foreign = self.slot_pointer().cast::<Foreign>();
        // SAFETY: a slot with no store heads a `Foreign`, and this is its only view.
        if !unsafe { foreign.as_ref() }.owner.is::<Vec<M>>() {
            return Err(self);
        }
        std::mem::forget(self);
        // SAFETY: the only view is gone, and `Foreign::leak` made the `Box`.
        let Foreign { region, owner, .. } = *unsafe { Box::from_raw(foreign.as_ptr()) };
        drop(region);
        Ok(owner.downcast::<Vec<M>>().expect("the type was checked").remove(0))
    }
}

impl Buffer {
    /// Deregisters memory from [`Pool::register`](crate::memory::Pool::register) and gives it back whole.
    ///
    /// # Errors
    /// Gives the buffer back if it was not registered as an `M`, or another part of it is alive.
    pub fn into_memory<M: 'static>(self) -> Result<M, Self> {
        self.0.into_memory().map_err(Self)
    }
}

impl SharedBuffer {
    /// Deregisters memory from [`Pool::register`](crate::memory::Pool::register) or [`Pool::register_read_only`](crate::memory::Pool::register_read_only) and gives it back.
    ///
    /// # Errors
    /// Gives the buffer back if it was not registered as an `M`, or a clone or slice is alive.
    pub fn into_memory<M: 'static>(self) -> Result<M, Self> {
        self.0.into_memory().map_err(Self)
    }
}
