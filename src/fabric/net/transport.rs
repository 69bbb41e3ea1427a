//! The TCP sockets on which handshakes run.

use super::interface::Interface;
use crate::{
    Error, Result,
    address::QueuePairAddress,
    fabric::{
        CmAddresses, Descriptor, Service,
        soft::SocketTransport,
        tcp::{Socket, local_address, set_option, socket_for},
    },
    info::FabricKind,
};
use rustix::net::{SocketType, connect, getpeername};
use std::{
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
};

/// Connecting by address has no deadline from above. So many retries take about 15 s.
const DIRECT_SYN_RETRIES: i32 = 3;

pub(super) struct Tcp(pub Interface);

impl Tcp {
    fn start_call(&self, peer: SocketAddr, syn_retries: Option<i32>) -> Result<Descriptor> {
        let socket =
            Socket::dial(peer, self.0.source().filter(|it| it.is_ipv4() == peer.is_ipv4()))?;
        if let Some(retries) = syn_retries {
            let _ = set_option(socket.as_fd(), libc::SOL_TCP, libc::TCP_SYNCNT, retries);
        }
        Ok(socket.0)
    }
}

impl SocketTransport for Tcp {
    const FABRIC: FabricKind = FabricKind::Net;

    fn listen(&self, address: SocketAddr, _: Service) -> Result<(Descriptor, SocketAddr)> {
        Socket::listen(address).map(|(socket, local)| (socket.0, local))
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
