//! Multicast groups as IP multicast.

use crate::fabric::tcp::{set_option, socket_for};
use crate::{
    address::{Gid, Lid, QKey, QueuePairAddress, QueuePairNumber},
    fabric::{Descriptor, net::interface::Interface},
    info::FabricKind,
};
use rustix::{
    io::Errno,
    net::{SocketType, bind, sockopt},
};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
};

/// The UDP port of a group whose LID is 0.
const PORT: u16 = 7472;
/// The Q_Key that rdma_cm gives its groups.
const QKEY: QKey = QKey::new(0x0123_4567);
const EVERY_MEMBER: QueuePairNumber = QueuePairNumber::new(0xff_ffff);

/// Where datagrams to the group with this IP address are sent.
pub(in crate::fabric::net) fn address(group: IpAddr, from: &Interface) -> QueuePairAddress {
    let address = QueuePairAddress::new(Lid::new(PORT), group.into(), EVERY_MEMBER);
    QueuePairAddress { fabric: FabricKind::Net, qkey: QKEY, mtu: from.mtu, ..address }
}

/// The FNV-1a hash of a group's GID, which tells apart those that share an IP address.
pub(super) fn tag(group: Gid) -> u32 {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    group.to_bytes().into_iter().fold(0x811c_9dc5, step)
}

/// A GID of the other IP family, such as InfiniBand's, stands for a group of local scope.
pub(super) fn socket_address(group: Gid, lid: Lid, from: &Interface) -> SocketAddr {
    let ip = match (group.to_ip(), from.ip) {
        (IpAddr::V6(_), IpAddr::V4(_)) => Ipv4Addr::from(0xefc0_0000 | tag(group) >> 14).into(),
        (IpAddr::V4(ip), IpAddr::V6(_)) => {
            Ipv6Addr::from(0xff15 << 112 | u128::from(ip.to_bits())).into()
        }
        (ip, _) => ip,
    };
    from.scoped(ip, if lid.get() == 0 { PORT } else { lid.get() })
}

/// A socket that hears one group on one interface, and nothing else.
pub(super) fn join(group: SocketAddr, on: &Interface) -> Result<Descriptor, Errno> {
    let socket = socket_for(group.ip(), SocketType::DGRAM)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    match (group.ip(), on.ip) {
        (IpAddr::V4(group), IpAddr::V4(own)) => {
            set_option(socket.as_fd(), libc::SOL_IP, libc::IP_MULTICAST_ALL, 0)?;
            sockopt::set_ip_add_membership(&socket, &group, &own)?;
        }
        (IpAddr::V6(group), _) => {
            // An IPv6 membership does not filter by interface. Older kernels keep this to root.
            let _ = set_option(socket.as_fd(), libc::SOL_SOCKET, SO_BINDTOIFINDEX, on.index as i32);
            sockopt::set_ipv6_add_membership(&socket, &group, on.index)?;
        }
        (IpAddr::V4(_), IpAddr::V6(_)) => return Err(Errno::AFNOSUPPORT),
    }
    bind(&socket, &group)?;
    Ok(socket)
}

const SO_BINDTOIFINDEX: i32 = 62;

/// Keeps what a socket sends to groups on the device's interface.
pub(super) fn send_through(socket: BorrowedFd<'_>, on: &Interface, hops: u8) -> Result<(), Errno> {
    match on.ip {
        IpAddr::V4(own) => {
            sockopt::set_ip_multicast_ttl(socket, hops.into())?;
            sockopt::set_ip_multicast_if(socket, &own)
        }
        IpAddr::V6(_) => {
            set_option(socket, libc::SOL_IPV6, libc::IPV6_MULTICAST_HOPS, hops.into())?;
            sockopt::set_ipv6_multicast_if(socket, on.index)
        }
    }
}
