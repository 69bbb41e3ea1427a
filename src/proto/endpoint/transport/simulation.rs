//! Endpoints on a simulated network, with a simulated clock. Benchmarks include this too.
//!
//! Each message is one packet, and says who sent it, in which session, and its serial number.

use super::{
    Change, Ending, Host, Name, PeerIndex, Settings, Tail, Time, Transport, Want,
    wire::DATA_HEADER_LEN,
};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

pub const MILLISECOND: Time = 1_000_000;

/// What one node knows of a peer.
#[derive(Default)]
pub struct Link {
    pub node: usize,
    /// Messages not handed to the protocol yet.
    pub queued: u64,
    /// Of the sending side's current session: the serial of the next message, and of the next ack.
    pub sent: u64,
    pub acknowledged: u64,
    /// Tells this session's messages from those of any other.
    pub session: u64,
    pub awaited: bool,
    pub pausing: bool,
}

/// A protocol's host. A node's address is its number.
#[derive(Default)]
pub struct World {
    pub node: usize,
    pub links: Vec<Link>,
    pub outgoing: Vec<(usize, Vec<u8>)>,
    /// Sessions and serials, as they were delivered.
    pub delivered: Vec<(u64, u64)>,
    /// Sessions that have ended, and how many of their messages were acknowledged.
    pub ended: Vec<(u64, u64)>,
    pub changes: Vec<(usize, Change)>,
    pub last_session: u64,
}

impl World {
    fn next_session(&mut self) -> u64 {
        self.last_session += 1;
        self.last_session
    }
}

impl Host<[u64; 2], Vec<u8>> for World {
    fn has_room(&mut self) -> bool {
        true
    }

    fn transmit(&mut self, peer: PeerIndex, head: &[u8], tail: Tail<'_, [u64; 2]>) {
        let mut packet = Vec::with_capacity(64);
        packet.extend(head);
        match tail {
            Tail::Nothing => {}
            Tail::Address => packet.extend(self.node.to_le_bytes()),
            Tail::Payload(words) => packet.extend(words.map(u64::to_le_bytes).as_flattened()),
        }
        self.outgoing.push((self.links[peer.get()].node, packet));
    }

    fn want(&self, peer: PeerIndex) -> Want {
        match self.links[peer.get()] {
            Link { queued: 1.., .. } => Want::Send,
            Link { awaited: true, .. } => Want::Answer,
            _ => Want::Nothing,
        }
    }

    fn next_payload(&mut self, peer: PeerIndex, paused: bool) -> Option<[u64; 2]> {
        let link = &mut self.links[peer.get()];
        link.queued = link.queued.checked_sub(1).filter(|_| !paused)?;
        link.sent += 1;
        Some([link.session, link.sent - 1])
    }

    fn acknowledged(&mut self, peer: PeerIndex, &payload: &[u64; 2]) {
        let link = &mut self.links[peer.get()];
        assert_eq!(payload, [link.session, link.acknowledged], "acks come once, in order");
        link.acknowledged += 1;
    }

    fn deliver(&mut self, _: PeerIndex, packet: Vec<u8>) -> bool {
        let (&[session, serial], []) = packet[DATA_HEADER_LEN..].as_chunks() else { return false };
        self.delivered.push((u64::from_le_bytes(session), u64::from_le_bytes(serial)));
        true
    }

    fn hold(&mut self, packet: Vec<u8>, _: usize) -> Vec<u8> {
        packet
    }

    fn is_pausing(&self, peer: PeerIndex) -> bool {
        self.links[peer.get()].pausing
    }

    fn is_address(&self, address: &[u8]) -> bool {
        address.len() == size_of::<usize>()
    }

    fn locate(&mut self, peer: PeerIndex, address: &[u8], new: bool) {
        if new {
            let node = usize::from_le_bytes(address.try_into().expect("it was checked"));
            let link = Link { node, session: self.next_session(), ..Link::default() };
            match self.links.get_mut(peer.get()) {
                Some(old) => *old = link,
                None => self.links.push(link),
            }
        }
    }

    fn may_forget(&self, _: PeerIndex) -> bool {
        true
    }

    fn changed(&mut self, peer: PeerIndex, change: Change) {
        let Link { node, session, acknowledged, .. } = self.links[peer.get()];
        self.changes.push((node, change));
        if let Change::Ended(_) = change {
            self.ended.push((session, acknowledged));
            self.links[peer.get()] = Link { node, session: self.next_session(), ..Link::default() };
        }
    }
}

pub struct Node {
    pub transport: Transport<[u64; 2], Vec<u8>>,
    pub world: World,
    pub settings: Settings,
    /// It neither hears nor is heard.
    pub cut_off: bool,
    /// It does not run, and packets wait in its ring.
    pub stopped: bool,
    ring: VecDeque<Vec<u8>>,
    /// When it next runs.
    turn: Option<Time>,
    busy_until: Time,
}

impl Node {
    pub fn new(node: usize, settings: Settings) -> Self {
        let name = Name { identity: node as u64, ..settings.name };
        let settings = Settings { name, ..settings };
        let world = World { node, last_session: (node as u64) << 32, ..World::default() };
        let (cut_off, stopped, ring, turn, busy_until) = Default::default();
        let transport = Transport::new(settings);
        Self { transport, world, settings, cut_off, stopped, ring, turn, busy_until }
    }

    /// Its index for another node, whose current life it need not know.
    pub fn index_of(&mut self, node: usize) -> PeerIndex {
        let name = Name { identity: node as u64, incarnation: 0 };
        self.transport.add(name, &node.to_le_bytes(), &mut self.world).expect("room for a peer")
    }

