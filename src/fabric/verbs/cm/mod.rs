//! rdma_cm: connections, datagram look-ups and multicast joins by IP address.
//!
//! librdmacm opens contexts of its own, so no queue pair is made on an id. Ours go into the
//! handshake by number, and take their path from the id.

mod errors;
mod id;
mod origin;
mod steps;

pub(super) use origin::{Origin, is_this_host, owner_of};

use super::{
    context::Context,
    flush::FlushTarget,
    handle::Plain,
    port::Port,
    queue_pair::{Attempt, ConnectParams, QueuePair},
    snapshot::to_gid,
    sys::{ibv_qp_state::*, rdma_conn_param},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Gid, Lid, Mtu, Psn, QKey, QueuePairAddress, QueuePairNumber},
    fabric::{CmAddresses, CmEvent, CmId, Event, Selector, Service},
    info::LinkLayer,
};
use errors::{handshake_error, no_route, withdrawn};
use id::{Channel, Id, Reads};
use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

/// The kernel puts this Q_Key into every answer to a look-up, whatever the queue pair has.
const LOOKUP_QKEY: QKey = QKey::new(0x0123_4567);

pub(super) struct Manager {
    entries: HashMap<CmId, Entry>,
    last_id: u64,
    /// Made on first use, since many programs never need librdmacm.
    channel: Option<Channel>,
    origin: Origin,
    selector: Arc<Selector>,
    context: Arc<Context>,
}

struct Entry {
    /// What the peer's private data has named.
    flush_target: Option<FlushTarget>,
    id: Id,
    service: Service,
    /// What a listener was bound to, or the peer or the group, for messages.
    address: SocketAddr,
    stage: Stage,
}

enum Stage {
    Listening,
    /// With `join`, whether to be a send-only member of the group that is resolved.
    Resolving {
        since: Instant,
        timeout: Duration,
        join: Option<bool>,
    },
    Resolved,
    /// With no queue pair, a look-up.
    Connecting(Option<Attempt>),
    /// Closed while it was connecting on iWARP, where destroying it would wait for the peer's answer.
    Abandoned {
        _attempt: Attempt,
    },
    Requested(Reads),
    Accepted(QueuePairAddress),
    Connected,
    Member,
    /// Nothing more is reported.
    Ended,
    /// Likewise, because the device or the channel has failed.
    Lost(Error),
}

impl Manager {
    pub fn new(context: &Arc<Context>, selector: &Arc<Selector>, origin: Origin) -> Self {
        let (selector, context) = (Arc::clone(selector), Arc::clone(context));
        Self { entries: HashMap::new(), last_id: 0, channel: None, origin, selector, context }
    }

    fn new_name(&mut self) -> CmId {
        self.last_id += 1;
        CmId(self.last_id)
    }

    fn new_id(&mut self, service: Service) -> Result<(CmId, Id)> {
        if let Some(failure) = self.context.notices.failure() {
            return Err(failure);
        }
        let name = self.new_name();
        let channel = match &mut self.channel {
            Some(channel) => channel,
            none => none.insert(Channel::new(&self.selector)?),
        };
        let id = channel.create_id(name, service).and_then(|mut id| {
            // On InfiniBand it would name a class of the subnet manager's policy instead.
            let port = || Port::query(&self.context, self.origin.port.number);
            let is_ethernet = || port().is_ok_and(|it| it.link_layer() == LinkLayer::Ethernet);
            let class = self.origin.site.traffic_class.filter(|_| is_ethernet());
            class.map_or(Ok(()), |class| id.set_type_of_service(class)).map(|()| id)
        });
        Ok((name, id.map_err(|cause| self.context.error("create an rdma_cm id", cause))?))
    }

