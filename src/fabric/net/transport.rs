//! The TCP sockets on which handshakes run.

use super::{
    interface::Interface,
    options::{local_address, set_option, socket_for},
};
use crate::{
    Error, Result,
    address::QueuePairAddress,
    fabric::{CmAddresses, Descriptor, Service, soft::SocketTransport},
    info::FabricKind,
};
use rustix::{
    io::Errno,
    net::{SocketType, bind, connect, getpeername, listen, sockopt},
};
use std::{
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
};

/// Connecting by address has no deadline from above. So many retries take about 15 s.
const DIRECT_SYN_RETRIES: i32 = 3;

pub(super) struct Tcp(pub Interface);

impl Tcp {
    fn start_call(&self, peer: SocketAddr, syn_retries: Option<i32>) -> Result<Descriptor> {
        let call = || {
            let socket = socket_for(peer.ip(), SocketType::STREAM)?;
            if self.0.chosen && self.0.ip.is_ipv4() == peer.is_ipv4() {
                // The port is then picked with the peer known, which allows more connections.
                let _ = set_option(socket.as_fd(), libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
                bind(&socket, &self.0.scoped(self.0.ip, 0))?;
            }
            if let Some(retries) = syn_retries {
                let _ = set_option(socket.as_fd(), libc::SOL_TCP, libc::TCP_SYNCNT, retries);
            }
            match connect(&socket, &peer) {
                Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
                Err(cause) => Err(cause),
            }
        };
        call().map_err(|cause| Error::os(format_args!("connect to {peer}"), cause))
    }
}

impl SocketTransport for Tcp {
    const FABRIC: FabricKind = FabricKind::Net;

    fn listen(&self, address: SocketAddr, _: Service) -> Result<(Descriptor, SocketAddr)> {
        let open = || {
            let socket = socket_for(address.ip(), SocketType::STREAM)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            bind(&socket, &address)?;
            listen(&socket, i32::MAX)?;
            let local = local_address(socket.as_fd())?;
            Ok((socket, local))
        };
        open().map_err(|cause: Errno| Error::os(format_args!("listen on {address}"), cause))
    }

    fn resolve(&self, peer: SocketAddr) -> Result<()> {
        // Connecting a datagram socket looks up the route and sends nothing.
        socket_for(peer.ip(), SocketType::DGRAM)
            .and_then(|socket| connect(socket, &peer))
            .map_err(|cause| Error::os(format_args!("find a route to {peer}"), cause))
    }

    fn dial(&self, peer: SocketAddr, _: Service) -> Result<Descriptor> {
        self.start_call(peer, None)
    }

    fn dial_direct(&self, peer: &QueuePairAddress) -> Result<Descriptor> {
        let ip = peer.gid.to_ip();
        if self.0.ip.is_loopback() && !ip.is_loopback() {
            // The peer must be able to call back.
            self.0.expect_to_reach(ip)?;
        }
        self.start_call(self.0.scoped(ip, peer.lid.get()), Some(DIRECT_SYN_RETRIES))
    }

    fn addresses(&self, socket: BorrowedFd<'_>, _: SocketAddr, _: bool) -> CmAddresses {
        let peer = getpeername(socket).ok().flatten().and_then(|peer| peer.try_into().ok());
        CmAddresses { local: local_address(socket).ok(), peer }
    }
}
