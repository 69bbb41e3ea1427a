//! What tonic's server asks of a connection.

use crate::{peer::Peer, socket::Socket};
use tonic::transport::server::{Connected, TcpConnectInfo};

/// With this, `Request::remote_addr` and `local_addr` work as on TCP.
impl Connected for Socket {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        let connection = self.connection();
        TcpConnectInfo { local_addr: connection.local_addr(), remote_addr: connection.peer_addr() }
    }
}

impl Connected for Socket<Peer> {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer()
    }
}
