use super::{MadAgent, agent::Handle, exchange::Exchange};
use crate::{
    Device, Result,
    address::Mtu,
    poller::Target,
    qp::QueuePair,
    queue::{Local, QueuePairBuilder, Ud, check_range},
};
use std::time::Duration;

/// Receives that are posted beyond one for each request in flight.
const SPARE_RECEIVES: usize = 64;

/// The settings of a [`MadAgent`], from [`Device::mad_agent`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MadAgentBuilder {
    device: Device,
    pair: QueuePairBuilder<Ud>,
    timeout: Duration,
    retries: u32,
    max_requests: usize,
    backlog: usize,
}

impl Device {
    /// Starts building an agent for management datagrams.
    pub fn mad_agent(&self) -> MadAgentBuilder {
        // The administrator need not be a member of any partition but the default one.
        let port = self.info().ports.iter().filter(|port| port.number == self.port());
        let pkeys = port.flat_map(|port| &port.pkeys).filter(|pkey| pkey.is_of_default_partition());
        let pkey = pkeys.max_by_key(|pkey| pkey.is_full_member());
        MadAgentBuilder {
            device: self.clone(),
            pair: pkey.map_or_else(|| self.queue_pair(), |&pkey| self.queue_pair().pkey(pkey)),
            timeout: Duration::from_secs(1),
            retries: 3,
            max_requests: 64,
            backlog: 256,
        }
    }
}

impl MadAgentBuilder {
    /// How long each try waits for its response. By default 1 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How often a request is sent again. By default 3.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// The most requests in flight, from 1 to 1,024; more wait their turn. By default 64.
    pub fn max_requests(self, max_requests: usize) -> Self {
        Self { max_requests, ..self }
    }

    /// The most unsolicited MADs that are kept unread. Further ones are dropped, for their senders
    /// to try again. By default 256.
    pub fn backlog(self, backlog: usize) -> Self {
        Self { backlog, ..self }
    }

    /// Sets the port, the partition, the service level and the like of the agent's queue pair. Its
    /// Q_Key and its receives are the agent's own, and unless it is set here it is in the default partition.
    pub fn queue_pair(
        self,
        set: impl FnOnce(QueuePairBuilder<Ud>) -> QueuePairBuilder<Ud>,
    ) -> Self {
        Self { pair: set(self.pair), ..self }
    }

    /// Makes the agent.
    ///
    /// # Errors
    /// `PermissionDenied` on a card without `CAP_NET_RAW`, which the Q_Key of MADs needs. Otherwise
    /// as for [`QueuePairBuilder::build`].
    pub fn build(&self) -> Result<MadAgent> {
        let max_requests = check_range(&self.device, "max requests", self.max_requests, 1..=1024)?;
        let serial = u64::from_ne_bytes(crate::random::bytes()?);
        // A datagram that is larger than its receive would stop the queue pair.
        let pair = self.pair.clone().qkey(MadAgent::QKEY).receive_ring(Mtu::MAX.bytes());
        let settings = pair.receive_depth(max_requests + SPARE_RECEIVES).settings()?;
        let (key, address) = self.device.poller().0.with(|core| {
            let key = core.add_owner(|io, owner| {
                let qp = QueuePair::new(io, &settings, Target { owner, token: 0 })?;
                Ok(Exchange::new(owner, qp, max_requests, self.backlog, serial))
            });
            key.map(|key| (key, core.owner(key).0.qp.address()))
        })?;
        let local = Local { port: settings.spec.port, path: settings.spec.path, address };
        let (device, timeout, retries) = (self.device.clone(), self.timeout, self.retries);
        Ok(MadAgent(Handle { device, key, local, timeout, retries }.into()))
    }
}
