//! The connection manager of any driver that has a [`Meeting`].

use super::{Medium, Meeting};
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
pub(crate) trait Meets {
    type Medium: Medium;

    fn meeting(&self) -> &Meeting<Self::Medium>;

    fn meeting_mut(&mut self) -> &mut Meeting<Self::Medium>;

    /// Where datagrams to the group `ip` are sent.
    fn group(&self, ip: IpAddr) -> Result<QueuePairAddress>;

    /// A request was accepted, so [`Meeting::next_met`] may have its queue pair before any poll.
    fn accepted(&mut self) {}
}

impl<D: Meets> ConnectionManager for D {
    fn cm_listen(&mut self, address: SocketAddr, service: Service, backlog: usize) -> Result<CmId> {
        self.meeting_mut().listen(address, service, backlog)
    }

    fn cm_resolve(&mut self, peer: SocketAddr, service: Service, _: Duration) -> Result<CmId> {
        Ok(self.meeting_mut().resolve(peer, service))
    }

    fn cm_connect(&mut self, id: CmId, queue: Option<QueueId>, private_data: &[u8]) -> Result<()> {
        self.meeting_mut().connect(id, queue, private_data)
    }

    fn cm_accept(&mut self, id: CmId, queue: QueueId, private_data: &[u8]) -> Result<()> {
        self.meeting_mut().accept(id, queue, private_data)?;
        self.accepted();
        Ok(())
    }

    fn cm_reject(&mut self, id: CmId, private_data: &[u8]) -> Result<()> {
        self.meeting_mut().reject(id, private_data)
    }

    fn cm_join(&mut self, ip: IpAddr, _send_only: bool, _: Duration) -> Result<CmId> {
        let group = self.group(ip)?;
        Ok(self.meeting_mut().announce(CmEvent::Joined { group }))
    }

    fn cm_addresses(&self, id: CmId) -> CmAddresses {
        self.meeting().addresses(id)
    }

    fn cm_close(&mut self, id: CmId) {
        self.meeting_mut().close(id);
    }
}
