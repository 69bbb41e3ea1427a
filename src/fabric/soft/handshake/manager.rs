//! The connection manager of any driver that has a [`Connector`].

use super::{Connector, SocketTransport};
use crate::{
    Result,
    address::QueuePairAddress,
    fabric::{CmAddresses, CmEvent, CmId, ConnectionManager, QueueId, Service},
};
use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

/// What differs between the software fabrics' connection managers.
pub(crate) trait HasConnector {
    type SocketTransport: SocketTransport;

    fn connector(&self) -> &Connector<Self::SocketTransport>;

    fn connector_mut(&mut self) -> &mut Connector<Self::SocketTransport>;

    /// Where datagrams to the group `ip` are sent.
    fn group(&self, ip: IpAddr) -> Result<QueuePairAddress>;

    /// A request was accepted, so [`Connector::next_connected`] may have its queue pair before any poll.
    fn accepted(&mut self) {}
}

impl<D: HasConnector> ConnectionManager for D {
    fn cm_listen(&mut self, address: SocketAddr, service: Service, backlog: usize) -> Result<CmId> {
        self.connector_mut().listen(address, service, backlog)
    }

    fn cm_resolve(&mut self, peer: SocketAddr, service: Service, _: Duration) -> Result<CmId> {
        Ok(self.connector_mut().resolve(peer, service))
    }

    fn cm_connect(&mut self, id: CmId, queue: Option<QueueId>, private_data: &[u8]) -> Result<()> {
        self.connector_mut().connect(id, queue, private_data)
    }

    fn cm_accept(&mut self, id: CmId, queue: QueueId, private_data: &[u8]) -> Result<()> {
        self.connector_mut().accept(id, queue, private_data)?;
        self.accepted();
        Ok(())
    }

    fn cm_reject(&mut self, id: CmId, private_data: &[u8]) -> Result<()> {
        self.connector_mut().reject(id, private_data)
    }

    fn cm_join(&mut self, ip: IpAddr, _send_only: bool, _: Duration) -> Result<CmId> {
        let group = self.group(ip)?;
        Ok(self.connector_mut().announce(CmEvent::Joined { group, path: None }))
    }

    fn cm_addresses(&self, id: CmId) -> CmAddresses {
        self.connector().addresses(id)
    }

    fn cm_close(&mut self, id: CmId) {
        self.connector_mut().close(id);
    }
}
