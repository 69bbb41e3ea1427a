//! Each benchmark against its stock perftest twin, as the client and as the server.

mod common;

use common::{Ended, Links, PERF, Running, eventually};
use std::{
    fs,
    io::Read,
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

/// Starts a server and its client. Each program is a path and the words that come before `flags`.
fn start_ends([client, server]: [&str; 2], flags: &str) -> [Running; 2] {
    let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
    let start = |program: &str, place: &str| {
        // A stock tool would keep its rows to itself until it ends.
        Running::start("stdbuf", &format!("-oL {program} {flags} -F -p {port} {place}"))
    };
    // Without a source address, rdma_cm reaches a local address from the device that has it.
    let by_cm = flags.contains("-R") || flags.contains("-z");
    let mut server = start(server, "-d rxe1");
    eventually("the server", || server.has_ended() || listens(port, by_cm));
    [start(client, &format!("-d rxe{} {SERVER_IP}", u8::from(by_cm))), server]
}

fn end([client, mut server]: [Running; 2]) -> [Ended; 2] {
    let client = client.end();
    if !client.status.success() {
        panic!("{client:#?}\n{:#?}", server.has_ended().then(|| server.end()));
    }
    [client, server.end()]
}

/// The output from the title on, without a stock tool's notices. It has one `0` for each number and for the blanks that pad it.
fn layout(ended: &Ended) -> Vec<String> {
    let is_title = |line: &&String| line.ends_with(" Test");
    let lines = ended.succeeded().stdout.iter().skip_while(|line| !is_title(line));
    let notices = ["Waiting for client rdma_cm", "Please run", "Test with events"];
    let lines = lines.filter(|line| !notices.iter().any(|notice| line.contains(notice)));
    let masked = lines.map(|line| {
        let (mut masked, mut is_in_number) = (String::new(), false);
        for letter in line.trim_end().chars() {
            let goes_on = is_in_number && (letter.is_ascii_hexdigit() || "x. ".contains(letter));
            is_in_number = goes_on || letter.is_ascii_digit();
            masked.extend((!goes_on).then_some(if is_in_number { '0' } else { letter }));
        }
        masked
    });
    let mut layout: Vec<_> = masked.collect();
    // A stock tool leaves its slowest samples out of -H.
    layout.dedup();
    assert!(layout.len() > 15, "{ended:#?}");
    layout
}

/// In both roles, both ends succeed, and print rows that end with `size` and count `iterations`.
/// Through its link, this program prints the lines that the stock tool does in that role.
fn twins_agree(line: &str, size: u32, iterations: Option<u32>) {
    let (test, flags) = line.split_once(' ').unwrap();
    let (links, stock) = (Links::new(), format!("ib_{}", test.replace('-', "_")));
    let ours = links.path(&stock);
    let runs = [[&ours, &stock], [&stock, &ours]]
        .map(|ends| end(start_ends(ends.map(|end| &**end), flags)));
    for [client, server] in &runs {
        let server_is_mute = line.starts_with("read-lat") || line.starts_with("atomic-lat");
        assert_eq!(server.rows().is_empty(), server_is_mute, "{server:#?}");
        for end in [client, server].into_iter().take(if server_is_mute { 1 } else { 2 }) {
            let last = end.rows().pop().unwrap_or_else(|| panic!("no result in {end:#?}"));
            assert_eq!(last[0], f64::from(size), "{end:#?}");
            assert!(
                iterations.map_or(last[1] > 0.0, |count| last[1] == f64::from(count)),
                "{end:#?}"
            );
            assert!(!end.stderr.iter().any(|line| line.contains("lost")), "{end:#?}");
        }
    }
    let [[our_client, stock_server], [stock_client, our_server]] = &runs;
    assert_eq!(layout(our_client), layout(stock_client), "{line}");
    assert_eq!(layout(our_server), layout(stock_server), "{line}");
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
    twins_agree("write-lat -n 20 -W hw_counters/sent_pkts", 2, Some(20));
    twins_agree("write-bw -n 200 -s 64 -q 2 -l 4", 64, Some(400));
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
    twins_agree("atomic-lat -n 20 -H", 8, Some(20));
    twins_agree("atomic-bw -n 200 -q 2 -A CMP_AND_SWAP", 8, Some(400));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn twins_meet_in_both_directions_at_once() {
    twins_agree("send-bw -n 20 -s 64 -b", 64, Some(20));
    twins_agree("write-bw -n 20 -s 64 -b --report-both", 64, Some(20));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn twins_meet_through_rdma_cm() {
    twins_agree("send-lat -n 20 -R -T 32", 2, Some(20));
    twins_agree("read-bw -n 20 -s 64 -R -q 2", 64, Some(40));
    twins_agree("send-bw -n 20 -s 64 -R -c UD", 64, Some(20));
    twins_agree("write-lat -n 20 -z", 2, Some(20));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn twins_meet_for_a_duration() {
    twins_agree("send-bw -s 64 -D 1 --cpu_util", 64, None);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn twins_meet_in_reverse_on_ipv6_with_regions_of_their_own() {
    twins_agree("send-bw -n 20 -s 64 -q 2 --reversed --ipv6 --mr_per_qp", 64, Some(40));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn an_endless_run_against_a_stock_target_prints_one_result_after_another() {
    let ours = format!("{PERF} write-bw -D 0.1 --perform_warm_up --json");
    let [client, _server] = start_ends([&ours, "ib_write_bw"], "-s 64 --run_infinitely");
    (0..3).for_each(|_| _ = client.await_line("\"peer\":\"perftest\""));
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn the_class_and_the_hop_limit_are_on_the_wire_and_the_port_counts_the_packets() {
    const PACKET_SOCKET: i32 = 17;
    let ipv4 = i32::from(0x0800u16.to_be());
    let tap = socket2::Socket::new(PACKET_SOCKET.into(), socket2::Type::DGRAM, Some(ipv4.into()))
        .unwrap();
    let line =
        "send-bw --pair -d rxe0 --server-device rxe1 -s 8 -g --pkey_index 0 --tclass 0x68 -L 37";
    let mut running = common::start(&format!("{line} -n 50 -W hw_counters/sent_pkts --json"));
    tap.set_read_timeout(Some(std::time::Duration::from_millis(100))).unwrap();
    let mut header = [0; 20];
    // The last two bits of the TOS are for ECN.
    while (header[1] & !3, header[8]) != (0x68, 37) {
        if running.has_ended() & (&tap).read(&mut header).is_err() {
            panic!("no packet had that TOS and TTL: {:#?}", running.end());
        }
    }
    let result = running.end().json().remove(0);
    assert!(result["counters"]["hw_counters/sent_pkts"].as_u64().unwrap() >= 50, "{result}");
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn huge_pages_are_used_once_they_are_reserved_and_missed_before() {
    let line = "send-bw --pair -d rxe0 --server-device rxe1 -n 5 -s 64 --use_hugepages";
    assert!(std::env::var_os("SOFTROCE_VM").is_some(), "this changes the machine's settings");
    common::run(line).failed_with("vm.nr_hugepages");
    fs::write("/proc/sys/vm/nr_hugepages", "200").unwrap();
    let ended = common::run(&format!("{line} --mr_per_qp"));
    fs::write("/proc/sys/vm/nr_hugepages", "0").unwrap();
    assert_eq!(ended.rows().len(), 1);
}
