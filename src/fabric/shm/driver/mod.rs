//! One poller's queue pairs, and their links to peers.

mod backoff;
mod datagrams;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod lone;
mod peer_table;
mod peers;
mod progress;
mod queue_pair;
mod queues;
#[cfg(any(test, fuzzing))]
mod rig;
#[cfg(test)]
mod tests;

use super::{
    NAME,
    control::{Names, Need},
    exports::Exports,
    groups::{self, Directory, Membership},
    link::{Batch, Link, LinkError, SendContext},
    receives::Receives,
    ring::{bell, news},
    segment::{Segment, Sharing},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Gid, Lid, LocalKey, Mtu, Psn, QKey, QueuePairAddress, QueuePairNumber},
    fabric::{
        Completion, Driver, Event, Job, Polled, Posted, QueueGrant, QueueId, QueueSpec, Ready,
        ReceiveRequest, ReceiveTarget, Selector, SendRequest, Sge, SharedQueueId, Verb, WorkId,
        driver::PartlyPosted,
        soft::{Connector, HasConnector, Outbox},
    },
    info::FabricKind,
    random,
};
use backoff::Backoff;
use peer_table::Peers;
use queue_pair::{Ending, Queue};
use slab::Slab;
use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    os::fd::OwnedFd,
    ptr::NonNull,
    sync::Arc,
    time::Instant,
};

const GROUP_NUMBER: QueuePairNumber = QueuePairNumber::new(0xff_ffff);
/// The Q_Key that rdma_cm gives to groups.
const GROUP_QKEY: QKey = QKey::new(0x0123_4567);

pub(super) struct ShmDriver {
    gid: Gid,
    names: Names,
    exports: Arc<Exports>,
    selector: Arc<Selector>,
    connector: Connector<Names>,
    peers: Peers,
    queues: Slab<Queue>,
    by_number: HashMap<QueuePairNumber, usize>,
    receives: Slab<Receives>,
    links: Slab<Link>,
    /// The links that are polled, and which of them is next.
    active: Vec<usize>,
    next_active: usize,
    backoff: Backoff,
    /// When to look at links that are not active.
    timers: BTreeSet<(Instant, usize)>,
    bell: Segment<{ bell::LEN }>,
    bell_descriptor: OwnedFd,
    asleep: bool,
    /// How often it has been armed.
    sleeps: u64,
    outbox: Outbox,
    directory: Directory,
    /// The last serial number of a datagram link.
    serial: u32,
}

impl ShmDriver {
    pub fn new(exports: Arc<Exports>, selector: Arc<Selector>) -> Result<Self> {
        let mut gid = random::bytes::<16>()?;
        // A unique local address, so that it never reads as a group.
        gid[0] = 0xfd;
        let (gid, names) = (Gid::from_bytes(gid), Names::new());
        let (bell, bell_descriptor) =
            Segment::create("verbline-bell", bell::LEN, Sharing::Writable)?;
        Ok(Self {
            gid,
            peers: Peers::new(&names.driver(gid), &selector)?,
            connector: Connector::new(names.clone(), selector.clone()),
            names,
            exports,
            selector,
            queues: Slab::new(),
            by_number: HashMap::new(),
            receives: Slab::new(),
            links: Slab::new(),
            active: Vec::new(),
            next_active: 0,
            backoff: Backoff::default(),
            timers: BTreeSet::new(),
            bell: bell.sized(),
            bell_descriptor,
            asleep: false,
            sleeps: 0,
            outbox: Outbox::default(),
            directory: Directory::default(),
            serial: 0,
        })
    }