    pub fn listen(
        &mut self,
        address: SocketAddr,
        service: Service,
        backlog: usize,
    ) -> Result<CmId> {
        // On iWARP the port that rdma_cm finds free may be one that a TCP socket has.
        let mut retries = if self.context.is_iwarp && address.port() == 0 { 0..16 } else { 0..0 };
        loop {
            match self.try_listen(address, service, backlog) {
                Err(error)
                    if error.kind() == ErrorKind::AddressInUse && retries.next().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    fn try_listen(
        &mut self,
        address: SocketAddr,
        service: Service,
        backlog: usize,
    ) -> Result<CmId> {
        let (name, mut id) = self.new_id(service)?;
        let mut bound = id.bind(address);
        // The kernel says this of a port in use too, if either of its claimants is a wildcard.
        if bound.as_ref().is_err_and(|cause| cause.raw_os_error() == Some(libc::EADDRNOTAVAIL)) {
            let mut any_port = address;
            any_port.set_port(0);
            if address.port() != 0 && self.new_id(service)?.1.bind(any_port).is_ok() {
                bound = Err(std::io::Error::from_raw_os_error(libc::EADDRINUSE));
            }
        }
        let device = &self.context.name;
        let foreign = |owner: &str| {
            let message = format!(
                "cannot listen on {address} with {device}: that address belongs to {owner}. \
                 Use an address of {device}'s network interface, or 0.0.0.0"
            );
            Error::new(ErrorKind::InvalidAddress, message)
        };
        let failed = |cause: std::io::Error| match cause.raw_os_error() {
            Some(libc::ENODEV | libc::EADDRNOTAVAIL) => foreign("no RDMA device of this host"),
            _ => self.context.error(format_args!("listen on {address}"), cause),
        };
        bound.map_err(failed)?;
        if let Some(owner) = id.device().filter(|owner| owner != device) {
            return Err(foreign(&owner));
        }
        id.listen(backlog).map_err(failed)?;
        self.entries.insert(
            name,
            Entry { flush_target: None, id, service, address, stage: Stage::Listening },
        );
        Ok(name)
    }

    pub fn resolve(
        &mut self,
        peer: SocketAddr,
        service: Service,
        timeout: Duration,
    ) -> Result<CmId> {
        self.start_resolving(peer, service, timeout, None)
    }

    pub fn join(&mut self, group: IpAddr, send_only: bool, timeout: Duration) -> Result<CmId> {
        self.start_resolving(SocketAddr::new(group, 0), Service::Datagram, timeout, Some(send_only))
    }

    fn start_resolving(
        &mut self,
        peer: SocketAddr,
        service: Service,
        timeout: Duration,
        join: Option<bool>,
    ) -> Result<CmId> {
        let (name, mut id) = self.new_id(service)?;
        let (origin, context) = (self.origin, Arc::clone(&self.context));
        let (source, address) = origin.ends(&context, peer, |local| {
            self.new_id(service).is_ok_and(|(_, mut trial)| {
                trial.bind(local).is_ok() && trial.device().is_some_and(|name| name == context.name)
            })
        })?;
        id.resolve_address(source, address, timeout)
            .map_err(|cause| no_route(&self.context, address, cause))?;
        let stage = Stage::Resolving { since: Instant::now(), timeout, join };
        self.entries.insert(name, Entry { flush_target: None, id, service, address, stage });
        Ok(name)
    }

    pub fn connect(
        &mut self,
        name: CmId,
        queue_pair: Option<&Arc<QueuePair>>,
        data: &[u8],
    ) -> Result<()> {
        let entry = match self.entries.get_mut(&name) {
            Some(entry) if matches!(entry.stage, Stage::Resolved) => entry,
            Some(Entry { stage: Stage::Lost(cause), .. }) => return Err(cause.clone()),
            _ => return Err(Error::invalid("the route is not resolved, or is used up")),
        };
        entry.check_private_data(data, "a request", [56, 180])?;
        let most = Reads { served: u8::MAX, issued: u8::MAX };
        let offer = queue_pair.map_or_else(Plain::zeroed, |queue_pair| offer(queue_pair, most));
        entry.id.set_local_ece(queue_pair.and_then(|queue_pair| queue_pair.ece()));
        entry.id.connect(offer, data).map_err(|cause| {
            self.context.error(format_args!("connect to {}", entry.address), cause)
        })?;
        entry.stage = Stage::Connecting(queue_pair.map(QueuePair::attempt));
        Ok(())
    }

    pub fn accept(&mut self, name: CmId, queue_pair: &Arc<QueuePair>, data: &[u8]) -> Result<()> {
        let (entry, wanted) = unanswered(&mut self.entries, name)?;
        entry.check_private_data(data, "an acceptance", [196, 136])?;
        let stage = if entry.service == Service::Connected {
            Stage::Accepted(entry.connect_queue_pair(
                &self.context,
                &queue_pair.attempt(),
                wanted,
            )?)
        } else if queue_pair.spec.qkey == LOOKUP_QKEY {
            Stage::Ended
        } else {
            return Err(Error::invalid(format!(
                "a queue pair that answers look-ups needs the Q_Key {LOOKUP_QKEY}, which rdma_cm \
                 tells every peer, and this one has {}",
                queue_pair.spec.qkey
            )));
        };
        entry.id.set_local_ece(entry.id.remote_ece().and_then(|_| queue_pair.ece()));
        let accepted = entry.id.accept(offer(queue_pair, wanted), data);
        accepted.map_err(|cause| handshake_error(&self.context, entry.address, cause))?;
        entry.stage = stage;
        Ok(())
    }

    pub fn reject(&mut self, name: CmId, data: &[u8]) -> Result<()> {
        let (entry, _) = unanswered(&mut self.entries, name)?;
        entry.check_private_data(data, "a rejection", [148, 136])?;
        entry.stage = Stage::Ended;
        let rejected = entry.id.reject(data);
        rejected
            .map_err(|cause| self.context.error(format_args!("reject {}", entry.address), cause))
    }

    pub fn addresses(&self, name: CmId) -> CmAddresses {
        let Some(entry) = self.entries.get(&name) else { return CmAddresses::default() };
        let addresses = entry.id.addresses();
        CmAddresses {
            peer: addresses.peer.filter(|_| !matches!(entry.stage, Stage::Listening)),
            ..addresses
        }
    }

    pub fn close(&mut self, name: CmId) {
        let Some(mut entry) = self.entries.remove(&name) else { return };
        if let (Stage::Connecting(attempt), true) = (&mut entry.stage, self.context.is_iwarp)
            && let Some(_attempt) = attempt.take()
        {
            entry.stage = Stage::Abandoned { _attempt };
            self.entries.insert(name, entry);
        }
    }

    pub fn fail_all(&mut self, error: &Error, events: &mut Vec<Event>) {
        for (&name, entry) in &mut self.entries {
            if !matches!(entry.stage, Stage::Ended | Stage::Lost(_) | Stage::Abandoned { .. }) {
                entry.stage = Stage::Lost(error.clone());
                events.push(Event::Cm(name, CmEvent::Failed(error.clone())));
            }
        }
        self.channel = None;
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        self.entries.clear();
        let was_used = self.last_id > 0 && !self.context.handle.is_inherited();
        if was_used && self.context.notices.failure().is_some() {
            id::close_removed_devices();
        }
    }
}

fn unanswered(entries: &mut HashMap<CmId, Entry>, name: CmId) -> Result<(&mut Entry, Reads)> {
    let entry = entries.get_mut(&name).ok_or_else(withdrawn)?;
    match &entry.stage {
        &Stage::Requested(reads) => Ok((entry, reads)),
        Stage::Lost(cause) => Err(cause.clone()),
        _ => Err(withdrawn()),
    }
}

/// This end's half of the handshake, within what the peer has asked for.
fn offer(queue_pair: &QueuePair, wanted: Reads) -> rdma_conn_param {
    let spec = &queue_pair.spec;
    rdma_conn_param {
        responder_resources: spec.max_reads.min(wanted.served),
        initiator_depth: spec.max_reads.min(wanted.issued),
        flow_control: 1,
        retry_count: spec.retries,
        rnr_retry_count: spec.rnr_retries,
        srq: spec.shared_receives.is_some().into(),
        qp_num: queue_pair.number.get(),
        ..Plain::zeroed()
    }
}

impl Entry {
    /// `limits` are for a connection and for a look-up.
    fn check_private_data(&self, data: &[u8], message: &str, limits: [usize; 2]) -> Result<()> {
        let limit = limits[usize::from(self.service == Service::Datagram)];
        if data.len() <= limit {
            return Ok(());
        }
        let len = data.len();
        Err(Error::invalid(format!(
            "{message} carries up to {limit} bytes of private data, not {len}"
        )))
    }

    /// Takes the path and the sequence numbers from the id, and the timers from the queue pair:
    /// rdma_cm's own would pause a sender for 655 ms whenever it finds no receive.
    fn connect_queue_pair(
        &mut self,
        context: &Context,
        attempt: &Attempt,
        wanted: Reads,
    ) -> Result<QueuePairAddress> {
        if context.is_iwarp {
            let pair = &attempt.queue_pair;
            if let Some(target) = self.flush_target.filter(|_| pair.spec.confirms_delivery) {
                pair.flush_target.get_or_init(|| target);
            }
            // The kernel connects the queue pair itself, and tells nothing about the peer's.
            let gid = Gid::from(self.address.ip());
            let peer = QueuePairAddress::new(Lid::default(), gid, QueuePairNumber::default());
            return Ok(peer.with_max_reads(wanted.issued));
        }
        let mut attributes = |state| {
            self.id.attributes(state).map_err(|cause| handshake_error(context, self.address, cause))
        };
        let init = attributes(IBV_QPS_INIT)?;
        let receiving = attributes(IBV_QPS_RTR)?;
        let sending = attributes(IBV_QPS_RTS)?;
        let offer = offer(&attempt.queue_pair, wanted);
        let spec = &attempt.queue_pair.spec;
        let mtu = Mtu::from_code(receiving.path_mtu as u8).unwrap_or(Mtu::MIN);
        let pkey_index = match spec.pkey {
            Some(pkey) => Port::query(context, init.port_num)?.pkey_index(pkey)?,
            None => init.pkey_index,
        };
        let mut params = ConnectParams {
            vector: receiving.ah_attr,
            place: Some((init.port_num, pkey_index)),
            mtu: if spec.is_mtu_agreed { mtu.min(spec.mtu) } else { mtu },
            peer_number: QueuePairNumber::new(receiving.dest_qp_num),
            receive_psn: Psn::new(receiving.rq_psn),
            send_psn: Psn::new(sending.sq_psn),
            reads_served: offer.responder_resources,
            reads_issued: offer.initiator_depth,
            ece: self.id.remote_ece(),
        };
        if let level @ 1.. = spec.path.service_level {
            params.vector.sl = level;
        }
        if let class @ 1.. = spec.path.traffic_class {
            params.vector.grh.traffic_class = class;
        }
        if let rate @ 1.. = spec.path.static_rate {
            params.vector.static_rate = rate;
        }
        attempt.finish(&params)?;
        let (lid, gid) = (Lid::new(params.vector.dlid), to_gid(params.vector.grh.dgid));
        let peer = QueuePairAddress::new(lid, gid, params.peer_number);
        Ok(peer.with_psn(params.receive_psn).with_mtu(params.mtu).with_max_reads(wanted.issued))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.id.is_inherited() {
            return;
        }
        // After a failure here, destroying the id still tells the peer.
        let _ = match self.stage {
            Stage::Requested(_) => self.id.reject(&[]),
            Stage::Accepted(_) | Stage::Connected => self.id.disconnect(),
            Stage::Member => self.id.leave(self.address),
            _ => Ok(()),
        };
    }
}
