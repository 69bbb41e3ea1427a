//! Memory that the user already owns, as buffers.

use super::pool::Pool;
use crate::{
    Failed, Result,
    buffers::{Buffer, SharedBuffer, Span},
};
use std::ptr::NonNull;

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
        unsafe { Span::register(self.allocator.fabric(), owner, bytes, true) }.map(Buffer)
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
        unsafe { Span::register(self.allocator.fabric(), owner, bytes, false) }.map(SharedBuffer)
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
        unsafe { Span::register(self.allocator.fabric(), vec![guard], bytes, true) }.map(Buffer)
    }
}