    pub fn endings(&self) -> Vec<Ending> {
        let ending =
            |(_, change): &_| if let &Change::Ended(how) = change { Some(how) } else { None };
        self.world.changes.iter().filter_map(ending).collect()
    }
}

/// What the network does to packets.
#[derive(Clone, Copy, Debug)]
pub struct Impairments {
    pub loss: f64,
    pub duplication: f64,
    pub delay: Time,
    /// So much more delay at most, which reorders them.
    pub jitter: Time,
    /// This share is held up for as long as a second.
    pub stragglers: f64,
}

impl Impairments {
    pub const NONE: Self =
        Self { loss: 0.0, duplication: 0.0, delay: 5_000, jitter: 0, stragglers: 0.0 };
}

pub const SETTINGS: Settings = Settings {
    name: Name { identity: 0, incarnation: 1 },
    peer_timeout: 2_000 * MILLISECOND,
    max_peers: 1 << 16,
    ring_depth: 512,
};

/// The time that a node takes over one packet, and how many it reads in a turn.
const PACKET_TIME: Time = 500;
const POLL_BATCH: usize = 32;

/// The time, the order of scheduling, the node, and a packet or else a turn.
type Event = Reverse<(Time, u64, usize, Option<Vec<u8>>)>;

pub struct Network {
    pub nodes: Vec<Node>,
    pub impairments: Impairments,
    pub now: Time,
    pub random: fastrand::Rng,
    /// Packets that found a ring full.
    pub overflows: u64,
    events: BinaryHeap<Event>,
    scheduled: u64,
}

impl Network {
    pub fn new(count: usize, settings: Settings, impairments: Impairments, seed: u64) -> Self {
        let nodes = (0..count).map(|node| Node::new(node, settings)).collect();
        let (random, events) = (fastrand::Rng::with_seed(seed), BinaryHeap::new());
        Self { nodes, impairments, now: 0, random, overflows: 0, events, scheduled: 0 }
    }

    /// Changes what node `from` wants of node `to`.
    pub fn with_link(&mut self, from: usize, to: usize, change: impl FnOnce(&mut Link)) {
        let node = &mut self.nodes[from];
        let index = node.index_of(to);
        change(&mut node.world.links[index.get()]);
        node.transport.touch(index);
        self.wake(from, self.now);
    }

    pub fn send(&mut self, from: usize, to: usize, messages: u64) {
        self.with_link(from, to, |link| link.queued += messages);
    }

    /// Starts a node's next life. Its records of deliveries and sessions stay, to be checked.
    pub fn restart(&mut self, number: usize) {
        let old = &mut self.nodes[number];
        old.settings.name.incarnation += 1 + self.now;
        old.transport = Transport::new(old.settings);
        let sessions = old.world.links.drain(..).map(|link| (link.session, link.acknowledged));
        old.world.ended.extend(sessions);
    }

    pub fn wake(&mut self, number: usize, at: Time) {
        let node = &mut self.nodes[number];
        let at = at.max(node.busy_until).max(self.now);
        if node.turn.is_none_or(|turn| at < turn) {
            node.turn = Some(at);
            self.schedule(at, number, None);
        }
    }

    fn schedule(&mut self, at: Time, node: usize, packet: Option<Vec<u8>>) {
        self.scheduled += 1;
        self.events.push(Reverse((at, self.scheduled, node, packet)));
    }

    /// Runs for `duration`, or until nothing is left to happen, and says whether that is so.
    pub fn run_for(&mut self, duration: Time) -> bool {
        let end = self.now + duration;
        while self.events.peek().is_some_and(|Reverse((at, ..))| *at <= end) {
            let Some(Reverse((at, _, number, packet))) = self.events.pop() else { break };
            self.now = at;
            let node = &mut self.nodes[number];
            match packet {
                Some(_) if node.cut_off => {}
                Some(_) if node.ring.len() == node.settings.ring_depth => self.overflows += 1,
                Some(packet) => {
                    node.ring.push_back(packet);
                    self.wake(number, at);
                }
                None if node.turn.take_if(|turn| *turn == at).is_some() => self.turn(number),
                None => {}
            }
        }
        if !self.events.is_empty() {
            self.now = end;
        }
        self.events.is_empty()
    }

    fn turn(&mut self, number: usize) {
        let (now, node) = (self.now, &mut self.nodes[number]);
        if node.stopped {
            return;
        }
        let count = node.ring.len().min(POLL_BATCH);
        node.transport.release_acks();
        node.ring
            .drain(..count)
            .for_each(|packet| node.transport.receive(packet, now, &mut node.world));
        node.transport.expire(now, &mut node.world);
        node.transport.flush(now, &mut node.world);
        node.busy_until = now + PACKET_TIME * count as Time;
        let again = !node.ring.is_empty() || node.transport.has_deferred_acks();
        let (next, cut_off) =
            (if again { Some(now) } else { node.transport.deadline() }, node.cut_off);
        for (to, packet) in std::mem::take(&mut node.world.outgoing) {
            let Impairments { loss, duplication, delay, jitter, stragglers } = self.impairments;
            for _ in 0..=u8::from(self.random.f64() < duplication) {
                let most =
                    if self.random.f64() < stragglers { 1_000 * MILLISECOND } else { jitter };
                let at = now + delay + self.random.u64(..=most);
                if !cut_off && self.random.f64() >= loss && to < self.nodes.len() {
                    self.schedule(at, to, Some(packet.clone()));
                }
            }
        }
        next.into_iter().for_each(|at| self.wake(number, at));
    }

    /// The share of data packets that were resent.
    pub fn resent_share(&self) -> f64 {
        let all = || self.nodes.iter().map(|node| node.transport.counters());
        let resent: u64 = all().map(|counters| counters.resent).sum();
        resent as f64 / all().map(|counters| counters.data_sent).sum::<u64>() as f64
    }
}
