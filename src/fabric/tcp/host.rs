//! This host's IP addresses.

use rustix::net::SocketAddrAny;
use std::{
    ffi::CStr,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
};

/// Each address, with the name of its interface.
pub(crate) fn host_addresses() -> Vec<(IpAddr, String)> {
    let (mut list, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is read only between its making and its freeing, and each address in it is
    // as long as its family's.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return found;
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let len = match entry.ifa_addr.as_ref().map(|address| address.sa_family.into()) {
                Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
                Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
                _ => continue,
            };
            let address = SocketAddrAny::read(entry.ifa_addr.cast(), len as _);
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
            found.extend(SocketAddr::try_from(address).map(|address| (address.ip(), name)));
        }
        libc::freeifaddrs(list);
    }
    found
}

/// The name of the interface that has `ip`.
pub(crate) fn interface_of(ip: IpAddr) -> Option<String> {
    host_addresses().into_iter().find(|(own, _)| *own == ip).map(|(_, name)| name)
}

/// The source address that the kernel's routes give. Connecting a UDP socket sends nothing.
pub(crate) fn routed_source(peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_addresses_include_the_loopback_one() {
        assert_eq!(interface_of(Ipv4Addr::LOCALHOST.into()).as_deref(), Some("lo"));
    }
}
