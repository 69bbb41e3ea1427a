//! What only net does, tried through the seam on each engine. The conformance suite has the rest.

mod bad_peers;
mod traffic;

use super::{
    rig::{End, net, reliable},
    *,
};
use crate::{
    ErrorKind,
    fabric::{
        Event, QueueSpec, Status,
        TransportKind::*,
        Verb,
        soft::rig::{pattern, spec},
    },
};

/// Runs `test` with a way to open the device, for each engine that this system has.
fn on_each_engine(test: impl Fn(&dyn Fn() -> Net)) {
    test(&|| net(Engine::Plain { reason: String::new() }));
    match Engine::probe() {
        Engine::Uring => test(&|| net(Engine::Uring)),
        Engine::Plain { reason } => eprintln!("SKIPPED the half on io_uring: {reason}"),
    }
}

/// Connects two ends, and runs both until a request has gone each way.
fn connect(first: &mut End, second: &mut End) {
    first.driver.connect(first.queue, &second.address).unwrap();
    second.driver.connect(second.queue, &first.address).unwrap();
    round_trip(first, second);
    round_trip(second, first);
}

/// Afterwards `from` knows of every receive that `to` had posted.
fn round_trip(from: &mut End, to: &mut End) {
    from.post(Verb::Read { address: Default::default(), key: Default::default() }, &[]);
    assert_eq!(from.completion_with(to).status, Status::SUCCESS);
}

fn pair(open: &dyn Fn() -> Net) -> (End, End) {
    let (mut first, mut second) = (End::on(open(), reliable), End::on(open(), reliable));
    connect(&mut first, &mut second);
    (first, second)
}

fn expose(end: &End, at: usize, len: usize) -> Box<dyn Exposure> {
    let every_right = Access::READ | Access::WRITE | Access::ATOMIC;
    // SAFETY: the arena outlives the test's traffic.
    unsafe { end.fabric.expose(end.span(at, len), every_right) }.unwrap()
}

fn turn_both(first: &mut End, second: &mut End, turns: usize) {
    for _ in 0..turns {
        first.turn();
        second.turn();
    }
}
