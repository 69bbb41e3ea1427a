//! Fuzz checks of a running driver, whose peer writes what it likes to a loopback socket.

use super::super::{
    datagram::header,
    engine::Engine,
    rig::{End, encode, net, reliable, rogue_peer_of},
    stream::frame::{Frame, Place, REQUEST_COST, Reason, Transfer},
};
use crate::{
    address::{Psn, QKey, QueuePairNumber, RemoteAddress, RemoteKey},
    fabric::{
        Access, Completion, Driver, Fabric, Status, TransportKind::UnreliableDatagram, Verb,
        WorkId, soft::rig::spec,
    },
    fuzz_input::Input,
    random,
};
use std::{
    io::{Read, Write},
    net::{Ipv4Addr, Shutdown, UdpSocket},
};

const STEPS: usize = 24;
/// Each buffer lies in a slot of this size, and the rest of the slot must stay as it is.
const SLOT: usize = 512;
/// Where a buffer starts in its slot.
const MARGIN: usize = 64;
const WINDOW: usize = 64;
const FILLING: u8 = 0xff;

/// A driver whose memory holds a secret, except where the peer may reach.
struct Victim {
    end: End,
    /// Drawn anew for each input, so that the fuzzer cannot learn it and send it back.
    secret: [u8; 8],
    /// How much of each slot so far the peer may write.
    writable: Vec<usize>,
    receives: Vec<usize>,
    last_request: Option<WorkId>,
}

impl Victim {
    fn new(mut end: End) -> Self {
        let secret = random::bytes().unwrap();
        end.fill(0, &secret.repeat((STEPS + 2) * SLOT / 8));
        Self { end, secret, writable: Vec::new(), receives: Vec::new(), last_request: None }
    }

    /// The start of the next slot's buffer.
    fn slot(&mut self, writable: usize) -> usize {
        self.writable.push(writable);
        (self.writable.len() - 1) * SLOT + MARGIN
    }

    fn receive(&mut self, len: usize) {
        let at = self.slot(len);
        self.receives.push(len);
        self.end.receive(at, len);
    }

    fn request(&mut self, input: &mut Input<'_>) {
        let (address, key) = Default::default();
        let len = input.pick(&[8, 0, 64, 200]);
        let (verb, len, is_answered) = input.pick(&[
            (Verb::Send, len, false),
            (Verb::Write { address, key }, len, false),
            (Verb::Read { address, key }, len, true),
            (Verb::FetchAdd { address, key, add: 1 }, 8, true),
        ]);
        let at = self.slot(len);
        if !is_answered {
            self.end.fill(at, &vec![0; len]);
        }
        let id = *self.last_request.insert(self.last_request.unwrap_or(End::RECEIVE).after(1));
        let span = self.end.span(at, len);
        self.end.post_as(id, verb, &[span][..usize::from(len > 0)]);
    }

    fn has_failed(&self) -> bool {
        let End { events, completions, .. } = &self.end;
        !events.is_empty() || completions.iter().any(|done| done.status != Status::SUCCESS)
    }

    /// Stops it and checks its memory and its completions. True if a message arrived.
    fn audit(&mut self) -> bool {
        self.end.driver.stop_queue(self.end.queue).unwrap();
        (0..=STEPS).for_each(|_| self.end.turn());
        let (received, sent): (Vec<Completion>, Vec<Completion>) =
            self.end.completions.iter().partition(|done| done.id == End::RECEIVE);
        assert_eq!(received.len(), self.receives.len());
        // A request's completion also stands for the successes before it.
        assert!(sent.is_sorted_by(|earlier, later| earlier.id.0 < later.id.0));
        assert_eq!(sent.last().map(|done| done.id), self.last_request);
        for (at, &byte) in self.end.bytes(0, (STEPS + 2) * SLOT).iter().enumerate() {
            let writable = self.writable.get(at / SLOT).copied().unwrap_or(0);
            let is_open = (MARGIN..MARGIN + writable).contains(&(at % SLOT));
            assert!(is_open || byte == self.secret[at % 8], "byte {at} was written");
        }
        let is_filled = |(done, _): &(&Completion, _)| {
            done.status == Status::SUCCESS && done.opcode != Completion::WRITTEN
        };
        let filled = received.iter().zip(&self.receives).filter(is_filled);
        filled.inspect(|(done, room)| assert!(done.len as usize <= **room)).count() > 0
    }
}

fn engine(input: &mut Input<'_>) -> Engine {
    if input.flag() { Engine::probe() } else { Engine::Plain { reason: String::new() } }
}

