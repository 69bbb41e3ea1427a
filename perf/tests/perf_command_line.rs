//! What the program prints, and how it ends when something is wrong.

mod common;

use common::{PERF, Running, can_run, eventually, run, serve, start};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

/// A run that lasts until it is disturbed.
const ENDLESS: &str = "-s 64 -D 1000 -e";

fn signal(process: u32, signal: Signal) {
    kill_process(Pid::from_raw(process as i32).unwrap(), signal).unwrap();
}

fn only_child(parent: u32) -> u32 {
    let is_child = |process: &u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{parent}\n"))
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_child).unwrap()
}

fn status_field(process: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix(name))?.trim().to_owned())
}

#[test]
fn bad_input_gives_one_line_that_names_the_cause() {
    for (arguments, words) in [
        ("send-lat --nonsense", "--nonsense"),
        ("send-latency", "send-latency"),
        ("send-lat -s", "--size"),
        ("send-lat -s 3X", "a size is"),
        ("send-bw -n 0", "--iters"),
        ("send-bw -D nan", "seconds"),
        ("send-bw -c XRC", "RC, UC, UD"),
        ("send-bw -m 1000", "an MTU is"),
        ("send-bw -D 2 -f 1", "more than twice -f"),
        ("send-bw -T 4", "--rdma_cm"),
        ("send-bw -L 256", "from 0 to 255"),
        ("send-bw -a --run_infinitely", "one size"),
        ("send-bw --output latency", "that figure"),
        ("write-bw -g", "does not take -g"),
        ("send-bw -g -M 192.0.2.1", "multicast address"),
        ("send-bw --rate_limit 9 --rate_units p", "--rate_limit_type SW"),
        ("send-bw -d shm --rate_limit 10", "--rate_limit_type SW"),
        ("send-bw -d shm -O", "two ports"),
        ("send-bw -d shm -W counters/absent", "counters/absent"),
        ("send-bw --pair -d shm -r 4 --recv_post_list 5", "refill batch"),
        ("send-bw -t 4 -l 8", "raise -t"),
        ("send-lat -b", "does not take -b"),
        ("read-bw -c UD", "does not run on UD"),
        ("atomic-bw -s 16", "other than 8"),
        ("write-lat -s 0", "a size of 0"),
        ("send-bw -R -c UC", "-R needs"),
        ("send-lat --pair 127.0.0.1", "cannot be used with"),
        ("send-lat -d absent0", "shm"),
        ("send-lat --pair -d absent0", "absent0"),
        ("send-bw --pair -d shm -c UD -s 8K", "above the MTU"),
        ("send-bw --pair -d shm -r 1024 -s 1G", "pool"),
        ("send-bw --pair -d shm --server-device net", "the fabric is shm here and net"),
    ] {
        run(arguments).failed_with(words);
    }
}

#[test]
fn an_absent_server_or_a_taken_port_gives_one_line() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    run(&format!("send-lat -d shm --source_ip 127.0.0.1 -p {}", address.port()))
        .failed_with("cannot listen");
    // An accepted connection holds the port when nothing listens on it any more.
    let _held = (TcpStream::connect(address).unwrap(), taken.accept().unwrap());
    drop(taken);
    let port = address.port();
    run(&format!("send-lat -d shm -p {port} 127.0.0.1")).failed_with("cannot reach a server");
}

#[test]
fn a_server_that_is_silent_or_speaks_another_protocol_gives_one_line() {
    for (answer, flags, words) in [
        (&b""[..], "--timeout 0.2", "said nothing"),
        (b"HTTP/1.1 400 Bad Request\r\n", "", "neither verbline-perf nor perftest"),
        (b"6.06\0verbline\0\0\x09", "", "protocol 9"),
        (b"6.06\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x10\0\0\0\0\x405\0", "", "needs a card"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let client = start(&format!("send-lat -d shm {flags} -p {port} 127.0.0.1"));
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; 16]).unwrap();
        stream.write_all(answer).unwrap();
        client.end().failed_with(words);
    }
}

#[test]
fn ends_with_different_settings_both_say_which() {
    for (client, words) in [
        ("send-lat", "the test is"),
        ("send-bw -s 8", "the size is"),
        ("send-bw -n 7", "-n 7"),
        ("send-bw -c UC", "-c is"),
        ("send-bw --verify", "--verify is"),
        ("send-bw --reversed", "--reversed is"),
        ("send-bw --perform_warm_up", "--warm-up is"),
    ] {
        let (server, address) = serve("send-bw -d shm");
        run(&format!("{client} -d shm {address}")).failed_with(words);
        server.end().failed_with(words);
    }
}

#[test]
fn an_end_that_fails_tells_the_other_why() {
    let (server, address) = serve("send-bw -d shm -r 1048576");
    run(&format!("send-bw -d shm {address}")).failed_with("the peer failed: ");
    assert_eq!(server.end().status.code(), Some(1));
}

#[test]
fn a_killed_peer_ends_the_other_with_one_line() {
    for test in ["send-lat -d shm", "send-bw -d net -c UD", "read-bw -d shm", "write-bw -d net -R"]
    {
        for kills_server in [false, true] {
            let (server, address) = serve(&format!("{test} {ENDLESS}"));
            let client = start(&format!("{test} {ENDLESS} {address}"));
            client.await_line("#bytes");
            let (victim, survivor) = if kills_server { (server, client) } else { (client, server) };
            drop(victim);
            survivor.end().failed_with("verbline-perf: ");
        }
    }
}

