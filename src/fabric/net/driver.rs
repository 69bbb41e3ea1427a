//! One poller's queues on the net fabric.

use super::{
    datagram::{Datagrams, group},
    engine::Engine,
    interface::Interface,
    numbers::{Numbers, Slot},
    receives::{Common, Posting, SharedQueue},
    sockets::{Owner, Sockets},
    stream::{Streams, frame::MAX_READS},
    transport::Tcp,
    windows::Windows,
};
use crate::{
    Error, Result,
    address::{Gid, Lid, Psn, QueuePairAddress},
    fabric::{
        Completion, Driver, Event, Job, Polled, Posted, QueueGrant, QueueId, QueueSpec, Ready,
        ReceiveRequest, ReceiveTarget, Selector, SendRequest, Service, Sge, SharedQueueId,
        TransportKind, WorkId,
        driver::PartlyPosted,
        soft::{Connector, HasConnector, Outbox, ReceiveQueue, SocketTransport},
    },
    info::FabricKind,
    sync::Process,
};
use slab::Slab;
use std::{net::IpAddr, sync::Arc, time::Instant};

pub(super) struct NetDriver {
    interface: Interface,
    sockets: Sockets,
    common: Common,
    streams: Streams,
    datagrams: Datagrams,
    connector: Connector<Tcp>,
    numbers: Numbers,
    /// Where peers connect by address, from the first queue pair that they could want.
    direct_port: Option<Lid>,
    process: Process,
    aborted: bool,
}

impl NetDriver {
    pub fn new(
        interface: Interface,
        engine: &Engine,
        windows: Arc<Windows>,
        selector: Arc<Selector>,
    ) -> Result<Self> {
        Ok(Self {
            sockets: Sockets::new(engine, &selector)?,
            common: Common { outbox: Outbox::default(), shared: Slab::new(), windows },
            streams: Streams::default(),
            datagrams: Datagrams::new(interface.clone()),
            connector: Connector::new(Tcp(interface.clone()), selector),
            numbers: Numbers::new()?,
            direct_port: None,
            process: Process::current(),
            aborted: false,
            interface,
        })
    }

    #[cfg(test)]
    pub fn first_socket(&self) -> std::os::fd::BorrowedFd<'_> {
        self.sockets.fd(super::sockets::SocketId::FIRST)
    }

    fn direct_port(&mut self) -> Result<Lid> {
        if let Some(port) = self.direct_port {
            return Ok(port);
        }
        let own = &self.interface;
        if own.name.is_none() && !own.chosen {
            // Loopback is down, which leaves the connection manager.
            return Ok(Lid::default());
        }
        let (socket, local) = Tcp(own.clone()).listen(own.scoped(own.ip, 0), Service::Connected)?;
        self.connector.listen_direct(socket)?;
        Ok(*self.direct_port.insert(Lid::new(local.port())))
    }

    /// Takes in what the sockets have. Returns whether there was anything.
    fn read(&mut self) -> bool {
        let mut busy = self.datagrams.deliver_held(&mut self.sockets, &mut self.common);
        self.sockets.select();
        while let Some(owner) = self.sockets.next_readable() {
            self.read_socket(owner);
            busy = true;
        }
        let mut index = 0;
        while let Some(owner) = self.sockets.hot(index) {
            busy |= self.read_socket(owner);
            index += 1;
        }
        busy
    }

    #[inline]
    fn read_socket(&mut self, owner: Owner) -> bool {
        match owner {
            Owner::Link(link) => self.streams.read(link, &mut self.sockets, &mut self.common),
            Owner::Inbox(inbox) => self.datagrams.read(inbox, &mut self.sockets, &mut self.common),
        }
    }

    #[inline]
    fn write(&mut self) -> bool {
        self.streams.write(&mut self.sockets, &mut self.common)
            | self.datagrams.write(&mut self.sockets, &mut self.common)
    }

    #[cold]
    fn hear_meeting(&mut self) {
        self.streams.lost.drain(..).for_each(|queue| self.connector.peer_left(queue));
        while let Some(connected) = self.connector.next_connected() {
            if let Slot::Connected(key) = Slot::of(connected.queue) {
                self.streams.adopt(key, connected, &mut self.sockets, &mut self.common);
            }
        }
    }

    fn has_news(&self) -> bool {
        self.connector.has_news() || !self.streams.lost.is_empty()
    }

    fn post_to_queue(&mut self, queue: QueueId, posting: Posting<'_>) {
        match Slot::of(queue) {
            Slot::Connected(key) => self.streams.post_receives(key, posting, &mut self.common),
            Slot::Datagram(key) => {
                self.datagrams.post_receives(key, posting, &mut self.sockets, &mut self.common);
            }
        }
    }

    fn post_to_shared(&mut self, shared: usize, posting: Posting<'_>) {
        posting.add_to(&mut self.common.shared[shared].posted);
        for _ in 0..self.common.shared[shared].waiting.len() {
            let SharedQueue { posted, waiting, .. } = &mut self.common.shared[shared];
            let Some(queue) = waiting.front().copied().filter(|_| !posted.is_empty()) else {
                break;
            };
            waiting.pop_front();
            match Slot::of(queue) {
                Slot::Connected(key) => self.streams.refilled(key, &mut self.common),
                Slot::Datagram(key) => self.datagrams.refilled(key, &mut self.sockets),
            }
        }
    }

    /// Stops a queue pair, and drops the events that would reach its successor.
    fn retire(&mut self, queue: QueueId) -> Result<()> {
        self.stop_queue(queue)?;
        self.common.outbox.forget(queue);
        self.streams.lost.retain(|&lost| lost != queue);
        Ok(())
    }
}

