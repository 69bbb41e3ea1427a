//! Ownership of rdma-core's objects, and its three ways of reporting a failure.

use super::sys::*;
use rustix::process::{Pid, getpid};
use std::{
    ffi::{c_char, c_int},
    io,
    os::fd::BorrowedFd,
    ptr::NonNull,
};

/// An object that rdma-core makes, and that any thread may use or destroy.
pub(super) trait Object {
    /// # Safety
    /// `raw` is live, and is not used again if this succeeds.
    unsafe fn destroy(raw: *mut Self) -> io::Result<()>;
}

macro_rules! objects {
    ($($object:ty: $destroy:ident,)*) => {$(
        impl Object for $object {
            unsafe fn destroy(raw: *mut Self) -> io::Result<()> {
                // SAFETY: the caller's promise.
                check(unsafe { $destroy(raw) })
            }
        }
    )*};
}

objects! {
    ibv_context: ibv_close_device,
    ibv_pd: ibv_dealloc_pd,
    ibv_td: ibv_dealloc_td,
    ibv_mr: ibv_dereg_mr,
    ibv_mw: ibv_dealloc_mw,
    ibv_ah: ibv_destroy_ah,
    ibv_comp_channel: ibv_destroy_comp_channel,
    ibv_cq: ibv_destroy_cq,
    ibv_qp: ibv_destroy_qp,
    ibv_srq: ibv_destroy_srq,
    rdma_cm_id: rdma_destroy_id,
}

impl Object for rdma_event_channel {
    unsafe fn destroy(raw: *mut Self) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { rdma_destroy_event_channel(raw) };
        Ok(())
    }
}

/// Destroys its object when dropped. Its holder keeps the object's parents alive until then.
pub(super) struct Owned<T: Object> {
    raw: NonNull<T>,
    maker: Pid,
}

// SAFETY: rdma-core's calls are thread-safe, and its objects are tied to no thread.
unsafe impl<T: Object> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Object> Sync for Owned<T> {}

impl<T: Object> Owned<T> {
    /// Takes what a creating call has just returned, or its `errno` if that is null.
    ///
    /// # Safety
    /// `raw` is null, or a live object that nothing else destroys.
    pub unsafe fn new(raw: *mut T) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, maker: getpid() })
    }

    #[inline]
    pub fn raw(&self) -> NonNull<T> {
        self.raw
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// Whether this is a forked child, where the kernel's object is still the parent's.
    pub fn is_inherited(&self) -> bool {
        self.maker != getpid()
    }

    /// Destroys the object in `slot` now, to learn whether that worked. If not, it stays there.
    pub fn destroy(slot: &mut Option<Self>) -> io::Result<()> {
        if let Some(owned) = slot {
            // SAFETY: on success it is forgotten next.
            unsafe { owned.release() }?;
        }
        std::mem::forget(slot.take());
        Ok(())
    }

    /// # Safety
    /// The object is not used again if this succeeds.
    unsafe fn release(&mut self) -> io::Result<()> {
        // SAFETY: the object is ours; the rest is the caller's promise.
        if self.is_inherited() { Ok(()) } else { unsafe { T::destroy(self.as_ptr()) } }
    }
}

impl<T: Object> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        if let Err(cause) = unsafe { self.release() } {
            crate::log::warn!(object = std::any::type_name::<T>(), %cause, "cannot destroy");
        }
    }
}

/// Reads a status that is an `errno`, or -1 with `errno` set, or (some providers) a negated one.
#[inline]
pub(super) fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Whether a failure means that the library, the kernel or the card lacks the call.
pub(super) fn is_unsupported(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT))
}

/// Whether a failed read of an event channel means only that it is empty for now.
pub(super) fn is_empty(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}

/// The text in a C structure's array.
pub(super) fn text(array: &[c_char]) -> String {
    let bytes = array.iter().map(|unit| unit.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}

/// A C structure of integers and raw pointers.
///
/// # Safety
/// All zeros is a value of the type.
pub(super) unsafe trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: the implementor's promise.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! plain {
    ($($structure:ty),*) => {$(
        // SAFETY: it holds only integers and raw pointers.
        unsafe impl Plain for $structure {}
    )*};
}

plain!(ibv_device_attr, ibv_port_attr, ibv_gid_entry, ibv_ah_attr, ibv_qp_attr, ibv_qp_init_attr);
plain!(ibv_send_wr, ibv_recv_wr, rdma_conn_param, ibv_cq_init_attr_ex, ibv_parent_domain_init_attr);
