//! A user of the transport that checks its promises, for the simulation and the fuzzer.
//!
//! A node's address is its number. Each message is one packet: its session and its serial number.

use super::{
    Change, Ending, Link, MAX_WINDOW, Name, PeerIndex, Referenced, Sender, Settings, Tail, Time,
    Transport, Verdict, Want,
    wire::{DATA_HEADER_LEN, REFERENCE_HEADER_LEN},
};
use std::{cell::RefCell, collections::HashMap, rc::Rc};

/// What all nodes have delivered.
#[derive(Default)]
pub struct Ledger {
    /// How many messages of each session.
    pub delivered: HashMap<u64, u64>,
    /// A packet has been forged, which voids the promise of order.
    pub forged: bool,
    /// Unless it is 0, nodes send messages by reference in groups of so many, each as if those were the
    /// fragments of one. A third of the references cannot be fetched.
    pub fragments: u64,
    last_session: u64,
}

/// A packet or a payload. The count of the ledger's users shows how many of them are kept.
pub struct Bytes(Vec<u8>, Rc<RefCell<Ledger>>);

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

const MESSAGE_LEN: usize = 16;

fn message(session: u64, serial: u64) -> Vec<u8> {
    [session.to_le_bytes(), serial.to_le_bytes()].concat()
}

fn read_message(bytes: &[u8]) -> Option<(u64, u64)> {
    let (&[session, serial], []) = bytes.as_chunks() else { return None };
    Some((u64::from_le_bytes(session), u64::from_le_bytes(serial)))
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
        for sent in payload.chunks(MESSAGE_LEN) {
            assert_eq!(sent, message(self.session, self.acknowledged), "acks come once, in order");
            self.acknowledged += 1;
        }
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
    /// The first message of the reference that was offered last.
    referenced: u64,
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
        // A group counts as acknowledged only with its last.
        let slack = self.ledger.borrow().fragments.saturating_sub(1);
        assert!(link.sent - link.acknowledged <= MAX_WINDOW as u64 + slack);
        Some(Bytes(message(link.session, link.sent - 1), self.ledger.clone()))
    }

    fn prepare_reference(
        &mut self,
        link: &mut Neighbour,
        (): &mut (),
        packets: usize,
    ) -> Option<Referenced> {
        let fragments = self.ledger.borrow().fragments as usize;
        let messages =
            (link.queued as usize).checked_div(fragments).filter(|&groups| groups > 0)?;
        self.referenced = link.sent;
        Some(Referenced { messages: messages.min(packets / fragments), fragments })
    }

    fn next_referenced(&mut self, link: &mut Neighbour, (): &mut ()) -> Option<Bytes> {
        let fragments = self.ledger.borrow().fragments;
        let group = (0..fragments).flat_map(|_| self.next_payload(link, &mut (), false));
        Some(Bytes(group.flat_map(|message| message.0).collect(), self.ledger.clone()))
    }

    fn transmit(&mut self, _: PeerIndex, link: &mut Neighbour, head: &[u8], tail: Tail<'_, Bytes>) {
        assert!(self.has_room(), "there is room for each packet that is sent");
        let tail = match tail {
            Tail::Nothing => &[],
            Tail::Address => &self.from.to_le_bytes()[..],
            Tail::Payload(payload) => &payload.0,
            Tail::Reference => &message(link.session, self.referenced),
            Tail::Fragment(group, number) => &group.0[number * MESSAGE_LEN..][..MESSAGE_LEN],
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
        let mut next = None;
        match self.transport.receive(&packet) {
            Verdict::Drop => {}
            Verdict::Deliver(index) => next = Some((index, Bytes(packet, self.ledger.clone()))),
            Verdict::Hold(index, sequence) => {
                self.transport.hold(index, sequence, Bytes(packet, self.ledger.clone()));
            }
            Verdict::Fetch { index, count, flags } => {
                match read_message(&packet[REFERENCE_HEADER_LEN..]).filter(|it| it.1 % 3 != 0) {
                    Some((session, first)) => {
                        self.transport.accept(index, count, flags);
                        (0..count)
                            .for_each(|it| self.deliver(session, first.wrapping_add(it.into())));
                    }
                    None => self.transport.ack_now(index),
                }
            }
        }
        while let Some((index, Bytes(packet, _))) = next {
            let Some((session, serial)) = read_message(&packet[DATA_HEADER_LEN..]) else {
                self.transport.end(index, Ending::Faulty);
                break;
            };
            self.deliver(session, serial);
            next = self.transport.next_held(index).map(|packet| (index, packet));
        }
        self.take_changes();
        assert!(self.transport.common.credits.held <= MAX_WINDOW * self.transport.indices().len());
    }

    fn deliver(&mut self, session: u64, serial: u64) {
        let Ledger { delivered, forged, .. } = &mut *self.ledger.borrow_mut();
        let count = delivered.entry(session).or_default();
        assert!(*count == serial || *forged, "messages come once, in order");
        (*count, self.delivered) = (*count + 1, self.delivered + 1);
    }

    /// Handles its timers, and gives up to `room` packets that are due.
    pub fn flush(&mut self, now: Time, room: usize) -> Vec<(usize, Vec<u8>)> {
        self.transport.common.now = now;
        self.transport.expire();
        self.take_changes();
        let Settings { name, max_peers, .. } = self.transport.common.settings;
        let (from, ledger) = (name.identity as u16, &self.ledger);
        let mut output = Output { from, room, ledger, packets: Vec::new(), referenced: 0 };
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