fn datagram_key(queue: QueueId) -> Result<usize> {
    match Slot::of(queue) {
        Slot::Datagram(key) => Ok(key),
        Slot::Connected(_) => Err(Error::invalid("only a datagram queue pair can hear a group")),
    }
}

impl Driver for NetDriver {
    fn create_queue(&mut self, spec: &QueueSpec) -> Result<(QueueId, QueueGrant)> {
        crate::fabric::soft::only_partition("net", spec.pkey)?;
        let is_datagram = spec.transport == TransportKind::UnreliableDatagram;
        let slot =
            if is_datagram { self.datagrams.vacant_slot() } else { self.streams.vacant_slot() };
        let (id, number) = self.numbers.next(slot)?;
        let mut address = QueuePairAddress {
            fabric: FabricKind::Net,
            gid: self.interface.ip.into(),
            lid: Lid::default(),
            number,
            psn: spec.psn,
            mtu: spec.mtu.min(self.interface.mtu),
            qkey: spec.qkey,
            max_reads: spec.max_reads.min(MAX_READS),
        };
        if is_datagram {
            address = self.datagrams.create(id, address, spec, &mut self.sockets)?;
        } else {
            address.lid = self.direct_port()?;
            self.streams.create(id, address, spec);
        }
        self.connector.register(id, address, spec.transport);
        // A payload is read when it is written to the socket, not when it is posted.
        Ok((
            id,
            QueueGrant {
                address,
                send_depth: spec.send_depth,
                inline_limit: 0,
                copies_inline: false,
            },
        ))
    }

    fn connect(&mut self, queue: QueueId, peer: &QueuePairAddress) -> Result<Option<Job>> {
        match Slot::of(queue) {
            Slot::Connected(_) => self.connector.connect_direct(queue, peer)?,
            Slot::Datagram(_) => return Err(Error::invalid("a datagram queue pair has no peer")),
        }
        Ok(None)
    }

    fn stop_queue(&mut self, queue: QueueId) -> Result<()> {
        match Slot::of(queue) {
            Slot::Connected(key) => self.streams.stop_flushed(key, &mut self.common),
            Slot::Datagram(key) => self.datagrams.stop(key, &mut self.common),
        }
        self.connector.withdraw(queue);
        // The peer is told now, as no poll need follow.
        self.streams.write(&mut self.sockets, &mut self.common);
        Ok(())
    }

    fn reset_queue(&mut self, queue: QueueId, psn: Psn) -> Result<QueuePairAddress> {
        self.retire(queue)?;
        let (address, transport) = match Slot::of(queue) {
            Slot::Connected(key) => {
                (self.streams.reset(key, psn), self.streams.spec(key).transport)
            }
            Slot::Datagram(key) => {
                let address = self.datagrams.reset(key, psn, &mut self.sockets);
                (address, TransportKind::UnreliableDatagram)
            }
        };
        self.connector.register(queue, address, transport);
        Ok(address)
    }

    fn destroy_queue(&mut self, queue: QueueId) -> Result<()> {
        self.retire(queue)?;
        match Slot::of(queue) {
            Slot::Connected(key) => self.streams.remove(key),
            Slot::Datagram(key) => self.datagrams.remove(key, &mut self.sockets),
        }
        Ok(())
    }

