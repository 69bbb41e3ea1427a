//! All that an endpoint keeps under the poller's lock.

use super::{
    super::{EndpointAddress, EndpointCounters, PeerEvent, address::RailAddress},
    channels::{Channels, INCOMING, OUTGOING},
    inbox::Inbox,
    incoming::Incoming,
    peers::{Peers, error_of},
    rails::Rails,
};
use crate::{
    Error, Result,
    buffers::Buffer,
    poller::{EventLog, Io, Linger, OwnerId, WaitList},
    proto::endpoint::{
        Payload,
        transport::{self, Ending, Name, PeerIndex, Time, Transport, wire::DATA_HEADER_LEN},
    },
    qp::QueueSettings,
};
use slab::Slab;
use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant, SystemTime},
};

const EVENTS_KEPT: usize = 4096;
/// How often stalled and clogged peers, and sends that were woken in vain, are looked for while there may be any.
pub const REVIEW_INTERVAL: Time = 10_000_000;

/// An endpoint to make, already checked against the device.
pub struct Settings {
    pub rails: Vec<QueueSettings>,
    pub channel: Option<QueueSettings>,
    pub channel_limit: usize,
    pub identity: Option<u64>,
    pub peer_timeout: Duration,
    pub max_peers: usize,
    pub eager_limit: usize,
    pub send_backlog: usize,
    /// The same for a peer that is clogged, whose backlog need not fit into the pool.
    pub clogged_backlog: usize,
    pub unexpected_limit: usize,
}

