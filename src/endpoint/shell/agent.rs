//! The endpoint's turn in the poller, and its life from opening to closing.

use super::{
    super::{
        EndpointAddress, EndpointCounters, Peer, PeerEvent,
        address::LaneAddress,
        protocol::{self, Ending, Name, PeerIndex, Protocol, Time},
    },
    channels::Channels,
    contacts::Contacts,
    inbox::Inbox,
    incoming::Transfers,
    lanes::Lanes,
    office::{Desk, Office},
    outbox::Payload,
    outgoing::Outgoing,
    parts::Kept,
};
use crate::{
    Error, ErrorKind, Result,
    fabric::GRH_LEN,
    poller::{
        Agent, AgentKey, Engine, EventLog, Flow, Linger, Owner, QueueSettings, Receiving, WaitList,
    },
};
use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant, SystemTime},
};

/// Headers and waiting messages are of many sizes, and each size takes a slab of the pool.
const PARTLY_USED_SLABS: usize = 384 << 10;
/// How long the last packets may take to leave.
const DRAIN_PATIENCE: Time = 1_000_000_000;
const EVENTS_KEPT: usize = 4096;

/// An endpoint to make, already checked against the device.
pub struct Plan {
    pub lanes: Vec<QueueSettings>,
    pub channel: Option<QueueSettings>,
    pub channel_limit: usize,
    pub identity: Option<u64>,
    pub peer_timeout: Duration,
    pub max_peers: usize,
    pub eager_limit: usize,
    pub send_backlog: usize,
    pub unexpected_limit: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    /// It waits until its messages are acknowledged.
    Flushing,
    /// It waits until its goodbyes are.
    Leaving,
    /// It says goodbye, once, to the peers from `next` on, and lets the last packets out.
    Draining {
        next: u32,
        deadline: Time,
    },
    Stopped,
}

pub struct Shell {
    pub(super) protocol: Protocol<Payload, Kept>,
    pub(super) office: Office,
    pub(super) key: AgentKey,
    pub(super) eager_limit: usize,
    pub(super) send_backlog: usize,
    /// A large message waits while this much is on offer to its peer, so that two ends which
    /// send to each other keep room to receive.
    pub(super) offer_limit: usize,
    /// The largest buffer that the pool can give beside this endpoint's rings.
    pub(super) largest_alloc: usize,
    /// A message has left since the last turn, so the next ones wait for company.
    pub(super) corked: bool,
    /// The packets' worth that was queued since the last turn.
    pub(super) burst: usize,
    /// Numbers offers and pings.
    pub(super) last_number: u64,
    pub(super) messages_sent: u64,
    name: Name,
    began: Instant,
    life: Life,
    /// No handle is left.
    abandoned: bool,
    /// Bounds closing when nobody awaits it.
    linger: Option<Linger>,
    peer_timeout: Duration,
    stop_waiters: WaitList,
}

impl Shell {
    pub fn open(plan: Plan, key: AgentKey, engine: &mut Engine) -> Result<Self> {
        let (owner, first) = (Owner { agent: key, token: 0 }, &plan.lanes[0]);
        let (ring_depth, packet_parts) = (first.spec.receive_depth, first.spec.send_segments - 1);
        let Receiving::Ring(ring) = first.receiving else { unreachable!("a lane has a ring") };
        // A size class is up to a quarter larger than what was asked for.
        let packet_size = ring.size + ring.size / 4;
        let (pool, ring_bytes) =
            (engine.allocator().limit(), plan.lanes.len() * ring_depth * packet_size);
        let contacts = Contacts::new(u32::from_ne_bytes(crate::random::bytes()?));
        let lanes = Lanes::open(plan.lanes, owner, engine)?;
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let name = Name {
            identity: plan.identity.unwrap_or_else(|| digest(&lanes.addresses()[0])),
            incarnation: since_1970.as_nanos() as u64,
        };
        let peer_timeout = plan.peer_timeout.as_nanos().min(1 << 62) as Time;
        let office = Office {
            lanes,
            contacts,
            inbox: Inbox::new(plan.unexpected_limit, (pool / 8).min(plan.unexpected_limit)),
            assemblies: Default::default(),
            transfers: Transfers::new(Channels::new(
                plan.channel_limit,
                plan.channel.clone(),
                owner,
                engine,
            )),
            outgoing: Outgoing::new(Channels::new(plan.channel_limit, plan.channel, owner, engine)),
            pings: Default::default(),
            events: EventLog::new(EVENTS_KEPT),
            refusal: None,
            loss: None,
            packet_parts,
            packet_size,
            held_in_pool: ring_depth / 2,
            keep_open: false,
        };
        let settings =
            protocol::Settings { name, peer_timeout, max_peers: plan.max_peers, ring_depth };
        Ok(Self {
            protocol: Protocol::new(settings),
            office,
            key,
            eager_limit: plan.eager_limit,
            send_backlog: plan.send_backlog,
            largest_alloc: engine.allocator().largest_beside(ring_bytes + PARTLY_USED_SLABS),
            offer_limit: pool / 4,
            corked: false,
            burst: 0,
            last_number: 0,
            messages_sent: 0,
            name,
            began: Instant::now(),
            life: Life::Running,
            abandoned: false,
            linger: None,
            peer_timeout: plan.peer_timeout,
            stop_waiters: WaitList::default(),
        })
    }

