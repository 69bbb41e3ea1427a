//! Fuzz checks of the endpoint's packets and records, and of its transport.

use super::{
    record::{Record, Request},
    transport::{
        Name, Settings, Time,
        model::{Ledger, Node},
        wire::{self, Head},
    },
};
use crate::{address::fuzz::sound_address, fuzz_input::Input};
use std::{cell::RefCell, collections::VecDeque, rc::Rc};

const TIMEOUT: Time = 2_000_000_000;
const MOST_TRAVELLING: usize = 256;

pub(crate) fn packet(input: &mut Input<'_>) -> bool {
    let mut sound = [0; Head::MAX_LEN];
    sound[..2].copy_from_slice(&[wire::VERSION, input.below(8) as u8]);
    let packet = input.like(&sound);
    let Some((header, body, rest)) = wire::parse(&packet) else { return false };
    assert_eq!([Head::new(*header, body).bytes(), rest].concat(), packet);
    true
}

pub(crate) fn record(input: &mut Input<'_>) -> bool {
    let (request, mut sound) = (Request { id: 1, transfer: 2, attempt: 3 }, Vec::new());
    Record::Connect { channel: 4, address: sound_address() }.write(&mut sound);
    Record::Fragment { request }.write(&mut sound);
    sound[0] = input.below(13) as u8;
    let bytes = input.like(&sound);
    let Some((record, len)) = Record::read(&bytes) else { return false };
    assert_eq!(Record::read(&bytes[..len]), Some((record, len)));
    assert_eq!(Record::read(&bytes[..len - 1]), None);
    let mut again = Vec::new();
    record.write(&mut again);
    assert_eq!(Record::read(&again), Some((record, len)));
    true
}

/// Three nodes on a network that does what the input says.
struct Network {
    nodes: [Node; 3],
    travelling: VecDeque<(usize, Vec<u8>)>,
    now: Time,
}

impl Network {
    fn receive(&mut self, packet: Option<(usize, Vec<u8>)>) {
        if let Some((to, packet)) = packet.filter(|packet| packet.0 < self.nodes.len()) {
            self.nodes[to].receive(packet, self.now);
        }
    }

    fn turn(&mut self, room: usize) {
        for node in &mut self.nodes {
            node.transport.release_acks();
            self.travelling.extend(node.flush(self.now, room));
            self.travelling.truncate(MOST_TRAVELLING);
        }
    }

    /// Something that a node's program does.
    fn call(&mut self, input: &mut Input<'_>) {
        let (from, to) = (input.pick(&[0, 0, 0, 1, 2]), input.pick(&[1, 1, 1, 0, 2]));
        let choice = input.below(16);
        if choice == 5 {
            return self.nodes[from].restart(self.now);
        }
        self.nodes[from].with_peer(to, self.now, |transport, peer| match choice {
            0 => transport.ping(peer),
            1 => transport.leave(peer),
            2 => transport.dismiss(peer, false),
            3 => transport[peer].awaited ^= true,
            4 => {
                transport[peer].pausing ^= true;
                transport.ack_now(peer);
            }
            _ => transport[peer].queued += u64::from(input.byte()),
        });
    }
}

/// Packets are lost, repeated, reordered and forged. Unless forged, each session's messages come once
/// and in order. In any case what is kept has its bounds, and goes when the peers fall silent.
pub(crate) fn sessions(input: &mut Input<'_>) -> bool {
    let (max_peers, ring_depth) = (input.pick(&[4, 2, 1]), input.pick(&[512, 16, 1]));
    let name = Name { identity: 0, incarnation: 1 };
    let settings = Settings { name, peer_timeout: TIMEOUT, max_peers, ring_depth };
    let (ledger, may_forge) = (Rc::<RefCell<Ledger>>::default(), input.flag());
    ledger.borrow_mut().fragments = input.pick(&[0, 5]);
    let nodes = std::array::from_fn(|number| Node::new(number, settings, &ledger));
    let mut network = Network { nodes, travelling: VecDeque::new(), now: 0 };
    while !input.is_empty() {
        let chosen = input.below(network.travelling.len().max(1));
        match input.below(16) {
            0..3 => network.call(input),
            3 => network.now += 1 << input.below(33),
            4 => drop(network.travelling.remove(chosen)),
            5 => {
                let packet = network.travelling.remove(chosen);
                network.receive(packet);
            }
            action @ 6..9 => {
                let mut copy = network.travelling.get(chosen).cloned();
                if let Some((_, packet)) = copy.as_mut().filter(|_| may_forge && action > 6) {
                    ledger.borrow_mut().forged = true;
                    input.edit(packet);
                }
                network.receive(copy);
            }
            9 => network.turn(input.below(3)),
            _ => {
                for _ in 0..=chosen {
                    let packet = network.travelling.pop_front();
                    network.receive(packet);
                }
                network.turn(usize::MAX);
            }
        }
    }
    for _ in 0..16 {
        network.now += TIMEOUT / 4;
        network.turn(usize::MAX);
    }
    assert_eq!(Rc::strong_count(&ledger), 1 + 3, "packets outlast their sessions");
    let mut transports = network.nodes.iter().map(|node| &node.transport);
    assert!(transports.all(|it| it.deadline().is_none() && it.is_idle()));
    network.nodes.iter().any(|node| node.delivered > 0)
}
