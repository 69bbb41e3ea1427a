use super::{Access, Pool, RemoteWindow};
use crate::{
    Result,
    address::{LocalKey, RemoteAddress},
    fabric::Region,
};
use std::{fmt, os::fd::AsFd};

/// Registered memory of another device, such as a GPU, that the CPU may not be able to read.
///
/// Peers reach it through [`remote`](Self::remote) until it is dropped. This has not run on
/// hardware.
#[must_use = "dropping it deregisters the memory"]
pub struct DmaBuf {
    region: Box<dyn Region>,
    remote: RemoteWindow,
}

impl Pool {
    /// Registers `len` bytes of a dma-buf from `offset`, and opens them to peers.
    ///
    /// # Safety
    /// Until the result is dropped, peers may access the memory at any time as `access` allows, so
    /// no Rust reference to a mapping of it may exist.
    ///
    /// # Errors
    /// `Unsupported` on the software fabrics, and on cards or kernels without dma-buf support.
    pub unsafe fn register_dmabuf(
        &self,
        descriptor: impl AsFd,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<DmaBuf> {
        let fabric = self.allocator.fabric();
        let (region, key) = fabric.register_dmabuf(descriptor.as_fd(), offset, len, access)?;
        let address = RemoteAddress::new(region.start().addr().get() as u64);
        Ok(DmaBuf { region, remote: RemoteWindow::new(address, len as u64, key) })
    }
}

impl DmaBuf {
    /// The handle for peers. Its address also names the memory in requests posted by hand.
    pub fn remote(&self) -> RemoteWindow {
        self.remote
    }

    /// The key for requests posted by hand.
    pub fn local_key(&self) -> LocalKey {
        self.region.key()
    }
}

impl fmt::Debug for DmaBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DmaBuf").field(&self.remote).finish()
    }
}
