//! Making sockets, and the options that rustix does not set.

use crate::fabric::Descriptor;
use rustix::{
    io::Errno,
    net::{AddressFamily, SocketFlags, SocketType, getsockname, socket_with, sockopt},
};
use std::{
    net::{IpAddr, SocketAddr},
    os::fd::{AsRawFd, BorrowedFd},
};

/// A non-blocking socket of `ip`'s family.
pub(crate) fn socket_for(ip: IpAddr, kind: SocketType) -> Result<Descriptor, Errno> {
    let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Descriptor::open(|| {
        socket_with(family, kind, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)
    })
}

pub(crate) fn local_address(socket: BorrowedFd<'_>) -> Result<SocketAddr, Errno> {
    getsockname(socket)?.try_into()
}

pub(crate) fn set_option(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
    value: i32,
) -> Result<(), Errno> {
    let (from, len) = ((&raw const value).cast(), size_of::<i32>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of `value`.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, from, len) };
    length_or_errno(result as isize).map(drop)
}

/// Only the option of the socket's own family takes effect.
pub(crate) fn set_traffic_class(socket: BorrowedFd<'_>, class: u8) {
    if class != 0 {
        let _ = sockopt::set_ip_tos(socket, class);
        let _ = sockopt::set_ipv6_tclass(socket, class.into());
    }
}

/// The result of a call that returns a length or sets `errno`.
pub(crate) fn length_or_errno(result: isize) -> Result<usize, Errno> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}
