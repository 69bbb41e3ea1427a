//! The targets of the crate in `fuzz/`. Each layer has its checks in a module named `fuzz`, and the
//! tests here run them all on seeded bytes.

use crate::{
    address, call, connection, endpoint, fabric,
    fuzz_input::{Check, Input},
    mad, memory, proto, queue,
};

/// Parsers and small state machines, which do no I/O.
const FORMATS: &[Check] = &[
    address::fuzz::gid,
    address::fuzz::queue_pair_text,
    address::fuzz::queue_pair_wire,
    memory::fuzz::remote_window_text,
    memory::fuzz::remote_window_bytes,
    queue::fuzz::route_header,
    mad::fuzz::mad,
    connection::fuzz::header,
    connection::fuzz::hello,
    connection::fuzz::join,
    connection::fuzz::resume,
    connection::fuzz::pack,
    connection::fuzz::credits,
    endpoint::fuzz::address_text,
    endpoint::fuzz::address_wire,
    proto::endpoint::fuzz::packet,
    proto::endpoint::fuzz::record,
    fabric::fuzz::handshake_frame,
    fabric::fuzz::net::stream,
    fabric::fuzz::net::datagram,
    fabric::fuzz::shm::control_message,
    fabric::fuzz::shm::words,
];
/// The endpoint's state machine, on a hostile network.
const SESSIONS: &[Check] = &[proto::endpoint::fuzz::sessions];
/// A running connection, endpoint, client or server, whose peer sends what it likes.
const PROTOCOLS: &[Check] = &[
    connection::fuzz::frames,
    connection::fuzz::stream,
    connection::fuzz::transfers,
    endpoint::fuzz::records,
    endpoint::fuzz::reference,
    call::fuzz::server,
    call::fuzz::client,
];
/// A running shm driver, whose peer writes what it likes into shared memory.
const SHM: &[Check] = &[fabric::fuzz::shm::link];
/// A running net driver, whose peer writes what it likes to its sockets.
const NET: &[Check] = &[fabric::fuzz::net::channel, fabric::fuzz::net::datagram_socket];

/// Runs the check of `target` that the first of `bytes` picks, on the others.
#[cfg(fuzzing)]
pub fn run(target: &str, bytes: &[u8]) {
    let checks = match target {
        "formats" => FORMATS,
        "sessions" => SESSIONS,
        "protocols" => PROTOCOLS,
        "shm" => SHM,
        "net" => NET,
        _ => panic!("there is no fuzz target named {target}"),
    };
    let mut input = Input::new(bytes);
    input.pick(checks)(&mut input);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A check that saw only one outcome has lost its way into the product.
    fn hold_on_seeded_bytes(checks: &[Check], rounds: u64, longest: usize) {
        for (place, check) in checks.iter().enumerate() {
            let accepted = (0..rounds).filter(|&seed| {
                let mut random = fastrand::Rng::with_seed(seed);
                let mut bytes = vec![0; random.usize(..longest)];
                random.fill(&mut bytes);
                check(&mut Input::new(&bytes))
            });
            let accepted = accepted.count() as u64;
            assert!((1..rounds).contains(&accepted), "check {place} accepted {accepted} inputs");
        }
    }

    #[test]
    fn each_format_keeps_its_properties() {
        hold_on_seeded_bytes(FORMATS, 500, 300);
    }

    #[test]
    fn sessions_keep_their_bounds_on_a_hostile_network() {
        hold_on_seeded_bytes(SESSIONS, 200, 2000);
    }

    #[test]
    fn connections_endpoints_and_calls_outlast_a_hostile_peer() {
        hold_on_seeded_bytes(PROTOCOLS, 40, 100);
    }

    #[test]
    fn an_shm_link_outlasts_a_hostile_peer() {
        hold_on_seeded_bytes(SHM, 60, 100);
    }

    #[test]
    fn a_net_driver_outlasts_a_hostile_peer() {
        hold_on_seeded_bytes(NET, 200, 200);
    }
}
