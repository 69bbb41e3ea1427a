//! The endpoint protocol with 10,000 simulated peers, and with 256 senders. It needs no device, and
//! fails if it misses a target.

#[allow(dead_code, unused_imports)]
#[path = "../src/proto/endpoint/transport/mod.rs"]
mod transport;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};
use transport::{
    Change, Host, Name, PeerIndex, Tail, Time, Transport, Want,
    simulation::{Impairments, MILLISECOND, Network, SETTINGS},
    wire::{self, ACK_SOON, Body, Head, Header, Names},
};

const MANY: usize = 10_000;
const FEW: usize = 10;
const EXCHANGES: usize = 500_000;

struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

// SAFETY: it only counts what the system's allocator does.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's terms.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's terms.
        unsafe { System.dealloc(memory, layout) }
    }
}

impl AsRef<[u8]> for Head {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

/// A host that costs next to nothing, so that the time is the protocol's.
#[derive(Default)]
struct Bare {
    has_message_for: Option<PeerIndex>,
    last_sent: Option<(Header, Body)>,
    acknowledged: usize,
    delivered: usize,
}

impl Host<(), Head> for Bare {
    fn has_room(&mut self) -> bool {
        true
    }

    fn transmit(&mut self, _: PeerIndex, head: &[u8], _: Tail<'_, ()>) {
        self.last_sent = wire::parse(head).map(|(header, body, _)| (header, body));
    }

    fn want(&self, peer: PeerIndex) -> Want {
        if self.has_message_for == Some(peer) { Want::Send } else { Want::Nothing }
    }

    fn next_payload(&mut self, _: PeerIndex, _: bool) -> Option<()> {
        self.has_message_for.take().map(drop)
    }

    fn acknowledged(&mut self, _: PeerIndex, (): &()) {
        self.acknowledged += 1;
    }

    fn deliver(&mut self, _: PeerIndex, _: Head) -> bool {
        self.delivered += 1;
        true
    }

    fn hold(&mut self, packet: Head, _: usize) -> Head {
        packet
    }

    fn is_pausing(&self, _: PeerIndex) -> bool {
        false
    }

    fn is_address(&self, _: &[u8]) -> bool {
        true
    }

    fn locate(&mut self, _: PeerIndex, _: &[u8], _: bool) {}

    fn may_forget(&self, _: PeerIndex) -> bool {
        false
    }

    fn changed(&mut self, _: PeerIndex, _: Change) {}
}

/// One endpoint among peers that answer each message with one of their own. As they would be on
/// other machines, they keep nothing in its cache: each takes what it needs from the packet.
struct Hub {
    transport: Transport<(), Head>,
    host: Bare,
    now: Time,
    /// The hub's token for its first peer; the others' follow.
    first_token: u32,
}

impl Hub {
    fn with_peers(count: usize) -> Self {
        let (transport, host) = (Transport::new(SETTINGS), Bare::default());
        let mut hub = Self { transport, host, now: 0, first_token: 0 };
        for peer in 0..count as u32 {
            let name = Name { identity: u64::from(peer) + 1, incarnation: 1 };
            let index = hub.transport.add(name, &[], &mut hub.host).expect("room for it");
            let (hello, _) = hub.send(index);
            hub.first_token = hello.ack.get().wrapping_sub(peer);
            let mut header = Header::addressed(0, hello.ack.get());
            header.ack = 1.into();
            let names = Names { to: 0.into(), from: name.identity.into(), incarnation: 1.into() };
            hub.transport.receive(Head::new(header, Body::Hello(names)), hub.now, &mut hub.host);
            hub.exchange(index);
        }
        hub
    }

    fn send(&mut self, index: PeerIndex) -> (Header, Body) {
        self.host.has_message_for = Some(index);
        self.transport.touch(index);
        self.transport.flush(self.now, &mut self.host);
        self.host.last_sent.take().expect("a packet leaves at once")
    }

    /// A message out, an answer in, and the ack of that.
    fn exchange(&mut self, index: PeerIndex) {
        let (sent, Body::Data { sequence }) = self.send(index) else { panic!("it sends data") };
        let mut header = Header::addressed(index.0, self.first_token.wrapping_add(index.0));
        (header.ack, header.echo) = (sequence.wrapping_add(1).into(), sent.stamp);
        (header.flags, header.credit) = (ACK_SOON, 64);
        self.now += 1_000;
        let answer = Head::new(header, Body::Data { sequence: sent.ack.get() });
        self.transport.receive(answer, self.now, &mut self.host);
        self.transport.release_acks();
        self.transport.expire(self.now, &mut self.host);
        self.transport.flush(self.now, &mut self.host);
    }

    /// Nanoseconds a message, with peers picked at random.
    fn time_a_message(&mut self, peers: usize) -> f64 {
        let (mut random, before) = (fastrand::Rng::with_seed(1), self.host.delivered);
        let began = Instant::now();
        (0..EXCHANGES).for_each(|_| self.exchange(PeerIndex(random.u32(..peers as u32))));
        let elapsed = began.elapsed();
        assert_eq!([self.host.delivered, self.host.acknowledged], [before + EXCHANGES; 2]);
        elapsed.as_nanos() as f64 / (2 * EXCHANGES) as f64
    }
}

fn report(what: &str, value: f64, most: f64) -> bool {
    println!("{what}: {value:.2} (target: at most {most})");
    value <= most
}

fn main() -> ExitCode {
    if !std::env::args().any(|argument| argument == "--bench") {
        println!("this is a benchmark: run `cargo bench --bench peers`");
        return ExitCode::SUCCESS;
    }
    let before = HEAP.0.load(Relaxed);
    let mut many = Hub::with_peers(MANY);
    many.transport.expire(many.now + 1_000 * MILLISECOND, &mut many.host);
    let bytes = (HEAP.0.load(Relaxed) - before) as f64 / MANY as f64;
    let timers = many.transport.deadline().iter().count() as f64;

    let mut few = Hub::with_peers(FEW);
    let mut times: Vec<_> =
        (0..9).map(|_| (few.time_a_message(FEW), many.time_a_message(MANY))).collect();
    times.sort_by(|one, other| (one.1 / one.0).total_cmp(&(other.1 / other.0)));
    let (among_few, among_many) = times[times.len() / 2];
    println!("ns a message: {among_few:.1} with {FEW} peers, {among_many:.1} with {MANY}");

    let mut network = Network::new(257, SETTINGS, Impairments::NONE, 1);
    (1..=256).for_each(|sender| network.send(sender, 0, 2_000));
    assert!(network.run_for(100_000 * MILLISECOND));
    assert_eq!(network.nodes[0].world.delivered.len(), 256 * 2_000);

    let met = [
        report("bytes of protocol state for each idle peer", bytes, 200.0),
        report("timers among idle peers", timers, 0.0),
        report("cost of a message, many peers over few", among_many / among_few, 1.5),
        report("% of packets resent, 256 senders to one", 100.0 * network.resent_share(), 5.0),
    ];
    if met.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
