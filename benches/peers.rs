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
    Link, Name, PeerIndex, Sender, Tail, Transport, Verdict, Want,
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

/// A user that costs next to nothing, so that the time is the protocol's. Its work is whether it has
/// a message to send.
struct Bare;

impl Link for Bare {
    type Work = bool;
    type Payload = ();
    type Packet = ();

    fn new(_: &[u8]) -> Option<Self> {
        Some(Self)
    }

    fn move_to(&mut self, _: Self) {}

    fn want(&self, &has_message: &bool) -> Want {
        if has_message { Want::Send } else { Want::Nothing }
    }

    fn acknowledge(&mut self, _: &mut bool, (): &()) -> bool {
        false
    }

    fn is_pausing(&self) -> bool {
        false
    }

    fn may_forget(&self) -> bool {
        false
    }
}

struct LastSent(Option<(Header, Body)>);

impl Sender<Bare> for LastSent {
    fn has_room(&mut self) -> bool {
        true
    }

    fn next_payload(&mut self, _: &mut Bare, has_message: &mut bool, _: bool) -> Option<()> {
        std::mem::take(has_message).then_some(())
    }

    fn transmit(&mut self, _: PeerIndex, _: &mut Bare, head: &[u8], _: Tail<'_, ()>) {
        self.0 = wire::parse(head).map(|(header, body, _)| (*header, body));
    }
}

/// One endpoint among peers that answer each message with one of their own. As they would be on
/// other machines, they keep nothing in its cache: each takes what it needs from the packet.
struct Hub {
    transport: Transport<Bare>,
    /// The hub's token for its first peer; the others' follow.
    first_token: u32,
}

impl Hub {
    fn with_peers(count: usize) -> Self {
        let mut hub = Self { transport: Transport::new(SETTINGS), first_token: 0 };
        for peer in 0..count as u32 {
            let name = Name { identity: u64::from(peer) + 1, incarnation: 1 };
            let index = hub.transport.add(name, Bare).expect("room for it");
            let (hello, _) = hub.send(index);
            hub.first_token = hello.ack.get().wrapping_sub(peer);
            let mut header = Header::addressed(0, hello.ack.get());
            header.ack = 1.into();
            let names = Names { to: 0.into(), from: name.identity.into(), incarnation: 1.into() };
            hub.transport.receive(Head::new(header, Body::Hello(names)).bytes());
            while hub.transport.next_change().is_some() {}
            hub.exchange(index);
        }
        hub
    }

    fn send(&mut self, index: PeerIndex) -> (Header, Body) {
        let mut last = LastSent(None);
        *self.transport.touch(index) = true;
        self.transport.flush(&mut last);
        last.0.expect("a packet leaves at once")
    }

    /// A message out, an answer in, and the ack of that.
    fn exchange(&mut self, index: PeerIndex) {
        let (sent, Body::Data { sequence }) = self.send(index) else { panic!("it sends data") };
        let mut header = Header::addressed(index.0, self.first_token.wrapping_add(index.0));
        (header.ack, header.echo) = (sequence.wrapping_add(1).into(), sent.stamp);
        (header.flags, header.credit) = (ACK_SOON, 64);
        self.transport.common.now += 1_000;
        let answer = Head::new(header, Body::Data { sequence: sent.ack.get() });
        assert_eq!(self.transport.receive(answer.bytes()), Verdict::Deliver(index));
        self.transport.release_acks();
        self.transport.expire();
        self.transport.flush(&mut LastSent(None));
    }

    /// Nanoseconds a message, with peers picked at random.
    fn time_a_message(&mut self, peers: usize) -> f64 {
        let mut random = fastrand::Rng::with_seed(1);
        let before = self.transport.common.counters.acknowledged;
        let began = Instant::now();
        (0..EXCHANGES).for_each(|_| self.exchange(PeerIndex(random.u32(..peers as u32))));
        let elapsed = began.elapsed();
        assert_eq!(self.transport.common.counters.acknowledged, before + EXCHANGES as u64);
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
    many.transport.common.now += 1_000 * MILLISECOND;
    many.transport.expire();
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
    assert_eq!(network.nodes[0].delivered, 256 * 2_000);

    let met = [
        report("bytes of protocol state for each idle peer", bytes, 200.0),
        report("timers among idle peers", timers, 0.0),
        report("cost of a message, many peers over few", among_many / among_few, 1.5),
        report("% of packets resent, 256 senders to one", 100.0 * network.resent_share(), 5.0),
    ];
    if met.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
