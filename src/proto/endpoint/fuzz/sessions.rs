//! Three state machines on a network that loses, repeats, reorders and forges packets.

use super::super::transport::{
    Change, Host, MAX_WINDOW, Name, PeerIndex, Settings, Tail, Time, Transport, Want,
    wire::DATA_HEADER_LEN,
};
use crate::fuzz_input::Input;
use std::{
    collections::{HashMap, VecDeque},
    rc::Rc,
};

const NODES: usize = 3;
const TIMEOUT: Time = 2_000_000_000;
const MOST_TRAVELLING: usize = 256;

/// Bytes that count themselves, so that what a protocol keeps can be seen.
struct Counted(Vec<u8>, #[expect(dead_code, reason = "it is held for its count")] Rc<()>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Clone, Default)]
struct Link {
    node: u8,
    /// Tells this session's messages from all others.
    session: u32,
    queued: u32,
    sent: u32,
    acknowledged: u32,
    awaited: bool,
    pausing: bool,
}

/// The host of whichever node is running. A node's address is its number, and a message is its
/// session and its serial number.
#[derive(Default)]
struct World {
    running: usize,
    links: [Vec<Link>; NODES],
    last_session: u32,
    travelling: VecDeque<(u8, Vec<u8>)>,
    room: usize,
    /// How many messages of each session have been delivered.
    delivered: HashMap<u32, u32>,
    /// A packet has been forged, which voids the promise of order.
    forged: bool,
    kept: Rc<()>,
}

impl World {
    fn link(&mut self, peer: PeerIndex) -> &mut Link {
        &mut self.links[self.running][peer.get()]
    }

    fn new_link(&mut self, node: u8) -> Link {
        self.last_session += 1;
        Link { node, session: self.last_session, ..Link::default() }
    }
}

fn message(session: u32, serial: u32) -> Vec<u8> {
    [session.to_le_bytes(), serial.to_le_bytes()].concat()
}

impl Host<Counted, Counted> for World {
    fn has_room(&mut self) -> bool {
        self.room > 0
    }

    fn transmit(&mut self, peer: PeerIndex, head: &[u8], tail: Tail<'_, Counted>) {
        self.room = self.room.checked_sub(1).expect("room for each packet that is sent");
        let (to, address) = (self.link(peer).node, [self.running as u8]);
        let tail = match tail {
            Tail::Nothing => &[],
            Tail::Address => &address[..],
            Tail::Payload(payload) => &payload.0,
        };
        if self.travelling.len() < MOST_TRAVELLING {
            self.travelling.push_back((to, [head, tail].concat()));
        }
    }

    fn want(&self, peer: PeerIndex) -> Want {
        match self.links[self.running][peer.get()] {
            Link { queued: 1.., .. } => Want::Send,
            Link { awaited: true, .. } => Want::Answer,
            _ => Want::Nothing,
        }
    }

    fn next_payload(&mut self, peer: PeerIndex, paused: bool) -> Option<Counted> {
        let link = self.link(peer);
        link.queued = link.queued.checked_sub(1).filter(|_| !paused)?;
        link.sent += 1;
        assert!((link.sent - link.acknowledged) as usize <= MAX_WINDOW);
        Some(Counted(message(link.session, link.sent - 1), self.kept.clone()))
    }

    fn acknowledged(&mut self, peer: PeerIndex, payload: &Counted) {
        let Link { session, acknowledged, .. } = *self.link(peer);
        assert_eq!(payload.0, message(session, acknowledged), "acks come once, in order");
        let delivered = self.delivered.get(&session).is_some_and(|&count| count > acknowledged);
        assert!(delivered || self.forged, "only what has arrived is acknowledged");
        self.link(peer).acknowledged += 1;
    }

    fn deliver(&mut self, _: PeerIndex, packet: Counted) -> bool {
        let (&[session, serial], []) = packet.0[DATA_HEADER_LEN..].as_chunks() else {
            return false;
        };
        let count = self.delivered.entry(u32::from_le_bytes(session)).or_default();
        assert!(
            *count == u32::from_le_bytes(serial) || self.forged,
            "messages come once, in order"
        );
        *count += 1;
        true
    }

    fn hold(&mut self, packet: Counted, held: usize) -> Counted {
        assert!(held < MAX_WINDOW * self.links[self.running].len());
        packet
    }

    fn is_pausing(&self, peer: PeerIndex) -> bool {
        self.links[self.running][peer.get()].pausing
    }

    fn is_address(&self, address: &[u8]) -> bool {
        matches!(address, &[node] if usize::from(node) < NODES)
    }

    fn locate(&mut self, peer: PeerIndex, address: &[u8], new: bool) {
        if new {
            let (link, links) = (self.new_link(address[0]), &mut self.links[self.running]);
            links.resize(links.len().max(peer.get() + 1), Link::default());
            links[peer.get()] = link;
        }
    }

    fn may_forget(&self, peer: PeerIndex) -> bool {
        self.want(peer) == Want::Nothing
    }

    fn changed(&mut self, peer: PeerIndex, change: Change) {
        if let Change::Ended(_) = change {
            let node = self.link(peer).node;
            *self.link(peer) = self.new_link(node);
        }
    }
}

struct Network {
    nodes: [Transport<Counted, Counted>; NODES],
    world: World,
    settings: Settings,
    now: Time,
}

impl Network {
    fn start(settings: Settings, node: usize, now: Time) -> Transport<Counted, Counted> {
        let name = Name { identity: node as u64, incarnation: 1 + now };
        Transport::new(Settings { name, ..settings })
    }

    fn receive(&mut self, (to, packet): (u8, Vec<u8>)) {
        (self.world.running, self.world.room) = (to.into(), usize::MAX);
        let packet = Counted(packet, self.world.kept.clone());
        self.nodes[usize::from(to)].receive(packet, self.now, &mut self.world);
    }

    fn turn(&mut self, room: usize) {
        for (number, node) in self.nodes.iter_mut().enumerate() {
            (self.world.running, self.world.room) = (number, room);
            node.release_acks();
            node.expire(self.now, &mut self.world);
            node.flush(self.now, &mut self.world);
            assert!(node.deadline().is_none_or(|at| at > self.now), "it would spin");
            assert!(self.world.links[number].len() <= self.settings.max_peers);
        }
    }

    /// Something that a node's program does.
    fn call(&mut self, input: &mut Input<'_>) {
        let (from, to) = (input.pick(&[0, 0, 0, 1, 2]), input.pick(&[1, 1, 1, 0, 2]));
        let (node, world) = (&mut self.nodes[from], &mut self.world);
        (world.running, world.room) = (from, usize::MAX);
        let name = Name { identity: to.into(), incarnation: 0 };
        let Some(peer) = node.add(name, &[to], world) else { return };
        match input.below(16) {
            0 => node.ping(peer, self.now),
            1 => node.leave(peer, self.now, world),
            2 => node.dismiss(peer, world),
            3 => world.link(peer).awaited ^= true,
            4 => {
                world.link(peer).pausing ^= true;
                node.ack_now(peer);
            }
            5 => {
                self.now += 1;
                world.links[from].clear();
                return *node = Self::start(self.settings, from, self.now);
            }
            _ => world.link(peer).queued += u32::from(input.byte()),
        }
        node.touch(peer);
    }
}

/// Unless packets are forged, each session's messages come once and in order. In any case what is
/// kept has its bounds, and goes when the peers fall silent.
pub(crate) fn sessions(input: &mut Input<'_>) -> bool {
    let settings = Settings {
        name: Name { identity: 0, incarnation: 0 },
        peer_timeout: TIMEOUT,
        max_peers: input.pick(&[4, 2, 1]),
        ring_depth: input.pick(&[512, 16, 1]),
    };
    let (nodes, may_forge) =
        (std::array::from_fn(|at| Network::start(settings, at, 0)), input.flag());
    let mut network = Network { nodes, world: World::default(), settings, now: 0 };
    while !input.is_empty() {
        let travelling = &mut network.world.travelling;
        let chosen = input.below(travelling.len().max(1));
        match input.below(16) {
            0..3 => network.call(input),
            3 => network.now += 1 << input.below(33),
            4 => drop(travelling.remove(chosen)),
            5 => travelling.remove(chosen).into_iter().for_each(|packet| network.receive(packet)),
            action @ 6..9 => {
                let Some(mut copy) = travelling.get(chosen).cloned() else { continue };
                if may_forge && action > 6 {
                    network.world.forged = true;
                    input.edit(&mut copy.1);
                }
                network.receive(copy);
            }
            9 => network.turn(input.below(3)),
            _ => {
                let first: Vec<_> = travelling.drain(..travelling.len().min(chosen + 1)).collect();
                first.into_iter().for_each(|packet| network.receive(packet));
                network.turn(usize::MAX);
            }
        }
    }
    for _ in 0..16 {
        network.now += TIMEOUT / 4;
        network.turn(usize::MAX);
    }
    assert_eq!(Rc::strong_count(&network.world.kept), 1, "packets outlast their sessions");
    assert!(network.nodes.iter().all(|node| node.deadline().is_none() && !node.is_leaving()));
    !network.world.delivered.is_empty()
}
