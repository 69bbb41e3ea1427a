//! Endpoints on a simulated network, with a simulated clock. Benchmarks include this too.

use super::{
    Name, Settings, Time,
    model::{Ledger, Neighbour, Node},
};
use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    rc::Rc,
};

pub const MILLISECOND: Time = 1_000_000;

/// The machine that a node runs on.
#[derive(Clone, Default)]
pub struct Host {
    /// It neither hears nor is heard.
    pub cut_off: bool,
    /// It does not run, and packets wait in its ring.
    pub stopped: bool,
    ring: VecDeque<Vec<u8>>,
    /// When it next runs.
    turn: Option<Time>,
    busy_until: Time,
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
    pub hosts: Vec<Host>,
    pub ledger: Rc<RefCell<Ledger>>,
    pub impairments: Impairments,
    pub now: Time,
    pub random: fastrand::Rng,
    events: BinaryHeap<Event>,
    scheduled: u64,
}

impl Network {
    pub fn new(count: usize, settings: Settings, impairments: Impairments, seed: u64) -> Self {
        let (hosts, ledger) = (vec![Host::default(); count], Rc::default());
        let nodes = (0..count).map(|node| Node::new(node, settings, &ledger)).collect();
        let (random, events) = (fastrand::Rng::with_seed(seed), BinaryHeap::new());
        Self { nodes, hosts, ledger, impairments, now: 0, random, events, scheduled: 0 }
    }

    /// Changes what node `from` wants of node `to`.
    pub fn with_link(&mut self, from: usize, to: usize, change: impl FnOnce(&mut Neighbour)) {
        self.nodes[from].with_peer(to, self.now, |transport, index| change(&mut transport[index]));
        self.wake(from, self.now);
    }

    pub fn send(&mut self, from: usize, to: usize, messages: u64) {
        self.with_link(from, to, |link| link.queued += messages);
    }

    pub fn wake(&mut self, number: usize, at: Time) {
        let host = &mut self.hosts[number];
        let at = at.max(host.busy_until).max(self.now);
        if host.turn.is_none_or(|turn| at < turn) {
            host.turn = Some(at);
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
            let depth = self.nodes[number].transport.common.settings.ring_depth;
            let host = &mut self.hosts[number];
            match packet {
                Some(_) if host.cut_off || host.ring.len() == depth => {}
                Some(packet) => {
                    host.ring.push_back(packet);
                    self.wake(number, at);
                }
                None if host.turn.take_if(|turn| *turn == at).is_some() => self.turn(number),
                None => {}
            }
        }
        if !self.events.is_empty() {
            self.now = end;
        }
        self.events.is_empty()
    }

    fn turn(&mut self, number: usize) {
        let (now, node, host) = (self.now, &mut self.nodes[number], &mut self.hosts[number]);
        if host.stopped {
            return;
        }
        let (count, cut_off) = (host.ring.len().min(POLL_BATCH), host.cut_off);
        node.transport.release_acks();
        host.ring.drain(..count).for_each(|packet| node.receive(packet, now));
        let packets = node.flush(now, usize::MAX);
        host.busy_until = now + PACKET_TIME * count as Time;
        let again = !host.ring.is_empty() || node.transport.has_deferred_acks();
        let next = if again { Some(now) } else { node.transport.deadline() };
        for (to, packet) in packets {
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
        let all = || self.nodes.iter().map(|node| node.transport.common.counters);
        let resent: u64 = all().map(|counters| counters.resent).sum();
        resent as f64 / all().map(|counters| counters.data_sent).sum::<u64>() as f64
    }
}
