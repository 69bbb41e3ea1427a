//! The one local address that a device binds, and the network interface that has it.

use crate::{
    Error, ErrorKind, Result,
    address::Mtu,
    fabric::tcp::{host_addresses, interface_of, routed_source, socket_for},
};
use rustix::net::{SocketType, netdevice};
use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6},
    os::fd::{AsFd, AsRawFd},
};

/// IPv6, UDP and the fabric's own header.
const DATAGRAM_OVERHEAD: usize = 40 + 8 + super::datagram::header::LEN;

#[derive(Clone, Debug)]
pub(super) struct Interface {
    pub ip: IpAddr,
    /// The user chose the address, so outgoing connections come from it too.
    pub chosen: bool,
    pub name: Option<String>,
    pub index: u32,
    /// The largest datagram that needs no fragments.
    pub mtu: Mtu,
}

impl Interface {
    /// That of `address`, else of `VERBLINE_ADDRESS`, else the one that peers are likeliest to reach.
    pub fn choose(address: Option<IpAddr>) -> Result<Self> {
        let Some(ip) = address.map(Ok).or_else(from_environment).transpose()? else {
            return Ok(Self::outward());
        };
        let ip = ip.to_canonical();
        let name = interface_of(ip);
        if name.is_none() && !ip.is_loopback() {
            let message = format!(
                "cannot open net at {ip}: no interface of this host has that address. \
                 Give one that peers can reach (`ip address` lists them)"
            );
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        Ok(Self::new(ip, true, name))
    }

    /// The source of the default route, else any address that is not local to this host or a link.
    fn outward() -> Self {
        // Addresses that are kept for documentation, and so have no route but the default one.
        let nowhere: [IpAddr; 2] = [[203, 0, 113, 1].into(), [0x3fff, 0, 0, 0, 0, 0, 0, 1].into()];
        let routed = nowhere.into_iter().filter_map(|ip| routed_source((ip, 9).into()));
        let any = std::iter::once_with(host_addresses).flatten().map(|(ip, _)| ip);
        let is_global = |ip: &IpAddr| match ip {
            IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
            IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
        };
        let found = routed.chain(any).find(is_global);
        found.map_or_else(Self::loopback, |ip| Self::new(ip, false, interface_of(ip)))
    }

    /// Where outgoing connections come from, if the user has said.
    pub fn source(&self) -> Option<SocketAddr> {
        self.chosen.then(|| self.scoped(self.ip, 0))
    }

    pub fn loopback() -> Self {
        let ip = Ipv4Addr::LOCALHOST.into();
        Self::new(ip, false, interface_of(ip))
    }

    fn new(ip: IpAddr, chosen: bool, name: Option<String>) -> Self {
        let (index, link_mtu) = name.as_deref().and_then(index_and_mtu).unwrap_or((0, usize::MAX));
        let room = link_mtu.saturating_sub(DATAGRAM_OVERHEAD).max(1);
        let mtu = Mtu::new((1 << room.ilog2()).clamp(256, 4096)).unwrap_or(Mtu::MIN);
        Self { ip, chosen, name, index, mtu }
    }

    /// An address as seen from this interface, which is the scope of a link-local one.
    pub fn scoped(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V4(_) => SocketAddr::new(ip, port),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.index).into(),
        }
    }

    /// Fails if a socket bound to this address cannot send to `peer`.
    pub fn expect_to_reach(&self, peer: IpAddr) -> Result<()> {
        let on_this_host = || peer.is_loopback() || interface_of(peer).is_some();
        if self.ip.is_ipv4() == peer.is_ipv4() && (!self.ip.is_loopback() || on_this_host()) {
            return Ok(());
        }
        let message = format!(
            "cannot reach {peer} from {}: open net at an address on the peer's network \
             (see VERBLINE_ADDRESS)",
            self.ip
        );
        Err(Error::new(ErrorKind::InvalidAddress, message))
    }
}

fn from_environment() -> Option<Result<IpAddr>> {
    let text = std::env::var_os("VERBLINE_ADDRESS").filter(|text| !text.is_empty())?;
    Some(text.to_str().and_then(|text| text.parse().ok()).ok_or_else(|| {
        let message = format!("VERBLINE_ADDRESS is {text:?}, which is not an IP address");
        Error::new(ErrorKind::InvalidAddress, message)
    }))
}

fn index_and_mtu(name: &str) -> Option<(u32, usize)> {
    let socket = socket_for(Ipv4Addr::LOCALHOST.into(), SocketType::DGRAM).ok()?;
    let index = netdevice::name_to_index(&socket, name).ok()?;
    // SAFETY: zeros are a valid request, the name fitted above, and success fills in the MTU.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
        let found =
            libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCGIFMTU as _, &mut request) == 0;
        found.then_some((index, request.ifr_ifru.ifru_mtu as usize))
    }
}
