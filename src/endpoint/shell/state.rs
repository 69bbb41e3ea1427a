//! All that an endpoint keeps under the poller's lock.

use super::{
    super::{EndpointCounters, PeerEvent, address::RailAddress},
    channels::Channels,
    inbox::Inbox,
    peers::{Peers, REVIEW_INTERVAL},
    rails::Rails,
    reference::References,
    transfer::Transfer,
};
use crate::{
    Error, Result,
    poller::{EventLog, Io, Linger, OwnerId, WaitList},
    proto::endpoint::transport::{self, Name, Time},
    qp::QueueSettings,
};
use slab::Slab;
use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant, SystemTime},
};

const EVENTS_KEPT: usize = 4096;

/// An endpoint to make.
#[derive(Clone, Debug)]
pub struct Settings {
    pub rails: Vec<QueueSettings>,
    /// `None` if the device cannot connect RC queue pairs by address.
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

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Running,
    /// It waits until its messages are acknowledged.
    Flushing,
    /// It has been saying goodbye since this time.
    Leaving(Time),
    Stopped,
}

/// How far an endpoint has come in ending.
#[derive(Default)]
pub struct Closing {
    pub phase: Phase,
    /// Why it takes no more calls.
    pub refusal: Option<Error>,
    /// The first loss of messages since it began to close.
    pub loss: Option<Error>,
    /// The poller has failed as a whole, and the rest of the shell cannot be relied on.
    pub is_aborted: bool,
    /// No handle is left.
    pub is_abandoned: bool,
    /// Bounds closing when nobody awaits it.
    pub linger: Option<Linger>,
    pub waiters: WaitList,
}

pub struct Shell {
    pub id: OwnerId,
    pub settings: Settings,
    /// The transport's time counts from here.
    pub began: Instant,
    poller_time: Instant,
    /// The last time that the poller was asked for, on both clocks.
    timer: (Time, Instant),
    /// When the next [review](REVIEW_INTERVAL) is due.
    pub review_at: Option<Time>,
    pub rails: Rails,
    pub references: References,
    pub channels: Channels,
    pub peers: Peers,
    pub events: EventLog<PeerEvent>,
    pub ping_waiters: WaitList,
    /// Those that the transport and the inbox do not keep.
    pub counters: EndpointCounters,
    /// A message has left in this turn of the poller, so the next ones wait to share a packet.
    pub corked_in: Option<u32>,
    /// The backlog entries that were added since it last ran.
    pub burst: usize,
    /// The packets' worth of them that wait to share a doorbell.
    pub corked_packets: usize,
    pub inbox: Inbox,
    /// The large messages that peers have announced.
    pub transfers: Slab<Transfer>,
    /// The pool had nothing to spare when it was last looked at.
    pub is_short: bool,
    /// The bytes that may pass before it is looked at again.
    pub unchecked_room: usize,
    pub closing: Closing,
}

impl Shell {
    /// If a rail cannot be made, the shell has a `refusal` and is only fit to be abandoned.
    pub fn new(io: &mut Io, id: OwnerId, settings: Settings) -> Self {
        let mut rails = Rails::default();
        let refusal = settings.rails.iter().try_for_each(|rail| rails.add(io, rail, id)).err();
        let name = Name {
            identity: settings.identity.unwrap_or_else(|| digest(rails.addresses.first())),
            incarnation: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        };
        let peers = Peers::new(transport::Settings {
            name,
            peer_timeout: settings.peer_timeout.as_nanos().min(1 << 62) as Time,
            max_peers: settings.max_peers,
            ring_depth: settings.rails[0].spec.receive_depth,
        });
        Self {
            id,
            began: Instant::now(),
            poller_time: io.now(),
            timer: (Time::MAX, io.now()),
            review_at: None,
            rails,
            references: References::default(),
            channels: Channels::new(settings.channel.clone(), settings.channel_limit, id),
            peers,
            events: EventLog::new(EVENTS_KEPT),
            ping_waiters: WaitList::default(),
            counters: EndpointCounters::default(),
            corked_in: None,
            burst: 0,
            corked_packets: 0,
            inbox: Inbox::new(settings.unexpected_limit, io.allocator.limit() / 8),
            transfers: Slab::new(),
            is_short: false,
            unchecked_room: 0,
            closing: Closing { refusal, ..Closing::default() },
            settings,
        }
    }

    pub fn counters(&self) -> EndpointCounters {
        let packets = self.peers.common.counters;
        EndpointCounters {
            messages_received: self.inbox.arrived,
            packets_sent: packets.sent,
            data_packets_sent: packets.data_sent,
            packets_resent: packets.resent,
            packets_received: packets.received,
            junk_packets: packets.junk,
            repeated_packets: packets.repeated,
            foreign_packets: packets.foreign,
            refused_packets: packets.refused,
            peers: self.peers.indices().len(),
            unexpected_bytes: self.inbox.charged,
            ..self.counters
        }
    }

    #[inline]
    pub fn check_running(&self) -> Result<()> {
        self.closing.refusal.as_ref().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Fails only if it was aborted.
    #[inline]
    pub fn check_intact(&self) -> Result<()> {
        if self.closing.is_aborted { self.check_running() } else { Ok(()) }
    }

    /// Gives the transport the poller's last reading of the clock. Reading it anew would cost as
    /// much as a small message.
    #[inline]
    pub fn follow_clock(&mut self, io: &Io) {
        if io.now() != self.poller_time {
            self.poller_time = io.now();
            self.advance_clock(io.now());
        }
    }

    pub fn read_clock(&mut self) {
        self.advance_clock(Instant::now());
    }

    fn advance_clock(&mut self, to: Instant) {
        let now = to.saturating_duration_since(self.began).as_nanos() as Time;
        self.peers.common.now = self.peers.now().max(now);
    }

    /// When it must next run, for the transport or for a review.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.peers.deadline().unwrap_or(Time::MAX).min(self.review_at.unwrap_or(Time::MAX))
    }

    /// Has the poller run it no later than `at`.
    #[inline]
    pub fn run_by(&mut self, io: &mut Io, at: Time) {
        if at != Time::MAX {
            if at != self.timer.0 {
                self.timer = (at, self.began + Duration::from_nanos(at));
            }
            io.run_by(self.id, self.timer.1);
        }
    }

    pub fn schedule_review(&mut self, io: &mut Io) {
        if self.review_at.is_none() {
            self.review_at = Some(self.peers.now() + REVIEW_INTERVAL);
            self.run_by(io, self.deadline());
        }
    }
}

/// An endpoint that comes back at the same address has the same identity.
fn digest(address: Option<&RailAddress>) -> u64 {
    let mut hasher = DefaultHasher::new();
    address.map(|address| (address.gid, address.lid, address.number)).hash(&mut hasher);
    hasher.finish()
}
