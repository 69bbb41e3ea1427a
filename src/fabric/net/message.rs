//! One `sendmsg`, as either engine issues it.

use crate::fabric::tcp::length_or_errno;
use rustix::{io::Errno, net::SocketAddrAny};
use std::{
    net::SocketAddr,
    os::fd::{AsRawFd, BorrowedFd, RawFd},
};

pub(super) const SEND_FLAGS: i32 = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

pub(super) struct Message {
    pub fd: RawFd,
    /// The bytes that the socket took.
    pub outcome: Result<usize, Errno>,
    header: libc::msghdr,
    destination: Option<SocketAddrAny>,
    segments: Option<Control<u16>>,
}

/// A control message with one small value.
#[repr(C)]
pub(super) struct Control<T> {
    pub header: libc::cmsghdr,
    pub value: T,
}

// SAFETY: the pointers are only followed in `send`, whose caller vouches for them.
unsafe impl Send for Message {}

impl<T: Default> Control<T> {
    pub fn empty() -> Self {
        // SAFETY: zeros are a valid `cmsghdr`.
        Self { header: unsafe { std::mem::zeroed() }, value: T::default() }
    }
}

/// A header that names `parts` and nothing else.
pub(super) fn header_of(parts: *const [libc::iovec]) -> libc::msghdr {
    // SAFETY: zeros are a valid `msghdr`.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = parts.cast::<libc::iovec>().cast_mut();
    header.msg_iovlen = parts.len() as _;
    header
}

impl Message {
    #[inline]
    pub fn new(fd: BorrowedFd<'_>, parts: &[libc::iovec]) -> Self {
        let (fd, header) = (fd.as_raw_fd(), header_of(parts));
        Self { fd, outcome: Err(Errno::AGAIN), header, destination: None, segments: None }
    }

    /// As one datagram, or with a `segment` size as many as the kernel cuts it into.
    pub fn to(mut self, destination: SocketAddr, segment: Option<u16>) -> Self {
        self.destination = Some(destination.into());
        self.segments = segment.map(|value| {
            let mut control = Control { value, ..Control::empty() };
            control.header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<u16>()) as _;
            control.header.cmsg_level = libc::SOL_UDP;
            control.header.cmsg_type = libc::UDP_SEGMENT;
            control
        });
        self
    }

    /// The kernel's view of it, which is valid until the message moves.
    pub fn header(&mut self) -> *const libc::msghdr {
        if let Some(destination) = &self.destination {
            self.header.msg_name = destination.as_ptr().cast_mut().cast();
            self.header.msg_namelen = destination.addr_len();
        }
        if let Some(control) = &mut self.segments {
            self.header.msg_control = std::ptr::from_mut(control).cast();
            self.header.msg_controllen = size_of::<Control<u16>>() as _;
        }
        &self.header
    }

    /// # Safety
    /// The socket is still open, and the parts and what they point to are still readable.
    #[inline]
    pub unsafe fn send(&mut self) {
        // SAFETY: the caller's promise. A single part skips the kernel's copy of the header.
        self.outcome = length_or_errno(unsafe {
            if self.header.msg_iovlen == 1 && self.destination.is_none() {
                let part = *self.header.msg_iov;
                libc::send(self.fd, part.iov_base, part.iov_len, SEND_FLAGS)
            } else {
                libc::sendmsg(self.fd, self.header(), SEND_FLAGS)
            }
        });
    }
}