    /// # Safety
    /// As for [`Driver::post_sends`].
    #[inline(never)]
    unsafe fn post(
        &mut self,
        queue: QueueId,
        first: WorkId,
        chain: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, PartlyPosted> {
        let Some(index) = self.queues[queue.0].link else {
            // SAFETY: the caller's promise is the same.
            return unsafe { self.post_unlinked(queue.0, first, chain, sges) }
                .map(|()| Posted::InFlight);
        };
        let link = &mut self.links[index];
        let peer = &self.peers[link.peer];
        let context = &mut SendContext { peer, exports: &self.exports, outbox: &mut self.outbox };
        // SAFETY: the caller's promise is the same.
        let outcome = unsafe { link.post(context, first, chain, sges) };
        Ok(self.after_post(index, outcome))
    }

    #[inline]
    fn after_post(&mut self, index: usize, outcome: Result<Posted, LinkError>) -> Posted {
        match outcome {
            Ok(posted) => {
                self.activate(index);
                posted
            }
            Err(error) => {
                self.fail_link(index, error);
                Posted::InFlight
            }
        }
    }

    /// Tells senders of `count` new receives, and lets starved links go on.
    #[inline]
    fn receives_posted(&mut self, target: ReceiveTarget, count: usize, smallest: u32) {
        let index = self.receives_of(target);
        let receives = &mut self.receives[index];
        if let ReceiveTarget::Queue(queue) = target {
            let queue = &self.queues[queue.0];
            if queue.stopped {
                return receives.queue.flush(queue.address.number, &mut self.outbox);
            }
            let link = queue.link.map(|link| &self.links[link]);
            receives.count(count, smallest, link.map_or(0, Link::accepted));
            if let Some(link) = link {
                link.grant(receives.credit());
                link.halves.announce(&self.peers[link.peer], news::PROGRESS);
            }
        }
        while let Some(starved) = self.receives[index].starved.pop() {
            self.links[starved].set_starved(false);
            self.activate(starved);
        }
    }

    #[inline]
    fn receives_of(&self, target: ReceiveTarget) -> usize {
        match target {
            ReceiveTarget::Queue(queue) => self.queues[queue.0].receives,
            ReceiveTarget::Shared(shared) => shared.0,
        }
    }

    /// Links the queue pairs that the connection manager has brought together.
    fn link_those_met(&mut self) {
        while let Some(connected) = self.connector.next_connected() {
            if let Err(error) = self.link_queue(connected.queue, &connected.peer) {
                self.outbox.report(Event::QueueFailed(connected.queue, error));
            }
        }
    }

    #[inline(never)]
    fn poll_all(&mut self, completions: &mut [Completion], events: &mut Vec<Event>) -> Polled {
        let known_events = events.len();
        let mut batch = Batch { slots: completions, len: 0 };
        // Receives complete straight into the batch, so what is older must go first.
        if !self.outbox.is_empty() {
            batch.len = self.outbox.drain(batch.slots, events);
        }
        let mut busy = self.poll_links(&mut batch);
        if !self.outbox.is_empty() {
            batch.len += self.outbox.drain(&mut batch.slots[batch.len..], events);
            busy |= !self.outbox.is_empty();
        }
        if self.connector.has_news() {
            self.link_those_met();
            self.connector.take_events(events);
            busy = true;
        }
        busy |= events.len() > known_events;
        // A link that is still active had work after arming, so its peer will not ring the bell.
        if self.asleep && (busy || batch.len > 0 || !self.active.is_empty()) {
            self.set_asleep(false);
            busy = true;
        }
        Polled { completions: batch.len, busy }
    }

    fn peer_of(&self, queue: QueueId, gid: Option<Gid>) -> Option<usize> {
        let queue = &self.queues[queue.0];
        let link = match (gid, queue.datagrams.recent) {
            (None, _) => queue.link?,
            (Some(gid), Some(((recent, _), link))) if recent == gid => link,
            (Some(gid), _) => return self.peers.by_gid.get(&gid).copied(),
        };
        Some(self.links[link].peer)
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.asleep = asleep;
        self.sleeps += u64::from(asleep);
        bell::set_sleep(&self.bell, if asleep { self.sleeps } else { bell::AWAKE });
    }
}

impl Driver for ShmDriver {
    fn create_queue(&mut self, spec: &QueueSpec) -> Result<(QueueId, QueueGrant)> {
        crate::fabric::soft::only_partition("shm", spec.pkey)?;
        let queue = self.add_queue(spec);
        let address = self.queues[queue.0].address;
        let QueueSpec { send_depth, inline_limit, .. } = *spec;
        Ok((queue, QueueGrant { address, send_depth, inline_limit, copies_inline: false }))
    }

    fn connect(&mut self, queue: QueueId, peer: &QueuePairAddress) -> Result<Option<Job>> {
        peer.expect_fabric(FabricKind::Shm)?;
        self.link_queue(queue, peer).map(|()| None)
    }

    fn stop_queue(&mut self, queue: QueueId) -> Result<()> {
        self.stop(queue.0, Ending::Orderly);
        if self.receives[self.queues[queue.0].receives].is_shared() {
            self.outbox.report(Event::LastReceiveTaken(queue));
        }
        Ok(())
    }

    fn reset_queue(&mut self, queue: QueueId, psn: Psn) -> Result<QueuePairAddress> {
        Ok(self.reset(queue, psn))
    }

    fn destroy_queue(&mut self, queue: QueueId) -> Result<()> {
        self.remove_queue(queue);
        Ok(())
    }

    unsafe fn post_sends(
        &mut self,
        queue: QueueId,
        first: WorkId,
        requests: &[SendRequest],
        sges: &[Sge],
    ) -> Result<Posted, PartlyPosted> {
        if let ([request], [sge]) = (requests, sges)
            && request.segments == 1
            // SAFETY: the caller's promise is the same.
            && let Some(posted) = unsafe {
                match request.verb {
                    Verb::Send => self.post_one(queue, first, request, sge),
                    Verb::SendTo { .. } => self.post_one_datagram(queue, request, sge),
                    _ => None,
                }
            }
        {
            return Ok(posted);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.post(queue, first, requests, sges) }
    }