    pub fn address(&self, engine: &Engine) -> EndpointAddress {
        let fabric = engine.allocator().fabric().info().fabric;
        EndpointAddress { fabric, name: self.name, lanes: self.office.lanes.addresses() }
    }

    pub fn add_peer(&mut self, address: &EndpointAddress, engine: &mut Engine) -> Result<Peer> {
        self.office.refusal.clone().map_or(Ok(()), Err)?;
        let lanes = LaneAddress::to_wire(&address.lanes);
        let added = self.protocol.add(address.name, &lanes, &mut Desk(&mut self.office, engine));
        let index = added.ok_or_else(|| {
            let message =
                "the endpoint's table of peers is full: `forget` some, or raise `max_peers`";
            Error::new(ErrorKind::OutOfResources, message)
        })?;
        let contact = &mut self.office.contacts[index];
        contact.dropped &= !std::mem::take(&mut contact.gone);
        contact.known = true;
        engine.wake_agent(self.key);
        Ok(self.office.contacts.handle(index))
    }

    pub fn forget(&mut self, peer: Peer, engine: &mut Engine) {
        let is_known = self.office.contacts.get(peer).is_some_and(|contact| !contact.gone);
        if is_known && engine.aborted().is_none() {
            self.dismiss(peer.index, engine);
            self.office.lanes.ring_doorbells(engine);
            engine.wake_agent(self.key);
        }
    }

    /// Ends a session at once. A peer that may lack messages must not take that for a goodbye.
    fn dismiss(&mut self, index: PeerIndex, engine: &mut Engine) {
        let outbox = &self.office.contacts[index].outbox;
        let is_short = outbox.as_ref().is_some_and(|outbox| outbox.has_messages());
        let desk = &mut Desk(&mut self.office, engine);
        if is_short { self.protocol.reset(index, desk) } else { self.protocol.dismiss(index, desk) }
    }

    pub fn identity_of(&mut self, peer: Peer) -> Option<u64> {
        self.office.contacts.get(peer).map(|_| self.protocol.name(peer.index).identity)
    }

    pub fn event_cursor(&self) -> u64 {
        self.office.events.cursor()
    }

    /// The next event, or the end of them.
    pub fn next_event(
        &mut self,
        cursor: &mut u64,
        engine: &mut Engine,
    ) -> Option<Option<PeerEvent>> {
        engine.enlist(&mut self.office.events.waiters);
        let event = self.office.events.next(cursor, PeerEvent::Missed);
        (event.is_some() || self.life == Life::Stopped).then_some(event)
    }

    pub fn counters(&self) -> EndpointCounters {
        let (tally, office) = (self.protocol.tally(), &self.office);
        EndpointCounters {
            messages_sent: self.messages_sent,
            messages_received: office.inbox.arrived,
            large_direct: office.transfers.direct,
            large_in_pieces: office.transfers.in_pieces,
            packets_sent: tally.sent,
            data_packets_sent: tally.data_sent,
            packets_resent: tally.resent,
            packets_received: tally.received,
            junk_packets: tally.junk,
            repeated_packets: tally.repeated,
            foreign_packets: tally.foreign,
            refused_packets: tally.refused,
            peers: office.contacts.len(),
            unexpected_bytes: office.inbox.charged,
        }
    }

