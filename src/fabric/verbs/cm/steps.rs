//! Carries each id from one of librdmacm's events to the next.

use super::{
    super::{
        context::Context, flush::FlushTarget, handle::is_empty, port::Port, snapshot::to_gid,
        sys::rdma_cm_event_type::*,
    },
    Entry, Manager, Origin, Stage,
    errors::{OTHER_FABRIC, handshake_error, no_route, not_joined},
    id::{Detail, Id, RawEvent, Reads},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Lid, Mtu, QKey, QueuePairAddress, QueuePairNumber},
    fabric::{CmEvent, CmId, Event, Path, Service},
};
use std::io;

/// A flood of requests must not keep the poller from its completions.
const EVENTS_PER_TURN: usize = 64;

/// The private data with which a listener turns down a request that reached another device.
const WRONG_DEVICE: &[u8] = b"verbline1: listening on another device";

impl Manager {
    pub fn read_events(&mut self, events: &mut Vec<Event>) {
        for _ in 0..EVENTS_PER_TURN {
            let Some(channel) = &mut self.channel else { return };
            match channel.next() {
                Ok(raw_event) => self.dispatch(raw_event, events),
                Err(cause) if is_empty(&cause) => return,
                Err(cause) => {
                    return self
                        .fail_all(&self.context.error("read rdma_cm's events", cause), events);
                }
            }
        }
    }

    fn dispatch(&mut self, mut raw_event: RawEvent, events: &mut Vec<Event>) {
        let name = raw_event.id;
        if let Some(id) = raw_event.request.take() {
            let request = self.admit(name, id, raw_event);
            return events.extend(request.map(|request| Event::Cm(name, request)));
        }
        let Some(entry) = self.entries.get_mut(&name) else { return };
        if raw_event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL
            && entry.id.device().is_none_or(|device| device == self.context.name)
        {
            return self.context.fail("was removed");
        }
        if matches!(entry.stage, Stage::Abandoned { .. }) {
            return drop(self.entries.remove(&name));
        }
        if let (RDMA_CM_EVENT_DISCONNECTED, &Stage::Accepted(peer)) = (raw_event.kind, &entry.stage)
        {
            // The peer's confirmation was lost, but it had connected, and may have sent messages.
            events.push(Event::Cm(name, CmEvent::Established { peer, private_data: Vec::new() }));
        }
        let outcome = entry.advance(&self.context, self.origin, raw_event);
        let event = outcome.unwrap_or_else(|error| {
            entry.stage = Stage::Ended;
            Some(CmEvent::Failed(error))
        });
        events.extend(event.map(|event| Event::Cm(name, event)));
    }

    /// Takes on a request, unless it is not for this listener.
    fn admit(&mut self, listener: CmId, mut id: Id, raw_event: RawEvent) -> Option<CmEvent> {
        let listener = self.entries.get(&listener)?;
        let is_private = listener.address.ip().is_loopback() && listener.id.device().is_none();
        let service = listener.service;
        let addresses = id.addresses();
        let (local, address) = (addresses.local?, addresses.peer?);
        // The kernel treats a loopback address as it does the wildcard.
        if is_private && local.ip() != address.ip() {
            let _ = id.reject(&[]);
            return None;
        }
        if let Some(device) = id.device().filter(|device| *device != self.context.name) {
            let listening = &self.context.name;
            crate::log::warn!(%address, device, listening, "rejected a request that reached another device");
            let _ = id.reject(WRONG_DEVICE);
            return None;
        }
        let name = self.new_name();
        id.set_name(name);
        let stage = Stage::Requested(raw_event.reads());
        let flush_target = FlushTarget::announced_in(&raw_event.private_data);
        self.entries.insert(name, Entry { flush_target, id, service, address, stage });
        Some(CmEvent::Request { id: name, private_data: raw_event.private_data })
    }
}

impl RawEvent {
    fn reads(&self) -> Reads {
        match self.detail {
            Detail::Connected { reads } => reads,
            Detail::Datagram { .. } => Reads::default(),
        }
    }

    fn cause(&self) -> io::Error {
        match self.status {
            ..0 => io::Error::from_raw_os_error(self.status.saturating_neg()),
            status => io::Error::other(format!("rdma_cm event {}, status {status}", self.kind)),
        }
    }

    /// The peer of a look-up, or a group.
    fn datagram_address(&self, mtu: Mtu) -> Result<QueuePairAddress> {
        let Detail::Datagram { vector, number, qkey } = self.detail else {
            return Err(Error::new(ErrorKind::Protocol, "rdma_cm gave no datagram address"));
        };
        let (lid, gid) = (Lid::new(vector.dlid), to_gid(vector.grh.dgid));
        let address = QueuePairAddress::new(lid, gid, QueuePairNumber::new(number));
        Ok(address.with_qkey(QKey::new(qkey)).with_mtu(mtu))
    }

    /// The path that an InfiniBand subnet's administrator has given.
    fn subnet_path(&self) -> Option<Path> {
        let Detail::Datagram { vector, .. } = self.detail else { return None };
        (vector.dlid != 0).then_some(Path {
            service_level: vector.sl,
            traffic_class: vector.grh.traffic_class,
            path_bits: vector.src_path_bits,
            hop_limit: vector.grh.hop_limit,
            static_rate: vector.static_rate,
            flow_label: vector.grh.flow_label,
        })
    }
}

