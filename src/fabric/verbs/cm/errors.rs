//! Turns rdma_cm's failures into errors that say what to do.

use super::super::context::Context;
use crate::{Error, ErrorKind};
use std::{io, net::SocketAddr};

pub(super) const OTHER_FABRIC: &str = "The peer may be on another fabric: both ends need the same kind of device (see VERBLINE_DEVICE)";

pub(super) fn withdrawn() -> Error {
    Error::new(ErrorKind::Rejected, "the peer has given up its attempt to connect")
}

/// The kernel says only EINVAL of an id whose peer has left, when that event is yet to be read.
pub(super) fn handshake_error(context: &Context, peer: SocketAddr, cause: std::io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EINVAL) => withdrawn(),
        _ => context.error(format_args!("complete the connection with {peer}"), cause),
    }
}

pub(super) fn no_route(context: &Context, peer: SocketAddr, cause: io::Error) -> Error {
    let (kind, reason) = match cause.raw_os_error() {
        Some(libc::ENODEV | libc::ENOENT | libc::EADDRNOTAVAIL | libc::ENETUNREACH) => {
            (ErrorKind::NotFound, "no RDMA device leads there")
        }
        Some(libc::ETIMEDOUT) => (ErrorKind::TimedOut, "no host answered in time"),
        Some(libc::EHOSTUNREACH | libc::ENODATA) => (ErrorKind::PeerLost, "no host answers there"),
        _ => return context.error(format_args!("resolve {}", peer.ip()), cause),
    };
    let message =
        format!("cannot resolve {} from {}: {reason}. {OTHER_FABRIC}", peer.ip(), context.name);
    Error::new(kind, message)
}

pub(super) fn not_joined(context: &Context, group: SocketAddr, cause: io::Error) -> Error {
    context.error(format_args!("be a member of the multicast group {}", group.ip()), cause)
}