/// A frame that is sound, or nearly so, with its payload.
fn frame(input: &mut Input<'_>, victim: &End, window: Place) -> Vec<u8> {
    let offset = input.pick(&[0, 0, 8, 56, 60, 64, -8]);
    let address = window.address.get().wrapping_add_signed(offset);
    let place = match input.below(16) {
        14 => Place { address: RemoteAddress::new(input.number()), ..window },
        15 => Place { key: RemoteKey::new(window.key.get() ^ input.number() as u32), ..window },
        _ => Place { address: RemoteAddress::new(address), ..window },
    };
    let len = input.pick(&[8, 0, 1, 56, 64, 65, 200]);
    let total = if input.below(4) == 3 { input.number() as u32 } else { len };
    let immediate = input.flag().then_some(7);
    let transfer = Transfer { len: total, immediate, acknowledge: input.flag() };
    let (frame, payload) = match input.below(16) {
        0..3 => (Frame::Send(transfer), len),
        3 => (Frame::Write(transfer, place), len),
        4 => (Frame::More, len),
        5 => (Frame::Read { len: total, place }, 0),
        6 => (Frame::CompareSwap { place, expected: input.number(), new: input.number() }, 0),
        7 => (Frame::FetchAdd { place, add: input.number() }, 0),
        8 => (Frame::Data, len),
        9 => (Frame::Value(input.number()), 0),
        10 => {
            let position = input.number().wrapping_mul(REQUEST_COST).wrapping_add(len.into());
            let position = if input.flag() { position } else { 0 };
            (Frame::Status { position, credits: input.number() as u32, fits: total }, 0)
        }
        11 => (Frame::Starved { retries: input.number() as u8 }, 0),
        12 => (Frame::NotReady { credits: input.number() as u32 }, 0),
        13 => {
            let reasons = [Reason::Stopped, Reason::InvalidRequest, Reason::AccessDenied];
            (Frame::Close(input.pick(&reasons)), 0)
        }
        14 => {
            let (from, from_psn) =
                (QueuePairNumber::new(input.below(4) as u32), Psn::new(input.below(8) as u32));
            let (reliable, answer) = (input.flag(), input.flag());
            (Frame::Hello { from, from_psn, to_psn: victim.address.psn, reliable, answer }, 0)
        }
        _ => (Frame::Ping, 0),
    };
    let mut bytes = encode(victim, payload, frame);
    if input.below(8) == 7 {
        input.edit(&mut bytes);
    }
    [bytes, vec![FILLING; payload as usize]].concat()
}

/// The peer writes only posted buffers and a window that allows it, and reads only such a window.
/// Each request ends exactly once.
pub(crate) fn channel(input: &mut Input<'_>) -> bool {
    let mut victim = Victim::new(End::on(net(engine(input)), reliable));
    let mut socket = rogue_peer_of(&mut victim.end);
    let every_right = Access::READ | Access::WRITE | Access::ATOMIC;
    let rights = input.pick(&[every_right, Access::READ, Access::WRITE]);
    let at = victim.slot(WINDOW);
    // A window that may not be read keeps the secret.
    if rights != Access::WRITE {
        victim.end.fill(at, &[0; WINDOW]);
    }
    // SAFETY: the window is dropped before the arena.
    let window = unsafe { victim.end.fabric.expose(victim.end.span(at, WINDOW), rights) }.unwrap();
    let place = Place { address: window.address(), key: window.key() };

    for _ in 0..STEPS {
        match input.below(8) {
            _ if input.is_empty() || victim.has_failed() => break,
            0..3 => victim.receive(input.pick(&[64, 8, 300])),
            3 => victim.request(input),
            _ => {
                let bytes = frame(input, &victim.end, place);
                // In two pieces, each of which the driver reads alone.
                let (front, back) = bytes.split_at(input.below(bytes.len() + 1));
                for piece in [front, back] {
                    // The driver may have hung up.
                    _ = socket.write_all(piece);
                    victim.end.turn();
                }
            }
        }
        victim.end.turn();
    }
    if input.flag() {
        _ = socket.shutdown(Shutdown::Write);
        victim.end.turn();
    }
    let has_received = victim.audit();
    let mut heard = Vec::new();
    // It ends with `WouldBlock`, and keeps what it has read.
    _ = socket.read_to_end(&mut heard);
    assert!(!heard.windows(8).any(|bytes| bytes == victim.secret), "the peer read past its rights");
    assert!(rights != Access::READ || victim.end.bytes(at, WINDOW) == [0; WINDOW]);
    // A reset leaves no port in TIME_WAIT, of which a long run would use up all.
    rustix::net::sockopt::set_socket_linger(&socket, Some(Default::default())).unwrap();
    has_received
}

/// Datagrams land only in posted receives, each of which ends exactly once.
pub(crate) fn datagram_socket(input: &mut Input<'_>) -> bool {
    let mut victim = Victim::new(End::on(net(engine(input)), |_| spec(UnreliableDatagram)));
    let (socket, to) = (UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), victim.end.address);
    for _ in 0..STEPS {
        match input.below(2) {
            _ if input.is_empty() || victim.has_failed() => break,
            0 => victim.receive(input.pick(&[300, 40, 41, 104])),
            _ => {
                let (source, immediate) = (QueuePairNumber::new(2), input.flag().then_some(7));
                let qkey = input.pick(&[to.qkey, to.qkey, QKey::new(0)]);
                let mut bytes = Vec::new();
                header::Header { destination: to.number.get(), source, qkey, immediate }
                    .encode(&mut bytes);
                input.edit(&mut bytes);
                bytes
                    .resize(bytes.len() + input.pick(&[1, 0, 64, 65, 4096, 4097, 60_000]), FILLING);
                socket.send_to(&bytes, (Ipv4Addr::LOCALHOST, to.lid.get())).unwrap();
            }
        }
        victim.end.turn();
    }
    victim.audit()
}