    unsafe fn post_receives(
        &mut self,
        target: ReceiveTarget,
        requests: &[ReceiveRequest],
    ) -> Result<(), PartlyPosted> {
        let index = self.receives_of(target);
        self.receives[index].queue.post(requests);
        let smallest = requests.iter().fold(u32::MAX, |least, request| least.min(request.sge.len));
        self.receives_posted(target, requests.len(), smallest);
        Ok(())
    }

    unsafe fn post_scatter(&mut self, queue: QueueId, id: WorkId, sges: &[Sge]) -> Result<()> {
        let capacity = self.receives[self.queues[queue.0].receives].queue.post_scatter(id, sges);
        self.receives_posted(ReceiveTarget::Queue(queue), 1, capacity);
        Ok(())
    }

    fn poll(&mut self, completions: &mut [Completion], events: &mut Vec<Event>) -> Polled {
        self.poll_one(completions).unwrap_or_else(|| self.poll_all(completions, events))
    }

    fn arm(&mut self) -> Result<()> {
        for &index in &self.active {
            self.links[index].watch();
        }
        self.set_asleep(true);
        Ok(())
    }

    fn service(&mut self, ready: &[Ready], now: Instant, _: &mut Vec<Event>) {
        if self.asleep {
            self.set_asleep(false);
        }
        self.service_peers(ready, now);
        self.connector.service(ready, now);
        while let Some(&(due, link)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            if self.links.contains(link) {
                self.activate(link);
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let link = self.timers.first().map(|&(due, _)| due);
        [link, self.peers.retry_at, self.connector.deadline()].into_iter().flatten().min()
    }

    fn create_shared_queue(&mut self, _depth: usize, size: usize) -> Result<SharedQueueId> {
        Ok(SharedQueueId(self.receives.insert(Receives::new(Some(size)))))
    }

    fn destroy_shared_queue(&mut self, shared: SharedQueueId) -> Result<()> {
        self.receives.remove(shared.0);
        Ok(())
    }

    fn attach(&mut self, queue: QueueId, group: Gid, _: Lid) -> Result<()> {
        let queue = &mut self.queues[queue.0];
        queue.groups.push(Membership::join(&self.names, group, (self.gid, queue.address.number))?);
        Ok(())
    }

    fn detach(&mut self, queue: QueueId, group: Gid, _: Lid) -> Result<()> {
        self.queues[queue.0].groups.retain(|member| member.group != group);
        // A sender that is not told only writes datagrams that are dropped here.
        let _ = groups::tell_senders(&self.names);
        Ok(())
    }

    fn share(&mut self, queue: QueueId, gid: Option<Gid>, key: LocalKey) -> bool {
        let channel = self.peer_of(queue, gid).and_then(|peer| self.peers[peer].channel.as_ref());
        // What a datagram names is sent again as data if the peer cannot reach it.
        let need = if gid.is_some() { Need::Optional } else { Need::Required };
        channel.is_some_and(|channel| self.exports.lend(key, channel, need))
    }

    fn reach(
        &mut self,
        queue: QueueId,
        gid: Option<Gid>,
        key: LocalKey,
        at: u64,
        len: usize,
    ) -> Option<NonNull<u8>> {
        let peer = self.peer_of(queue, gid)?;
        let found = self.peers[peer].reach(key, at, len).ok().or_else(|| {
            // The arena was in the socket before anything named it.
            self.catch_up(peer);
            self.peers.known.get(peer)?.reach(key, at, len).ok()
        });
        NonNull::new(found?)
    }
}

impl HasConnector for ShmDriver {
    type SocketTransport = Names;

    fn connector(&self) -> &Connector<Names> {
        &self.connector
    }

    fn connector_mut(&mut self) -> &mut Connector<Names> {
        &mut self.connector
    }

    fn group(&self, ip: IpAddr) -> Result<QueuePairAddress> {
        if !ip.is_multicast() {
            let message = format!("cannot join {ip} on {NAME}: it is not a multicast address");
            return Err(Error::new(ErrorKind::InvalidAddress, message));
        }
        let address = QueuePairAddress::new(Lid::default(), ip.into(), GROUP_NUMBER);
        Ok(QueuePairAddress { fabric: FabricKind::Shm, qkey: GROUP_QKEY, mtu: Mtu::MAX, ..address })
    }

    fn accepted(&mut self) {
        self.link_those_met();
    }
}

impl Drop for ShmDriver {
    fn drop(&mut self) {
        let queues: Vec<_> = self.queues.iter().map(|(index, _)| QueueId(index)).collect();
        queues.into_iter().for_each(|queue| self.remove_queue(queue));
        self.hang_up_on_all();
    }
}
