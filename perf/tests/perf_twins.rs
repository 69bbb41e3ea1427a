//! Each benchmark against its stock perftest twin, as the client and as the server.

mod common;

use common::{Ended, PERF, Running, eventually};
use std::{
    fs,
    sync::atomic::{AtomicU16, Ordering},
};

const SERVER_IP: &str = "192.0.2.2";
static NEXT_PORT: AtomicU16 = AtomicU16::new(19000);

fn listens(port: u16, by_cm: bool) -> bool {
    if by_cm {
        let ids = Running::start("rdma", "resource show cm_id").end().stdout;
        return ids.iter().any(|id| id.contains("LISTEN") && id.contains(&format!(":{port} ")));
    }
    ["/proc/net/tcp", "/proc/net/tcp6"].iter().any(|table| {
        fs::read_to_string(table).is_ok_and(|table| table.contains(&format!(":{port:04X} 0000")))
    })
}

/// Runs `line` with a stock tool at one end, and gives how the client and the server ended.
fn meet(line: &str, stock_serves: bool) -> [Ended; 2] {
    let (test, flags) = line.split_once(' ').unwrap();
    let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
    let start = |is_stock, place: &str| {
        let flags = format!("{flags} -F -p {port} {place}");
        match is_stock {
            true => Running::start(&format!("ib_{}", test.replace('-', "_")), &flags),
            false => Running::start(PERF, &format!("{test} {flags}")),
        }
    };
    // Without a source address, rdma_cm reaches a local address from the device that has it.
    let by_cm = flags.contains("-R");
    let mut server = start(stock_serves, "-d rxe1");
    eventually("the server", || server.has_ended() || listens(port, by_cm));
    let client = start(!stock_serves, &format!("-d rxe{} {SERVER_IP}", u8::from(by_cm))).end();
    if !client.status.success() {
        panic!("{client:#?}\n{:#?}", server.has_ended().then(|| server.end()));
    }
    [client, server.end()]
}

/// In both roles, both ends succeed, and print rows that end with `size` and count `iterations`.
fn twins_agree(line: &str, size: u32, iterations: Option<u32>) {
    for stock_serves in [true, false] {
        let [client, server] = meet(line, stock_serves);
        let server_is_mute = line.starts_with("read-lat") || line.starts_with("atomic-lat");
        assert_eq!(server.rows().is_empty(), server_is_mute, "{server:#?}");
        for end in [&client, &server].into_iter().take(if server_is_mute { 1 } else { 2 }) {
            let last = end.rows().pop().unwrap_or_else(|| panic!("no result in {end:#?}"));
            assert_eq!(last[0], f64::from(size), "{end:#?}");
            assert!(
                iterations.map_or(last[1] > 0.0, |count| last[1] == f64::from(count)),
                "{end:#?}"
            );
            assert!(!end.stdout.iter().any(|line| line.contains("lost")), "{end:#?}");
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn send_lat_meets_its_twin_on_each_transport() {
    twins_agree("send-lat -n 20", 2, Some(20));
    twins_agree("send-lat -n 20 -c UC -s 5000 -e", 5000, Some(20));
    twins_agree("send-lat -n 5 -c UD -a -m 512", 512, Some(5));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn send_bw_meets_its_twin_on_each_transport() {
    twins_agree("send-bw -n 20", 65536, Some(20));
    twins_agree("send-bw -n 200 -c UC -s 64 -q 2", 64, Some(400));
    twins_agree("send-bw -n 20 -c UD -a --use-srq", 4096, Some(20));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn the_write_tests_meet_their_twins() {
    twins_agree("write-lat -n 20", 2, Some(20));
    twins_agree("write-bw -n 200 -s 64 -q 2", 64, Some(400));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn the_read_tests_meet_their_twins() {
    twins_agree("read-lat -n 20", 2, Some(20));
    twins_agree("read-bw -n 200 -s 64 -q 2", 64, Some(400));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn the_atomic_tests_meet_their_twins() {
    twins_agree("atomic-lat -n 20", 8, Some(20));
    twins_agree("atomic-bw -n 200 -q 2 -A CMP_AND_SWAP", 8, Some(400));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn twins_meet_in_both_directions_at_once() {
    twins_agree("send-bw -n 20 -s 64 -b", 64, Some(20));
    twins_agree("write-bw -n 20 -s 64 -b", 64, Some(20));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn twins_meet_through_rdma_cm() {
    twins_agree("send-lat -n 20 -R", 2, Some(20));
    twins_agree("read-bw -n 20 -s 64 -R -q 2", 64, Some(40));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn twins_meet_for_a_duration() {
    twins_agree("send-bw -s 64 -D 1", 64, None);
}