    unsafe fn post_sends(
        &mut self,
        queue: QueueId,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, PartlyPosted> {
        let common = &mut self.common;
        match Slot::of(queue) {
            Slot::Connected(key) => self.streams.post_sends(key, first, requests, sges, common),
            Slot::Datagram(key) => self.datagrams.post_sends(key, first, requests, sges, common),
        }
        Ok(Posted::AwaitsPoll)
    }

    unsafe fn post_receives(
        &mut self,
        target: ReceiveTarget,
        requests: &[ReceiveRequest],
    ) -> Result<(), PartlyPosted> {
        match target {
            ReceiveTarget::Queue(queue) => self.post_to_queue(queue, Posting::Plain(requests)),
            ReceiveTarget::Shared(id) => self.post_to_shared(id.0, Posting::Plain(requests)),
        }
        Ok(())
    }

    unsafe fn post_scatter(&mut self, queue: QueueId, id: WorkId, sges: &[Sge]) -> Result<()> {
        self.post_to_queue(queue, Posting::Scatter(id, sges));
        Ok(())
    }

    fn poll(&mut self, completions: &mut [Completion], events: &mut Vec<Event>) -> Polled {
        // What is ready already is handed out before more is read, so that receives are reposted.
        let backlog = !self.common.outbox.is_empty() || self.has_news();
        if self.has_news() {
            self.hear_meeting();
        }
        let mut busy = self.write() | backlog;
        if !backlog && self.read() {
            // Acknowledgements go now: the program may not poll again for a long time.
            self.write();
            busy = true;
        }
        let completions = self.common.outbox.drain(completions, events);
        if self.has_news() && self.common.outbox.is_empty() {
            self.hear_meeting();
            self.connector.take_events(events);
        }
        Polled { completions, busy }
    }

    fn arm(&mut self) -> Result<()> {
        self.sockets.arm()
    }

    fn service(&mut self, ready: &[Ready], now: Instant, _: &mut Vec<Event>) {
        let sockets = self.sockets.collect(ready);
        for ready in &sockets {
            match self.sockets.has_room(ready) {
                Some(Owner::Link(link)) => self.streams.mark_dirty(link),
                Some(Owner::Inbox(inbox)) => self.datagrams.has_room(inbox),
                None => {}
            }
        }
        self.connector.service(ready, now);
        self.streams.run_timers(now, &mut self.sockets, &mut self.common);
        self.sockets.tick(sockets);
    }

    fn deadline(&self) -> Option<Instant> {
        self.connector.deadline().into_iter().chain(self.streams.deadline()).min()
    }

    fn has_undelivered(&self) -> bool {
        self.streams.has_undelivered(&self.sockets)
    }

    fn abort(&mut self) {
        self.aborted = true;
    }

    fn create_shared_queue(&mut self, _depth: usize, size: usize) -> Result<SharedQueueId> {
        let size = size.try_into().unwrap_or(u32::MAX);
        let queue = SharedQueue { posted: ReceiveQueue::default(), size, waiting: [].into() };
        Ok(SharedQueueId(self.common.shared.insert(queue)))
    }

    fn destroy_shared_queue(&mut self, shared: SharedQueueId) -> Result<()> {
        self.common.shared.remove(shared.0);
        Ok(())
    }

    fn attach(&mut self, queue: QueueId, group: Gid, lid: Lid) -> Result<()> {
        self.datagrams.attach(datagram_key(queue)?, group, lid, &mut self.sockets)
    }

    fn detach(&mut self, queue: QueueId, group: Gid, _: Lid) -> Result<()> {
        self.datagrams.detach(datagram_key(queue)?, group, &mut self.sockets)
    }
}

impl HasConnector for NetDriver {
    type SocketTransport = Tcp;

    fn connector(&self) -> &Connector<Tcp> {
        &self.connector
    }

    fn connector_mut(&mut self) -> &mut Connector<Tcp> {
        &mut self.connector
    }

    fn group(&self, ip: IpAddr) -> Result<QueuePairAddress> {
        // The kernel joins when a queue pair is attached, and a sender needs no membership.
        Ok(group::address(ip, &self.interface))
    }
}

impl Drop for NetDriver {
    fn drop(&mut self) {
        // In a forked child, the sockets are no longer there.
        if self.process.is_current() && !self.aborted {
            self.streams.close_all(&mut self.sockets, &mut self.common);
        }
    }
}