    #[inline]
    pub(super) fn now(&self) -> Time {
        self.began.elapsed().as_nanos() as Time
    }

    /// Stages all that may be sent now.
    #[inline]
    pub(super) fn pump(&mut self, now: Time, engine: &mut Engine) {
        let contacts = &mut self.office.contacts;
        contacts.touched.drain(..).for_each(|index| self.protocol.touch(index));
        contacts.resumed.drain(..).for_each(|index| self.protocol.prod(index));
        self.protocol.flush(now, &mut Desk(&mut self.office, engine));
        if self.office.lanes.is_resolving() {
            engine.wake_agent_on_notice(self.key);
        }
    }

    /// Refuses further calls, fails the receives, and drops what nobody will read now.
    fn refuse(&mut self, cause: Error, keep_arrived: bool, engine: &mut Engine) {
        let office = &mut self.office;
        office.refusal = Some(cause.clone());
        for key in office.inbox.posted.waiting(|_| true) {
            office.inbox.settle(key, Err(cause.clone()), &mut office.contacts, engine);
        }
        for index in (0..office.contacts.len() as u32).map(PeerIndex) {
            office.transfers.end_peer(
                (index, Ending::Dismissed),
                true,
                &mut office.contacts,
                engine,
            );
            // Sends that wait for room fail now.
            office.contacts.note_progress(index, engine);
        }
        office.inbox.purge(|_| !keep_arrived, &mut office.contacts);
    }

    fn begin_closing(&mut self, engine: &mut Engine) {
        if self.life == Life::Running {
            self.refuse(closed(), false, engine);
            let mut contacts = (0..self.office.contacts.len() as u32).map(PeerIndex);
            let lost = contacts.find(|&index| self.office.contacts[index].dropped);
            self.office.loss =
                lost.map(|index| self.office.error_of(self.office.contacts[index].ending));
            self.life = Life::Flushing;
            engine.wake_agent(self.key);
        }
    }

    /// Begins to close, and gives the outcome once it has.
    pub fn close(&mut self, engine: &mut Engine) -> Option<Result<()>> {
        self.begin_closing(engine);
        engine.enlist(&mut self.stop_waiters);
        (self.life == Life::Stopped).then(|| self.office.loss.clone().map_or(Ok(()), Err))
    }

    /// The last handle is gone: it closes by itself.
    pub fn abandon(&mut self, engine: &mut Engine) {
        self.abandoned = true;
        self.begin_exit(engine);
    }

    fn stop(&mut self, cause: Error, engine: &mut Engine) {
        self.office.lanes.stop(&cause, engine);
        self.refuse(cause, true, engine);
        for index in (0..self.office.contacts.len() as u32).map(PeerIndex) {
            if !self.office.contacts[index].gone {
                self.dismiss(index, engine);
            }
        }
        self.life = Life::Stopped;
        engine.notify(&mut self.stop_waiters);
        engine.notify(&mut self.office.events.waiters);
    }

