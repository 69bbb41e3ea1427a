//! A user of the transport that checks its promises, for the simulation and the fuzzer.
//!
//! A node's address is its number. Each message is one packet: its session and its serial number.

use super::{
    Change, Ending, Link, MAX_WINDOW, Name, PeerIndex, Sender, Settings, Tail, Time, Transport,
    Want, wire::DATA_HEADER_LEN,
};
use std::{cell::RefCell, collections::HashMap, rc::Rc};

/// What all nodes have delivered.
#[derive(Default)]
pub struct Ledger {
    /// How many messages of each session.
    pub delivered: HashMap<u64, u64>,
    /// A packet has been forged, which voids the promise of order.
    pub forged: bool,
    last_session: u64,
}

/// A packet or a payload. The count of the ledger's users shows how many of them are kept.
pub struct Bytes(Vec<u8>, Rc<RefCell<Ledger>>);

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// What one node knows of another.
#[derive(Default)]
pub struct Neighbour {
    node: usize,
    /// Messages not handed to the transport yet.
    pub queued: u64,
    /// Tells this session's messages from those of any other.
    pub session: u64,
    pub sent: u64,
    pub acknowledged: u64,
    pub awaited: bool,
    pub pausing: bool,
}

fn message(session: u64, serial: u64) -> Vec<u8> {
    [session.to_le_bytes(), serial.to_le_bytes()].concat()
}

impl Link for Neighbour {
    type Work = ();
    type Payload = Bytes;
    type Packet = Bytes;

    fn new(address: &[u8]) -> Option<Self> {
        Some(Self { node: u16::from_le_bytes(address.try_into().ok()?).into(), ..Self::default() })
    }

    fn move_to(&mut self, _: Self) {}

    fn want(&self, (): &()) -> Want {
        match self {
            Self { queued: 1.., .. } => Want::Send,
            Self { awaited: true, .. } => Want::Answer,
            _ => Want::Nothing,
        }
    }

    fn acknowledge(&mut self, (): &mut (), Bytes(payload, ledger): &Bytes) -> bool {
        assert_eq!(*payload, message(self.session, self.acknowledged), "acks come once, in order");
        self.acknowledged += 1;
        let Ledger { delivered, forged, .. } = &*ledger.borrow();
        let has_arrived = delivered.get(&self.session) >= Some(&self.acknowledged);
        assert!(has_arrived || *forged, "only what has arrived is acknowledged");
        false
    }

    fn is_pausing(&self) -> bool {
        self.pausing
    }

    fn may_forget(&self) -> bool {
        true
    }
}

/// The packets of one flush, each with the node that it is for.
struct Output<'a> {
    from: u16,
    room: usize,
    ledger: &'a Rc<RefCell<Ledger>>,
    packets: Vec<(usize, Vec<u8>)>,
}

impl Sender<Neighbour> for Output<'_> {
    fn has_room(&mut self) -> bool {
        self.packets.len() < self.room
    }

    fn next_payload(&mut self, link: &mut Neighbour, (): &mut (), paused: bool) -> Option<Bytes> {
        link.queued = link.queued.checked_sub(1).filter(|_| !paused)?;
        if link.sent == 0 {
            self.ledger.borrow_mut().last_session += 1;
            link.session = self.ledger.borrow().last_session;
        }
        link.sent += 1;
        assert!((link.sent - link.acknowledged) as usize <= MAX_WINDOW);
        Some(Bytes(message(link.session, link.sent - 1), self.ledger.clone()))
    }

    fn transmit(&mut self, _: PeerIndex, link: &mut Neighbour, head: &[u8], tail: Tail<'_, Bytes>) {
        assert!(self.has_room(), "there is room for each packet that is sent");
        let tail = match tail {
            Tail::Nothing => &[],
            Tail::Address => &self.from.to_le_bytes()[..],
            Tail::Payload(payload) => &payload.0,
        };
        self.packets.push((link.node, [head, tail].concat()));
    }
}

pub struct Node {
    pub transport: Transport<Neighbour>,
    pub delivered: usize,
    /// Each with the node that it is about.
    pub changes: Vec<(usize, Change)>,
    ledger: Rc<RefCell<Ledger>>,
}

impl Node {
    pub fn new(number: usize, settings: Settings, ledger: &Rc<RefCell<Ledger>>) -> Self {
        let name = Name { identity: number as u64, ..settings.name };
        let transport = Transport::new(Settings { name, ..settings });
        Self { transport, delivered: 0, changes: Vec::new(), ledger: ledger.clone() }
    }

    /// Starts its next life.
    pub fn restart(&mut self, now: Time) {
        let mut settings = self.transport.common.settings;
        settings.name.incarnation += 1 + now;
        self.transport = Transport::new(settings);
    }

    /// Lets `call` work on another node, whose current life it need not know, unless the table is full.
    pub fn with_peer(
        &mut self,
        node: usize,
        now: Time,
        call: impl FnOnce(&mut Transport<Neighbour>, PeerIndex),
    ) {
        self.transport.common.now = now;
        let name = Name { identity: node as u64, incarnation: 0 };
        if let Some(index) = self.transport.add(name, Neighbour { node, ..Neighbour::default() }) {
            call(&mut self.transport, index);
            self.transport.touch(index);
        }
        self.take_changes();
    }

    pub fn receive(&mut self, packet: Vec<u8>, now: Time) {
        self.transport.common.now = now;
        let mut next = self.transport.receive(Bytes(packet, self.ledger.clone()));
        while let Some((index, Bytes(packet, ledger))) = next {
            let (&[session, serial], []) = packet[DATA_HEADER_LEN..].as_chunks() else {
                self.transport.end(index, Ending::Faulty);
                break;
            };
            let Ledger { delivered, forged, .. } = &mut *ledger.borrow_mut();
            let count = delivered.entry(u64::from_le_bytes(session)).or_default();
            assert!(
                *count == u64::from_le_bytes(serial) || *forged,
                "messages come once, in order"
            );
            (*count, self.delivered) = (*count + 1, self.delivered + 1);
            next = self.transport.next_held(index).map(|packet| (index, packet));
        }
        self.take_changes();
        assert!(self.transport.common.credits.held <= MAX_WINDOW * self.transport.indices().len());
    }

    /// Handles its timers, and gives up to `room` packets that are due.
    pub fn flush(&mut self, now: Time, room: usize) -> Vec<(usize, Vec<u8>)> {
        self.transport.common.now = now;
        self.transport.expire();
        self.take_changes();
        let Settings { name, max_peers, .. } = self.transport.common.settings;
        let (from, ledger) = (name.identity as u16, &self.ledger);
        let mut output = Output { from, room, ledger, packets: Vec::new() };
        self.transport.flush(&mut output);
        assert!(self.transport.deadline().is_none_or(|at| at > now), "it would spin");
        assert!(self.transport.indices().len() <= max_peers);
        output.packets
    }

    fn take_changes(&mut self) {
        while let Some((index, change)) = self.transport.next_change() {
            let link = &mut self.transport[index];
            self.changes.push((link.node, change));
            if let Change::Ended(_) = change {
                *link = Neighbour { node: link.node, ..Neighbour::default() };
            }
        }
    }
}