impl Entry {
    fn advance(
        &mut self,
        context: &Context,
        origin: Origin,
        raw_event: RawEvent,
    ) -> Result<Option<CmEvent>> {
        let address = self.address;
        let datagram_address = |id: &Id| {
            let port_mtu = || Port::query(context, origin.port.number).map(|port| port.mtu());
            raw_event.datagram_address(id.path_mtu().map_or_else(port_mtu, Ok)?)
        };
        let (stage, event) = match (raw_event.kind, &self.stage) {
            (_, Stage::Ended | Stage::Lost(_)) => return Ok(None),
            (RDMA_CM_EVENT_ADDR_RESOLVED, &Stage::Resolving { since, timeout, join }) => {
                self.check_device(context)?;
                if let Some(send_only) = join {
                    self.id
                        .join(address, send_only)
                        .map_err(|cause| not_joined(context, address, cause))?;
                    self.stage = Stage::Member;
                } else {
                    let resolving = self.id.resolve_route(timeout.saturating_sub(since.elapsed()));
                    resolving.map_err(|cause| no_route(context, address, cause))?;
                }
                return Ok(None);
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, _) => (Stage::Resolved, CmEvent::Resolved),
            (RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR, _) => {
                return Err(no_route(context, address, raw_event.cause()));
            }
            (RDMA_CM_EVENT_MULTICAST_JOIN, _) => {
                let (group, path) = (datagram_address(&self.id)?, raw_event.subnet_path());
                (Stage::Member, CmEvent::Joined { group, path })
            }
            (RDMA_CM_EVENT_MULTICAST_ERROR, _) => {
                return Err(not_joined(context, address, raw_event.cause()));
            }
            (RDMA_CM_EVENT_ESTABLISHED, Stage::Connecting(None)) => {
                let peer = datagram_address(&self.id)?;
                (Stage::Ended, CmEvent::Established { peer, private_data: raw_event.private_data })
            }
            (
                RDMA_CM_EVENT_CONNECT_RESPONSE | RDMA_CM_EVENT_ESTABLISHED,
                Stage::Connecting(Some(attempt)),
            ) => {
                self.flush_target = FlushTarget::announced_in(&raw_event.private_data);
                let peer = self.connect_queue_pair(context, &attempt.clone(), raw_event.reads())?;
                // On iWARP the handshake has no third step.
                if raw_event.kind == RDMA_CM_EVENT_CONNECT_RESPONSE {
                    self.id
                        .establish()
                        .map_err(|cause| handshake_error(context, address, cause))?;
                }
                (
                    Stage::Connected,
                    CmEvent::Established { peer, private_data: raw_event.private_data },
                )
            }
            (RDMA_CM_EVENT_ESTABLISHED, &Stage::Accepted(peer)) => {
                (Stage::Connected, CmEvent::Established { peer, private_data: Vec::new() })
            }
            (RDMA_CM_EVENT_DISCONNECTED, _) | (RDMA_CM_EVENT_REJECTED, Stage::Connected) => {
                // The peer waits for this answer. It fails only if none is due.
                let _ = self.id.disconnect();
                (Stage::Ended, CmEvent::Disconnected)
            }
            (RDMA_CM_EVENT_REJECTED, _) => (Stage::Ended, self.rejection(raw_event)),
            // A look-up that is turned down ends so, with the answer's status.
            (RDMA_CM_EVENT_UNREACHABLE, _) if raw_event.status > 0 => {
                (Stage::Ended, self.rejection(raw_event))
            }
            (RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR, _) => {
                let cause = raw_event.cause();
                let message =
                    format!("{address} does not answer over RDMA: {cause}. {OTHER_FABRIC}");
                return Err(Error::new(ErrorKind::PeerLost, message));
            }
            _ => return Ok(None),
        };
        self.stage = stage;
        Ok(Some(event))
    }

    fn check_device(&self, context: &Context) -> Result<()> {
        let Some(other) = self.id.device().filter(|device| *device != context.name) else {
            return Ok(());
        };
        let message = format!(
            "the route to {} leaves by {other}, not by {}. Open {other}, or open this device \
             with its own IP address",
            self.address.ip(),
            context.name
        );
        Err(Error::new(ErrorKind::InvalidAddress, message))
    }

    fn rejection(&self, raw_event: RawEvent) -> CmEvent {
        const NO_LISTENER: [i32; 2] = [8, 1];
        const BY_THE_PROGRAM: [i32; 2] = [28, 2];
        let RawEvent { status, mut private_data, .. } = raw_event;
        let (address, column) = (self.address, usize::from(self.service == Service::Datagram));
        let message = if !matches!(self.stage, Stage::Connecting(_)) {
            format!("{address} withdrew its request")
        } else if private_data.starts_with(WRONG_DEVICE) {
            private_data.clear();
            format!(
                "{address} belongs to another RDMA device than the one on which the peer listens. \
                 Connect to an address of that device"
            )
        } else if status == NO_LISTENER[column] {
            format!("nothing listens on {address} over RDMA. {OTHER_FABRIC}")
        } else if status == BY_THE_PROGRAM[column] {
            format!("{address} rejected the request")
        } else if status < 0 {
            format!("{address} rejected the request, or nothing listens there. {OTHER_FABRIC}")
        } else {
            format!("{address} rejected the request (InfiniBand CM reason {status})")
        };
        CmEvent::Rejected { error: Error::new(ErrorKind::Rejected, message), private_data }
    }
}