impl Settings {
    #[inline]
    pub fn backlog_limit(&self, is_clogged: bool) -> usize {
        if is_clogged { self.clogged_backlog } else { self.send_backlog }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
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

/// The transport's time. Reading the system's clock would cost as much as a small message, so the
/// steady path goes by the poller's last reading.
pub struct Clock {
    pub began: Instant,
    poller_time: Instant,
    pub now: Time,
}

impl Clock {
    #[inline]
    pub fn follow(&mut self, io: &Io) -> Time {
        if io.now() != self.poller_time {
            self.poller_time = io.now();
            self.advance(io.now());
        }
        self.now
    }

    pub fn read(&mut self) -> Time {
        self.advance(Instant::now());
        self.now
    }

    fn advance(&mut self, to: Instant) {
        self.now = self.now.max(to.saturating_duration_since(self.began).as_nanos() as Time);
    }
}

/// A message of which some fragments have come. The capacity of `bytes` is its length.
pub struct Assembly {
    pub tag: u64,
    pub bytes: Buffer,
}

#[derive(Default)]
pub struct Ping {
    pub outcome: Option<Result<Duration>>,
    pub waiters: WaitList,
}

pub struct Shell {
    pub transport: Transport<Payload, Buffer>,
    pub state: State,
}

/// All but the transport, which calls into it.
pub struct State {
    pub id: OwnerId,
    pub settings: Settings,
    pub name: Name,
    pub clock: Clock,
    /// The poller runs it by this time.
    pub timer: Time,
    /// When the next [review](REVIEW_INTERVAL) is due.
    pub review_at: Option<Time>,
    pub rails: Rails,
    pub peers: Peers,
    pub events: EventLog<PeerEvent>,
    pub pings: BTreeMap<(PeerIndex, u64), Ping>,
    /// Numbers large messages and pings.
    pub last_id: u64,

    /// The channels for sending.
    pub outgoing: Channels,
    /// A message has left in this turn of the poller, so the next ones wait to share a packet.
    pub corked_in: Option<u32>,
    /// The backlog entries that were added since it last ran.
    pub burst: usize,
    pub messages_sent: u64,

    pub inbox: Inbox,
    pub assemblies: Slab<Assembly>,
    pub incoming: Incoming,
    /// Receives from any peer that were given a large message of a stalled one.
    pub held_up: Vec<usize>,

    /// The pool had nothing to spare when it was last looked at.
    pub is_short: bool,
    /// The bytes that may pass before it is looked at again.
    pub unchecked_room: usize,

    pub phase: Phase,
    /// Why it takes no more calls.
    pub refusal: Option<Error>,
    /// The first loss of messages since it began to close.
    pub loss: Option<Error>,
    /// The poller has failed as a whole, and the rest of this state cannot be relied on.
    pub aborted: Option<Error>,
    /// No handle is left.
    pub abandoned: bool,
    /// Bounds closing when nobody awaits it.
    pub linger: Option<Linger>,
    pub stop_waiters: WaitList,
}

impl Shell {
    /// If a rail cannot be made, the shell has a `refusal` and is only fit to be abandoned.
    pub fn new(io: &mut Io, id: OwnerId, settings: Settings) -> Result<Self> {
        let peers = Peers::new(u32::from_ne_bytes(crate::random::bytes()?));
        let mut rails = Rails::default();
        let refusal = settings.rails.iter().try_for_each(|rail| rails.add(io, rail, id)).err();
        let name = Name {
            identity: settings.identity.unwrap_or_else(|| digest(rails.addresses.first())),
            incarnation: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        };
        let ring_depth = settings.rails[0].spec.receive_depth;
        let Settings { max_peers, unexpected_limit, channel_limit, .. } = settings;
        let peer_timeout = settings.peer_timeout.as_nanos().min(1 << 62) as Time;
        let channels =
            |token| Channels::new(io, settings.channel.clone(), channel_limit, id, token);
        let state = State {
            id,
            name,
            clock: Clock { began: Instant::now(), poller_time: io.now(), now: 0 },
            timer: Time::MAX,
            review_at: None,
            rails,
            peers,
            events: EventLog::new(EVENTS_KEPT),
            pings: BTreeMap::new(),
            last_id: 0,
            outgoing: channels(OUTGOING),
            corked_in: None,
            burst: 0,
            messages_sent: 0,
            inbox: Inbox::new(unexpected_limit, io.allocator.limit() / 8),
            assemblies: Slab::new(),
            incoming: Incoming::new(channels(INCOMING)),
            held_up: Vec::new(),
            is_short: false,
            unchecked_room: 0,
            phase: Phase::Running,
            refusal,
            loss: None,
            aborted: None,
            abandoned: false,
            linger: None,
            stop_waiters: WaitList::default(),
            settings,
        };
        let settings = transport::Settings { name, peer_timeout, max_peers, ring_depth };
        Ok(Self { transport: Transport::new(settings), state })
    }

    pub fn address(&self, io: &Io) -> Result<EndpointAddress> {
        self.state.check_running()?;
        let (fabric, rails) =
            (io.allocator.fabric().info().fabric, self.state.rails.addresses.clone());
        Ok(EndpointAddress { fabric, name: self.state.name, rails })
    }

    /// The next event, or the end of them.
    pub fn next_event(&mut self, io: &mut Io, cursor: &mut u64) -> Option<Option<PeerEvent>> {
        io.waiters.register(&mut self.state.events.waiters);
        let event = self.state.events.next(cursor, PeerEvent::Missed);
        (event.is_some() || self.state.phase == Phase::Stopped).then_some(event)
    }

    pub fn counters(&self) -> EndpointCounters {
        let (packets, state) = (self.transport.counters(), &self.state);
        EndpointCounters {
            messages_sent: state.messages_sent,
            messages_received: state.inbox.arrived,
            large_direct: state.incoming.direct,
            large_in_pieces: state.incoming.in_fragments,
            packets_sent: packets.sent,
            data_packets_sent: packets.data_sent,
            packets_resent: packets.resent,
            packets_received: packets.received,
            junk_packets: packets.junk,
            repeated_packets: packets.repeated,
            foreign_packets: packets.foreign,
            refused_packets: packets.refused,
            peers: state.peers.indices().len(),
            unexpected_bytes: state.inbox.charged,
        }
    }
}

impl State {
    #[inline]
    pub fn check_running(&self) -> Result<()> {
        self.refusal.as_ref().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// The bytes and the buffers that a packet for this peer has room for, beside its header.
    #[inline]
    pub fn packet_room(&self, index: PeerIndex) -> (usize, usize) {
        let parts = self.settings.rails[0].spec.send_segments - 1;
        (self.peers[index].mtu().bytes() - DATA_HEADER_LEN, parts)
    }

    /// The error of what a session's end cut short. An endpoint that has stopped gives its cause.
    #[cold]
    pub fn error_of(&self, ending: Ending) -> Error {
        let own = self.refusal.clone().filter(|_| ending == Ending::Dismissed);
        own.unwrap_or_else(|| error_of(ending))
    }

    /// Has the poller run it no later than `at`.
    #[inline]
    pub fn run_by(&mut self, io: &mut Io, at: Option<Time>) {
        if let Some(at) = at.filter(|&at| at < self.timer) {
            self.timer = at;
            io.run_by(self.id, self.clock.began + Duration::from_nanos(at));
        }
    }

    pub fn schedule_review(&mut self, io: &mut Io) {
        let at = *self.review_at.get_or_insert(self.clock.now + REVIEW_INTERVAL);
        self.run_by(io, Some(at));
    }

    /// Wakes one send that waits for the backlog, if that has room. Once accepted, it wakes the next.
    pub fn wake_sender(&mut self, io: &mut Io, index: PeerIndex, large: bool) {
        let Some(send) = &mut self.peers[index].send else { return };
        let has_room = send.outbox.backlog.charged() < self.settings.backlog_limit(send.is_clogged);
        let woke = (has_room && io.waiters.notify_one(&mut send.senders))
            | (large && io.waiters.notify_one(&mut send.large_senders));
        if woke && send.woken_at.is_none() {
            send.woken_at = Some(self.clock.now);
            self.schedule_review(io);
        }
    }
}

/// An endpoint that comes back at the same address has the same identity.
fn digest(address: Option<&RailAddress>) -> u64 {
    let mut hasher = DefaultHasher::new();
    address.map(|address| (address.gid, address.lid, address.number)).hash(&mut hasher);
    hasher.finish()
}