    /// Takes closing as far as it goes now, and says when it is next due.
    #[cold]
    fn wind_down(&mut self, now: Time, engine: &mut Engine) -> Option<Time> {
        let peers = self.office.contacts.len() as u32;
        if self.life == Life::Flushing && !self.office.contacts.has_outboxes() {
            self.life = Life::Leaving;
            for index in (0..peers).map(PeerIndex) {
                if !self.office.contacts[index].gone {
                    self.protocol.leave(index, now, &mut Desk(&mut self.office, engine));
                }
            }
            self.pump(now, engine);
        }
        let mut has_expired = false;
        if self.life == Life::Flushing && !self.office.contacts.owes_messages() {
            // Only answers are left, which are not worth a dead peer's whole time-out.
            let brief =
                Linger::new(Duration::from_nanos(DRAIN_PATIENCE), self.office.contacts.progress);
            self.linger.take_if(|linger| linger.deadline > brief.deadline);
            self.linger.get_or_insert(brief);
        }
        if let (Life::Flushing, Some(linger)) = (self.life, &mut self.linger) {
            has_expired = linger.has_expired(self.office.contacts.progress, engine.now());
            engine.wake_agent_by(self.key, linger.deadline);
        }
        if has_expired || (self.life == Life::Leaving && !self.protocol.is_leaving()) {
            self.life = Life::Draining { next: 0, deadline: now + DRAIN_PATIENCE };
        }
        let Life::Draining { mut next, deadline } = self.life else { return None };
        while next < peers && self.office.lanes.has_room() {
            self.dismiss(PeerIndex(next), engine);
            next += 1;
        }
        if now >= deadline || (next == peers && self.office.lanes.is_drained(engine)) {
            self.stop(closed(), engine);
            return None;
        }
        self.life = Life::Draining { next, deadline };
        Some(deadline)
    }

    #[inline]
    fn read_packets(&mut self, now: Time, engine: &mut Engine) {
        let listens = !matches!(self.life, Life::Draining { .. } | Life::Stopped);
        let mut lane = 0;
        while let Some(queue) = self.office.lanes.queue(lane) {
            while let Some(mut arrival) = engine.next_arrival(queue) {
                if listens && arrival.buffer.len() >= GRH_LEN {
                    arrival.buffer.skip(GRH_LEN);
                    let desk = &mut Desk(&mut self.office, engine);
                    self.protocol.receive(Kept::Pool(arrival.buffer), now, desk);
                }
            }
            lane += 1;
        }
    }
}

impl Agent for Shell {
    fn run(&mut self, engine: &mut Engine) -> Flow {
        while engine.next_news(self.key).is_some() {}
        let now = self.now();
        (self.corked, self.burst, self.office.keep_open) = (false, 0, false);
        self.protocol.release_acks();
        self.read_packets(now, engine);
        if self.life != Life::Stopped
            && let Some(cause) = self.office.lanes.failure(engine)
        {
            self.office.loss = Some(cause.clone());
            self.stop(cause, engine);
        }
        self.protocol.expire(now, &mut Desk(&mut self.office, engine));
        self.fetch_offered(engine);
        let Office { lanes, contacts, transfers, outgoing, .. } = &mut self.office;
        if lanes.is_resolving() {
            lanes.finish_resolving(contacts, engine);
        }
        let mut due = [
            transfers.advance(now, contacts, engine),
            outgoing.advance(now, contacts, engine),
            None,
            None,
        ];
        self.pump(now, engine);
        if self.life != Life::Running {
            due[2] = self.wind_down(now, engine);
        }
        if self.life == Life::Stopped && self.abandoned {
            self.office.lanes.close(engine);
            self.office.transfers.channels.close(engine);
            self.office.outgoing.channels.close(engine);
            return Flow::Finished;
        }
        self.office.lanes.ring_doorbells(engine);
        if self.protocol.has_deferred_acks() {
            engine.wake_agent(self.key);
        }
        due[3] = self.protocol.deadline();
        if let Some(at) = due.into_iter().flatten().min() {
            engine.wake_agent_by(self.key, self.began + Duration::from_nanos(at));
        }
        Flow::Continue
    }

    fn is_lingering(&self, _: &Engine) -> bool {
        self.linger.is_some() && self.life != Life::Stopped
    }

    fn begin_exit(&mut self, engine: &mut Engine) {
        self.begin_closing(engine);
        self.linger.get_or_insert(Linger::new(self.peer_timeout, self.office.contacts.progress));
        engine.wake_agent(self.key);
    }

    fn abort(&mut self, cause: &Error) {
        (self.office.refusal, self.office.loss) = (Some(cause.clone()), Some(cause.clone()));
        self.life = Life::Stopped;
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint was closed")
}

/// An endpoint that comes back at the same address has the same identity.
fn digest(address: &LaneAddress) -> u64 {
    let mut hasher = DefaultHasher::new();
    (address.gid, address.lid, address.number).hash(&mut hasher);
    hasher.finish()
}
