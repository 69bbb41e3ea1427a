//! Making the regions that transfers use.

use super::handle::Device;
use crate::{Result, memory::Region};
use std::{os::fd::AsFd, ptr::NonNull};

impl Device {
    /// Makes a [`Region`] of memory that you own, with no copy: a `Vec<u8>`, a writable mapping, or a
    /// pool's [`Buffer`](crate::memory::Buffer). [`Region::into_memory`] gives it back.
    ///
    /// Each card pins every page, on the calling thread, so do it once. If a card refuses, as above
    /// the locked-memory limit, a warning is logged, and transfers copy the bytes through frames.
    pub fn register<M: AsMut<[u8]> + Send + 'static>(&self, memory: M) -> Region {
        self.pool.register_region(memory, true, |memory| NonNull::from(memory.as_mut()))
    }

    /// Like [`register`](Self::register), for memory that is only read, such as a read-only mapped
    /// file. A card writes it to a peer with no copy, but a peer's reads of it are copied.
    pub fn register_read_only<M: AsRef<[u8]> + Send + 'static>(&self, memory: M) -> Region {
        self.pool.register_region(memory, false, |memory| NonNull::from((*memory).as_ref()))
    }

    /// A [`Region`] of `len` new bytes, all zero, which do not count against the pool's limit. A peer
    /// on this host can map them, which saves it one of two copies.
    ///
    /// ```
    /// let region = verbline::Device::open_default()?.alloc_region(1 << 20)?;
    /// assert_eq!(region.len(), 1 << 20);
    /// # Ok::<(), verbline::Error>(())
    /// ```
    ///
    /// # Errors
    /// `OutOfResources` if the system has no such room.
    pub fn alloc_region(&self, len: usize) -> Result<Region> {
        self.pool.allocate_region(len)
    }

    /// A [`Region`] of `len` bytes of a dma-buf from `offset`, such as a GPU's memory. Only cards reach
    /// it. This has not run on hardware.
    ///
    /// # Safety
    /// While a lease or a transfer uses some of its bytes, no Rust reference to a mapping of them may
    /// exist.
    ///
    /// # Errors
    /// `Unsupported` unless a card with memory windows takes it.
    pub unsafe fn register_dmabuf(
        &self,
        descriptor: impl AsFd,
        offset: u64,
        len: usize,
    ) -> Result<Region> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.pool.dmabuf_region(descriptor.as_fd(), offset, len) }
    }
}
