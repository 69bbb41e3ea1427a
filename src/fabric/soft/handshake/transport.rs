//! The sockets that a fabric supplies for its handshakes.

use crate::{
    Result,
    address::QueuePairAddress,
    fabric::{CmAddresses, Descriptor, Service},
    info::FabricKind,
};
use std::{net::SocketAddr, os::fd::BorrowedFd};

/// A kind of stream socket. All that it returns is non-blocking and closed on exec.
pub(crate) trait SocketTransport {
    const FABRIC: FabricKind;
    /// Whether a client's socket has an IP address. If not, the listener gives it one.
    const CLIENTS_HAVE_ADDRESSES: bool = true;

    /// Listens for the connection manager, and tells the address that it got.
    fn listen(&self, address: SocketAddr, service: Service) -> Result<(Descriptor, SocketAddr)>;

    /// Fails if `peer` cannot be reached from here at all.
    fn resolve(&self, peer: SocketAddr) -> Result<()>;

    /// Starts connecting to a listener. An error of kind `Rejected` says that there is none.
    fn dial(&self, peer: SocketAddr, service: Service) -> Result<Descriptor>;

    /// Starts connecting to the listener that the peer's driver gave to `listen_direct`.
    fn dial_direct(&self, peer: &QueuePairAddress) -> Result<Descriptor>;

    /// Whether to serve the client of an accepted socket.
    fn admits(&self, _socket: BorrowedFd<'_>) -> bool {
        true
    }

    /// The ends of a socket that was dialled to `listener`, or else accepted there.
    fn addresses(&self, socket: BorrowedFd<'_>, listener: SocketAddr, dialled: bool)
    -> CmAddresses;
}
