//! Memory regions: arenas and the user's memory for local use, and one more for each window.

use super::sys::{
    ibv_access_flags as Rights, ibv_mr, ibv_reg_dmabuf_mr, ibv_reg_mr, ibv_reg_mr_iova2,
};
use super::{
    context::Context,
    handle::{Owned, is_unsupported},
};
use crate::{
    Result,
    address::{LocalKey, RemoteAddress, RemoteKey},
    error::ByteSize,
    fabric::{Access, Exposure, HUGE_PAGE, Mapping, Region, region::Handle},
};
use std::{
    ffi::c_void,
    io,
    num::NonZero,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::NonNull,
    sync::Arc,
};

pub(super) const READ_ONLY: Rights = Rights(0);
pub(super) const WRITABLE: Rights = Rights::IBV_ACCESS_LOCAL_WRITE;

/// Lets the bus reorder the card's accesses. A completion still follows all of them, so only a
/// `Window`, whose WRITEs must land in order, cannot have it.
pub(super) const RELAXED: Rights = Rights::IBV_ACCESS_RELAXED_ORDERING;

/// Those of memory that the card may write. Only that can take windows, as the kernel pins it for
/// writing then.
pub(super) fn writable_rights(context: &Context) -> Rights {
    if context.has_windows { WRITABLE | Rights::IBV_ACCESS_MW_BIND } else { WRITABLE }
}

pub(super) struct Registration {
    handle: Option<Owned<ibv_mr>>,
    takes_windows: bool,
    /// Its provenance is exposed.
    start: NonZero<usize>,
    local_key: LocalKey,
    remote_key: RemoteKey,
    mapping: Option<Mapping>,
    context: Arc<Context>,
}

impl Registration {
    /// Of new memory.
    pub fn with_rights(context: &Arc<Context>, len: usize, rights: Rights) -> Result<Self> {
        let mapping = Mapping::new(len)?;
        context.node.inspect(|node| node.prefer(mapping.start(), len));
        // SAFETY: the registration keeps the mapping.
        let mut arena = unsafe { Self::new(context, mapping.start(), len, rights) }?;
        arena.mapping = Some(mapping);
        Ok(arena)
    }

    /// # Safety
    /// The memory stays mapped, and fit for `rights`, as long as it is registered.
    pub unsafe fn new(
        context: &Arc<Context>,
        start: NonNull<u8>,
        len: usize,
        rights: Rights,
    ) -> Result<Self> {
        let (domain, address) = (context.domain.as_ptr(), start.as_ptr().cast::<c_void>());
        // SAFETY: the caller's promise; the domain is live, and the region is new.
        let handle = unsafe {
            let iova = address.addr() as u64;
            match Owned::new(ibv_reg_mr_iova2(domain, address, len, iova, rights.0)) {
                // The call and the flag came with rdma-core 28, and a provider may refuse the flag.
                Err(cause)
                    if is_unsupported(&cause) || cause.raw_os_error() == Some(libc::EINVAL) =>
                {
                    Owned::new(ibv_reg_mr(domain, address, len, (rights.0 & !RELAXED.0) as i32))
                }
                outcome => outcome,
            }
        };
        address.expose_provenance();
        Self::wrap(context, handle, rights, start.addr(), format_args!("{}", ByteSize(len)))
    }

    pub fn of_dmabuf(
        context: &Arc<Context>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        // Any address will do that is not 0 and lies at the same place in its page as `offset`.
        let start = const { NonZero::new(HUGE_PAGE).unwrap() } | offset as usize;
        let (domain, address) = (context.domain.as_ptr(), start.get() as u64);
        let rights = remote_rights(access) | writable_rights(context);
        // SAFETY: the domain is live, the region is new, and the kernel keeps the dma-buf.
        let handle = unsafe {
            let (fd, rights) = (fd.as_raw_fd(), rights.0 as i32);
            Owned::new(ibv_reg_dmabuf_mr(domain, offset, len, address, fd, rights))
        };
        Self::wrap(context, handle, rights, start, format_args!("{} of a dma-buf", ByteSize(len)))
    }

    fn wrap(
        context: &Arc<Context>,
        handle: io::Result<Owned<ibv_mr>>,
        rights: Rights,
        start: NonZero<usize>,
        what: std::fmt::Arguments<'_>,
    ) -> Result<Self> {
        let handle = handle
            .map_err(|cause| context.pinning_error(format_args!("register {what}"), cause))?;
        // SAFETY: the region is live, and the library no longer writes to it.
        let ibv_mr { lkey, rkey, .. } = unsafe { *handle.as_ptr() };
        Ok(Self {
            handle: Some(handle),
            takes_windows: rights.0 & Rights::IBV_ACCESS_MW_BIND.0 != 0,
            start,
            local_key: LocalKey::new(lkey),
            remote_key: RemoteKey::new(rkey),
            mapping: None,
            context: Arc::clone(context),
        })
    }

    /// Once this has succeeded the card has finished with the memory.
    fn deregister(&mut self) -> Result<()> {
        self.context.destroy(&mut self.handle, "deregister memory")
    }
}

/// What a region or a queue pair needs in order to grant `access` to peers.
pub(super) fn remote_rights(access: Access) -> Rights {
    let rights = [
        (Access::READ, Rights::IBV_ACCESS_REMOTE_READ),
        (Access::WRITE, Rights::IBV_ACCESS_REMOTE_WRITE),
        (Access::ATOMIC, Rights::IBV_ACCESS_REMOTE_ATOMIC),
    ];
    let granted = rights.into_iter().filter(|&(right, _)| access.contains(right));
    granted.fold(READ_ONLY, |all, (_, right)| all | right)
}

impl Region for Registration {
    fn start(&self) -> NonNull<u8> {
        self.local()
    }

    fn key(&self) -> LocalKey {
        self.local_key
    }

    fn handle(&self) -> Option<Handle> {
        let handle = self.handle.as_ref().filter(|_| self.takes_windows)?;
        Some(Handle(handle.as_ptr().expose_provenance()))
    }
}

impl Exposure for Registration {
    fn key(&self) -> RemoteKey {
        self.remote_key
    }

    fn address(&self) -> RemoteAddress {
        RemoteAddress::new(self.start.get() as u64)
    }

    fn local(&self) -> NonNull<u8> {
        let start = std::ptr::with_exposed_provenance_mut(self.start.get());
        NonNull::new(start).expect("an address that is not 0")
    }

    fn try_revoke(&mut self) -> Result<bool> {
        self.deregister().map(|()| true)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Err(error) = self.deregister() {
            crate::log::error!(%error, "registered memory is leaked");
            std::mem::forget((self.handle.take(), self.mapping.take()));
        }
    }
}
