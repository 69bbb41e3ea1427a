use std::net::{Ipv4Addr, SocketAddr};
use verbline::{Connection, connection::Path};

/// The other end of a connection, and what carried that when it was made.
///
/// | in | it is |
/// |---|---|
/// | an axum handler | `ConnectInfo<Peer>`, after `into_make_service_with_connect_info::<Peer>()` |
/// | a tonic handler | among the request's extensions, after [`Listener::with_peers`](crate::Listener::with_peers) |
/// | hyper's client | among the response's extensions |
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// Its address on the TCP connection over which the ends met.
    pub address: SocketAddr,
    /// The fabric and card, and why nothing better was taken.
    pub path: Path,
}

impl Peer {
    pub(crate) fn of(connection: &Connection) -> Self {
        Self { address: address_of(connection), path: connection.path() }
    }
}

/// The kernel gives none for a socket that was reset at once.
pub(crate) fn address_of(connection: &Connection) -> SocketAddr {
    connection.peer_addr().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())
}
