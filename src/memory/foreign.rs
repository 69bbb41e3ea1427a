//! Memory that the user already owns, as buffers.

use super::{
    Buffer, Domain, Pool, SharedBuffer, Span,
    class::{Class, MAX_SIZE},
    slot::Slot,
};
use crate::{
    Error, ErrorKind, Failed, Result,
    error::ByteSize,
    fabric::{Fabric, Region},
    sync::atomic::AtomicU32,
};
use std::{any::Any, cell::Cell, ptr::NonNull, sync::Arc};

/// The slot comes first, so that a pointer to it is one to the whole.
#[repr(C)]
pub(super) struct Foreign {
    slot: Slot,
    /// Dropped before the owner, so the device lets go first.
    region: Box<dyn Region>,
    /// A `Vec` of the one owner: unlike a `Box`, moving it leaves pointers into it valid.
    owner: Box<dyn Any + Send>,
    _fabric: Arc<dyn Fabric>,
}

impl Foreign {
    /// # Safety
    /// The slot heads a `Foreign`, and the caller gives up its one count.
    #[cold]
    pub unsafe fn free(slot: NonNull<Slot>) {
        // SAFETY: the caller's terms; `register_span` made the `Box`.
        let foreign = unsafe { Box::from_raw(slot.cast::<Self>().as_ptr()) };
        crate::defer::until_unlocked(move || drop(foreign));
    }
}

impl Pool {
    /// Registers memory that you own, such as a `Vec<u8>` or a writable mapped file, as one full
    /// buffer. [`Buffer::into_memory`] gives it back. It does not count against the pool's limit.
    ///
    /// Registering is a system call that pins every page, so do it once and reuse the buffer. If
    /// the buffer is dropped while in flight, `memory` is dropped later, on whichever thread
    /// sees the completion. Its `Drop` may use the device, and a panic there harms nothing else.
    ///
    /// ```
    /// let device = verbline::Device::open_default()?;
    /// let mut buffer = device.pool().register(vec![1u8; 4096])?;
    /// buffer[0] = 2;
    /// let memory: Vec<u8> = buffer.into_memory().unwrap();
    /// assert_eq!(memory[..2], [2, 1]);
    /// # Ok::<(), verbline::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if it is empty, `TooLarge` above 2 GiB, or `LockedMemoryLimit`.
    pub fn register<M>(&self, memory: M) -> Result<Buffer, Failed<M>>
    where
        M: AsMut<[u8]> + Send + 'static,
    {
        let mut owner = vec![memory];
        let bytes = NonNull::from(owner[0].as_mut());
        // SAFETY: the owner lent these bytes exclusively, and is not touched until they are let go.
        unsafe { self.register_span(owner, bytes, true) }.map(Buffer)
    }

    /// Like [`register`](Self::register), for memory that is only sent, such as a read-only mapped
    /// file. [`SharedBuffer::into_memory`] gives it back.
    ///
    /// # Errors
    /// As for [`register`](Self::register).
    pub fn register_read_only<M>(&self, memory: M) -> Result<SharedBuffer, Failed<M>>
    where
        M: AsRef<[u8]> + Send + 'static,
    {
        let owner = vec![memory];
        let bytes = NonNull::from(owner[0].as_ref());
        // SAFETY: the owner lent these bytes for reading, and is not touched until they are let go.
        unsafe { self.register_span(owner, bytes, false) }.map(SharedBuffer)
    }

    /// Registers memory from another allocator or language as one full buffer. `guard` is dropped
    /// once the buffer and all its parts are, and the device has let go.
    ///
    /// # Safety
    /// The bytes are initialised, writable, and used through the buffer alone until `guard` is
    /// dropped or taken back with [`Buffer::into_memory`].
    ///
    /// # Errors
    /// As for [`register`](Self::register).
    pub unsafe fn register_raw<G: Send + 'static>(
        &self,
        bytes: NonNull<[u8]>,
        guard: G,
    ) -> Result<Buffer, Failed<G>> {
        // SAFETY: the caller's terms.
        unsafe { self.register_span(vec![guard], bytes, true) }.map(Buffer)
    }

    /// # Safety
    /// While the one `owner` is left alone, `bytes` are valid and nothing else writes them, nor
    /// reads them if they are `writable`.
    unsafe fn register_span<M: Send + 'static>(
        &self,
        mut owner: Vec<M>,
        bytes: NonNull<[u8]>,
        writable: bool,
    ) -> Result<Span, Failed<M>> {
        let (fabric, start, len) = (self.allocator.fabric(), bytes.cast(), bytes.len());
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
        let slot = Slot {
            spans: AtomicU32::new(1),
            key: region.key(),
            domain: Domain::of(fabric),
            start,
            store: None,
            next: Cell::new(None),
            home: 0,
            slab: 0,
            class: Class::of(0),
            writable,
        };
        let foreign = Foreign { slot, region, owner: Box::new(owner), _fabric: fabric.clone() };
        // SAFETY: the slot is new, with one count and `len` initialised bytes.
        let mut span =
            unsafe { Span::whole(NonNull::from(Box::leak(Box::new(foreign))).cast(), len as u32) };
        span.set_len(len);
        Ok(span)
    }
}

impl Span {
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
        // SAFETY: the only view is gone, and `register_span` made the `Box`.
        let Foreign { region, owner, .. } = *unsafe { Box::from_raw(foreign.as_ptr()) };
        drop(region);
        Ok(owner.downcast::<Vec<M>>().expect("the type was checked").remove(0))
    }
}

impl Buffer {
    /// Deregisters memory from [`Pool::register`] and gives it back whole.
    ///
    /// # Errors
    /// Gives the buffer back if it was not registered as an `M`, or another part of it is alive.
    pub fn into_memory<M: 'static>(self) -> Result<M, Self> {
        self.0.into_memory().map_err(Self)
    }
}

impl SharedBuffer {
    /// Deregisters memory from [`Pool::register`] or [`Pool::register_read_only`] and gives it back.
    ///
    /// # Errors
    /// Gives the buffer back if it was not registered as an `M`, or a clone or slice is alive.
    pub fn into_memory<M: 'static>(self) -> Result<M, Self> {
        self.0.into_memory().map_err(Self)
    }
}
