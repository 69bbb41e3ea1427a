//! What the library itself costs, on a verbs device that completes work at once.
//!
//! `cargo bench --bench null` prints the table; it needs valgrind. With `-- SCENARIO COUNT` it runs
//! one scenario, and with `-- profile SCENARIO` it leaves a `callgrind.out.SCENARIO` behind.

mod by_hand;
mod library;
mod ping_pong;
mod report;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/support/standin.rs"]
mod standin;
#[allow(unused, reason = "the hand-written loops need a few of the bindings")]
#[path = "../../src/fabric/verbs/sys/mod.rs"]
mod sys;

use ping_pong::{Setup, Tagged, in_batches, pages, singly};
use std::{
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering},
    time::Instant,
};
use verbline::{
    Connection,
    queue::{QueuePair, Rc},
};

/// Each message, on both sides of every comparison.
const PAYLOAD: [u8; 64] = [7; 64];
/// The library's default for a doorbell and for a poll.
const BATCH: usize = 64;

/// Handles about so many messages. What it does besides does not depend on their number.
type Scenario = fn(usize) -> verbline::Result<()>;

/// One end, on the null device.
const SCENARIOS: &[(&str, Scenario)] = &[
    ("send-batch", library::send_batches),
    ("send-batch-by-hand", by_hand::send::<BATCH>),
    ("recv-batch", library::receive_batches),
    ("recv-batch-by-hand", by_hand::receive),
    ("send-one", library::send_singly),
    ("send-one-by-hand", by_hand::send::<1>),
    ("sink", library::send_through_sink),
    ("stream", library::receive_from_stream),
    ("tasks", library::send_from_tasks),
    ("tokio-tasks", library::send_from_tokio_tasks),
    ("two-threads", library::send_on_two_threads),
    ("two-threads-by-hand", by_hand::send_on_two_threads),
    ("beside-idle", library::send_beside_idle_queue_pairs),
    ("pool", library::allocate),
    ("vec", by_hand::allocate),
];

/// Two ends, on the loopback device or on shm.
const PING_PONGS: &[(&str, Scenario)] = &[
    ("pair-one", |count| singly::<QueuePair<Rc>>(Setup::cards()?, count)),
    ("pair-batch", |count| in_batches::<QueuePair<Rc>>(Setup::cards()?, count)),
    ("shm-pair", |count| singly::<QueuePair<Rc>>(Setup::shm()?, count)),
    ("conn-one", |count| singly::<Connection>(Setup::cards()?, count)),
    ("conn-batch", |count| in_batches::<Connection>(Setup::cards()?, count)),
    ("shm-conn", |count| singly::<Connection>(Setup::shm()?, count)),
    ("tag-one", |count| singly::<Tagged>(Setup::cards()?, count)),
    ("tag-batch", |count| in_batches::<Tagged>(Setup::cards()?, count)),
    ("shm-tag", |count| singly::<Tagged>(Setup::shm()?, count)),
    ("page", |count| pages(Setup::cards()?, count, true)),
    ("page-unprepared", |count| pages(Setup::cards()?, count, false)),
];

fn scenarios() -> impl Iterator<Item = &'static (&'static str, Scenario)> {
    SCENARIOS.iter().chain(PING_PONGS)
}

fn is_ping_pong(name: &str) -> bool {
    PING_PONGS.iter().any(|scenario| scenario.0 == name)
}

fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args().skip(1).collect();
    let is_benchmark = arguments.extract_if(.., |argument| argument == "--bench").count() > 0;
    let find = |name: &str| scenarios().find(|scenario| scenario.0 == name);
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [name, count] if find(name).is_some() && count.parse::<usize>().is_ok() => {
            let count = count.parse().unwrap();
            if standin::is_loaded() {
                run(find(name).unwrap().1, count);
            } else {
                println!("{:?}", report::run(name, count));
            }
        }
        // Under `cargo test`, it is enough that each one runs.
        _ if !is_benchmark => scenarios().for_each(|(name, _)| _ = report::run(name, 1024)),
        [] => {
            report::instructions();
            report::layers();
            report::timings();
        }
        ["instructions"] => {
            report::instructions();
            report::layers();
        }
        ["layers"] => report::layers(),
        ["count", name] if find(name).is_some() => {
            println!("{:.1}", report::instructions_a_message(name))
        }
        ["timings"] => report::timings(),
        ["profile", name] if find(name).is_some() => report::profile(name),
        _ => {
            let names: Vec<_> = scenarios().map(|scenario| scenario.0).collect();
            eprintln!("arguments: [instructions | layers | timings | SCENARIO COUNT]");
            eprintln!("           [count SCENARIO | profile SCENARIO]");
            eprintln!("scenarios: {}", names.join(" "));
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

/// The numbers of messages that a thread is to handle, one after another.
type Shares<'a> = &'a mut dyn Iterator<Item = usize>;

/// Has two threads handle twice `count` messages. They draw shares from one stock, so that both
/// work to the end also where one core is slower.
fn on_two_threads(
    count: usize,
    work: impl Fn(Shares<'_>) -> verbline::Result<()> + Sync,
) -> verbline::Result<()> {
    const SHARE: usize = 1 << 16;
    let drawn = AtomicUsize::new(0);
    let draw = || (2 * count).checked_sub(drawn.fetch_add(SHARE, Ordering::Relaxed));
    let thread = || work(&mut std::iter::from_fn(draw).map(|left| left.min(SHARE)));
    std::thread::scope(|scope| {
        let other = scope.spawn(thread);
        thread().and(other.join().unwrap())
    })
}

/// Prints what [`report::run`] reads.
fn run(scenario: Scenario, count: usize) {
    let start = Instant::now();
    scenario(count).unwrap();
    let (seconds, traffic) = (start.elapsed().as_secs_f64(), standin::traffic());
    let waits = ping_pong::WAITS.load(Ordering::Relaxed);
    println!("{seconds} {} {} {waits}", traffic.messages, traffic.doorbells);
}
