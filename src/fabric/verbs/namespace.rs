//! Tells this network namespace's GIDs from the others, which the kernel lists alike.

use super::handle::text;
use std::{
    io,
    net::{IpAddr, UdpSocket},
};

pub(super) fn interface_name(index: u32) -> io::Result<String> {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call asks for.
    let found = !unsafe { libc::if_indextoname(index, name.as_mut_ptr()) }.is_null();
    if found { Ok(text(&name)) } else { Err(io::Error::last_os_error()) }
}

/// Whether a RoCE GID is known to be another namespace's. `interface` is 0 if it is not known.
///
/// Each namespace numbers its own interfaces, so one that exists here proves nothing.
pub(super) fn is_foreign(ip: IpAddr, interface: u32) -> bool {
    let is_absent =
        |cause: io::Error| matches!(cause.raw_os_error(), Some(libc::ENXIO | libc::ENODEV));
    if interface != 0 && interface_name(interface).is_err_and(is_absent) {
        return true;
    }
    let can_be_asked = match ip {
        IpAddr::V4(_) => true,
        // A port has a link-local GID also where IPv6 is turned off.
        IpAddr::V6(ip) => interface != 0 && !ip.is_unicast_link_local(),
    };
    can_be_asked
        && UdpSocket::bind((ip, 0))
            .is_err_and(|cause| cause.kind() == io::ErrorKind::AddrNotAvailable)
}