#[test]
fn a_stopped_peer_is_given_up_after_the_timeout() {
    let (server, address) = serve(&format!("send-lat -d shm {ENDLESS}"));
    let client = start(&format!("send-lat -d shm {ENDLESS} --timeout 3 {address}"));
    client.await_line("#bytes");
    signal(server.id(), Signal::STOP);
    client.end().failed_with("nothing");
}

#[test]
fn a_pair_is_pinned_apart_and_neither_process_outlives_the_other() {
    let pair = start(&format!("send-bw --pair -d shm {ENDLESS}"));
    pair.await_line("#bytes");
    let server = only_child(pair.id());
    let cpus = [pair.id(), server].map(|process| status_field(process, "Cpus_allowed_list:"));
    let cpus = cpus.map(|list| list.unwrap().parse::<usize>().expect("one CPU each"));
    let has_two_cpus = rustix::thread::sched_getaffinity(None).unwrap().count() > 1;
    assert_eq!(cpus[0] != cpus[1], has_two_cpus);
    signal(server, Signal::KILL);
    pair.end().failed_with("verbline-perf: ");

    let pair = start(&format!("send-bw --pair -d shm {ENDLESS}"));
    pair.await_line("#bytes");
    let server = only_child(pair.id());
    // Stopped, it cannot notice anything by itself.
    signal(server, Signal::STOP);
    drop(pair);
    eventually("the server's end", || {
        status_field(server, "State:").is_none_or(|state| state.starts_with('Z'))
    });
}

#[test]
fn both_ends_print_perftests_columns() {
    let (server, address) = serve("send-bw -d net -n 50 -e");
    let client = run(&format!("send-bw -d net -n 50 -e --report_gbits {address}"));
    let server = server.end();
    assert!(server.stdout.iter().any(|line| line.contains("BW average[MB/sec]  MsgRate[Mpps]")));
    let (mebibytes, gigabits) = (&server.rows()[0], &client.rows()[0]);
    assert_eq!((&mebibytes[..2], &gigabits[..2]), (&[65536.0, 50.0][..], &[65536.0, 50.0][..]));
    assert!((gigabits[3] * 1e9 / 8.0 / 1048576.0 - mebibytes[3]).abs() < 0.01);
    assert_eq!(gigabits[4], mebibytes[4]);
}

#[test]
fn the_histogram_has_each_round_trip_in_order() {
    let ended = run("read-lat --pair -d shm -n 30 -H");
    let samples = ended.stdout.iter().filter_map(|line| line.split_once(", ")?.1.parse().ok());
    let samples: Vec<f64> = samples.collect();
    assert!(samples.len() == 30 && samples.is_sorted(), "{ended:#?}");
    assert_eq!(ended.rows()[0][3], samples[29]);
}

#[test]
fn devices_lists_the_software_fabrics_and_a_card_or_why_there_is_none() {
    let objects = run("devices --json").json();
    for name in ["shm", "net"] {
        assert!(objects.iter().any(|object| object["device"] == name && object["format"] == 1));
    }
    assert!(
        objects.iter().any(|object| object["fabric"] == "verbs" || object["problem"].is_string())
    );
    assert!(run("devices").succeeded().stdout.iter().any(|line| line.starts_with("shm (shm")));
}

#[test]
fn the_doctor_passes_a_message_and_finds_a_wrong_default_device() {
    let ended =
        common::Running::start("env", &format!("VERBLINE_DEVICE=absent0 {} doctor", common::PERF))
            .end();
    ended.failed_with("faults found");
    for (health, subject) in [("ok", "shm loopback"), ("ok", "net loopback"), ("fault", "absent0")]
    {
        let tells = |line: &String| line.starts_with(health) && line.contains(subject);
        assert!(ended.stdout.iter().any(tells), "{subject} in {ended:#?}");
    }
}

/// The loader is under the GPL, and comes with the `rdma-sys` feature. Only a call links it.
#[test]
fn the_program_holds_none_of_the_c_loader_of_the_bindings() {
    let listing =
        std::process::Command::new("nm").arg(env!("CARGO_BIN_EXE_verbline-perf")).output();
    let listing = String::from_utf8(listing.expect("nm, from binutils").stdout).unwrap();
    let symbols: Vec<_> = listing.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    assert!(symbols.contains(&"main"), "the program has no symbol table");
    let is_of_the_loader =
        |symbol: &&str| ["ibv_", "rdma_", "mlx5dv_"].iter().any(|start| symbol.starts_with(start));
    let found: Vec<_> = symbols.into_iter().filter(is_of_the_loader).collect();
    assert!(found.is_empty(), "a call goes past src/fabric/verbs/sys, and links {found:?}");
}

/// Run it with `--release` too: memcheck also reports branches that only the optimiser makes.
#[test]
fn a_pair_runs_under_valgrind_and_memcheck_finds_nothing() {
    if can_run("valgrind", &["--version"]) {
        let checked = ["-q", "--trace-children=yes", "--error-exitcode=9", PERF];
        let benchmark = ["conn-bw", "-d", "shm", "--pair", "-s", "64", "-n", "100"];
        let arguments = [&checked[..], &benchmark].concat();
        assert_eq!(Running::with_arguments("valgrind", &arguments).end().rows().len(), 1);
    }
}

#[test]
fn a_client_that_the_kernel_connects_to_itself_reports_no_server() {
    // In a network of its own, the only port for the near end is the one that it dials.
    let network = "ip link set lo up && echo 40000 40000 > /proc/sys/net/ipv4/ip_local_port_range";
    if can_run("unshare", &["-rn", "sh", "-c", network]) {
        let script = format!("{network} && exec \"$0\" send-lat -d shm -p 40000 127.0.0.1");
        let client = Running::with_arguments("unshare", &["-rn", "sh", "-c", &script, PERF]);
        client.end().failed_with("cannot reach a server");
    }
}
