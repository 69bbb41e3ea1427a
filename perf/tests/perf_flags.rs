//! perftest's flags, held against the help of the installed tools, and what each of them does.

mod common;

use common::{Links, Running, STOCK_TOOLS, run, serve, start, stock_help};
use serde_json::Value;
use std::{collections::BTreeSet, fs};

const VENDOR: &str = "needs a vendor's hardware";
/// Every flag that is refused, and words of the reason.
const REFUSED: &[(&str, &str)] = &[
    ("aes_block_size", VENDOR),
    ("aes_xts", VENDOR),
    ("credentials_path", VENDOR),
    ("data_enc_key_app_path", VENDOR),
    ("data_enc_keys_number", VENDOR),
    ("encrypt_on_tx", VENDOR),
    ("inline_recv", VENDOR),
    ("kek_path", VENDOR),
    ("log_active_dci_streams", VENDOR),
    ("log_dci_streams", VENDOR),
    ("sig_before", VENDOR),
    ("typical_pkt_size", VENDOR),
    ("odp", "on-demand paging"),
    ("dont_xchg_versions", "older than perftest 5.70"),
];
/// The flags that cannot be given together with all the others.
const CONFLICTING: &[&str] =
    &["dualport", "margin", "mcg", "mmap", "report-per-port", "run_infinitely"];

/// The flags in a stock tool's help: the letter if there is one, and the long name.
fn flags_in(help: &str) -> Vec<(Option<&str>, &str)> {
    let flags = help.lines().filter_map(|line| {
        let (letter, rest) = line.trim_start().split_once("--")?;
        let name = rest.split(['=', ' ', '\t']).next()?;
        let letter = letter.strip_suffix(", ").filter(|letter| letter.len() == 2);
        (letter.is_some() || line.trim_start().starts_with("--")).then_some((letter, name))
    });
    flags.collect()
}

/// What follows the flag `name` in a sound command line of `tool`.
fn rest_of_line(tool: &str, name: &str) -> &'static str {
    match name {
        "connection" => "=RC",
        "atomic_type" => "=CMP_AND_SWAP",
        "force-link" => "=Ethernet",
        "MGID" => "=255:1:0:0:0:2:201:133:0:0:0:0:0:0:0:0",
        "mtu" => "=1024",
        "output" if tool.ends_with("lat") => "=latency",
        "output" => "=message_rate",
        "rate_limit_type" => "=SW",
        "rate_units" => "=p",
        "report-per-port" => " -O",
        "source_ip" => " 127.0.0.1",
        "tos" => "=32 -R",
        "burst_size" | "cq-mod" | "dlid" | "duration" | "gid-index" | "hop_limit" | "ib-dev"
        | "ib-port" | "inline_size" | "iters" | "latency_gap" | "limit_bw" | "limit_msgrate"
        | "margin" | "mmap" | "mmap-offset" | "out_json_file" | "outs" | "pkey_index" | "port"
        | "post_list" | "qp" | "qp-timeout" | "rate_limit" | "recv_post_list"
        | "report-counters" | "retry_count" | "rx-depth" | "size" | "sl" | "tclass"
        | "tx-depth" | "vector" | "wait_destroy" => "=5",
        _ => "",
    }
}

#[test]
fn each_flag_of_each_stock_tool_is_taken_or_refused_with_its_reason() {
    let (links, mut seen) = (Links::new(), BTreeSet::new());
    for tool in STOCK_TOOLS {
        let Some(stock) = stock_help(tool) else { return };
        let help = links.start(tool, "--help").end().succeeded().stdout.join("\n");
        let (ours, mut together) = (flags_in(&help), String::new());
        // A line that is taken gets as far as the device.
        let try_line = |line: &str| links.start(tool, &format!("{line} -d absent0")).end();
        for (letter, name) in flags_in(&stock) {
            let (is_new, line) =
                (seen.insert(name.to_owned()), format!(" --{name}{}", rest_of_line(tool, name)));
            let reason = REFUSED.iter().find(|(refused, _)| *refused == name).map(|it| it.1);
            assert_eq!(ours.contains(&(letter, name)), reason.is_none(), "--{name} of {tool}");
            match reason {
                Some(reason) if is_new => try_line(&line).failed_with(reason),
                None if CONFLICTING.contains(&name) => try_line(&line).failed_with("absent0"),
                None if !["help", "version"].contains(&name) => together += &line,
                _ => {}
            }
        }
        try_line(&together).failed_with("absent0");
    }
    assert!(seen.len() >= 80 && REFUSED.iter().all(|(name, _)| seen.contains(*name)), "{seen:?}");
}

#[test]
fn the_raw_ethernet_tools_and_the_transports_of_vendors_are_refused() {
    let links = Links::new();
    links.start("raw_ethernet_bw", "--client").end().failed_with(VENDOR);
    for flags in ["-c DC", "-c SRD", "--rate_limit 1 --rate_limit_type PP", "--use_cuda=0"] {
        links.start("ib_write_bw", flags).end().failed_with(VENDOR);
    }
}

#[test]
fn a_flag_that_changes_nothing_is_named_and_the_run_goes_on() {
    for (test, flags, named) in [
        ("send-lat", "-n 5 -s 8 -I 0 -r 9 --tclass 4 -d net", ""),
        (
            "send-lat",
            "-n 5 --report_gbit -N --cpu_util -f 1 -o 2",
            "margin outs report_gbits cpu_util noPeak",
        ),
        (
            "send-bw",
            "-n 5 -S 1 -X 0 -u 9 -L 9 --ipv6 --dlid 1",
            "sl vector hop_limit qp-timeout dlid ipv6",
        ),
        (
            "read-bw",
            "-n 5 -r 9 -I 0 --burst_size 2 --report-both",
            "rx-depth inline_size burst_size report-both",
        ),
        ("conn-bw", "-n 5 -D 0.01 -m 512 -Q 2 --use-srq", "iters mtu cq-mod use-srq"),
    ] {
        let ended = run(&format!("{test} --pair -d shm -e {flags}"));
        let flag = |line: &String| {
            Some(line.split_once("--")?.1.split_once(" has no effect")?.0.to_owned())
        };
        let found: Vec<_> = ended.stderr.iter().map(|line| flag(line).unwrap()).collect();
        assert_eq!((found.join(" ").as_str(), ended.rows().len()), (named, 1));
    }
}

fn result(line: &str) -> Value {
    let (test, flags) = line.split_once(' ').unwrap();
    run(&format!("{test} --pair -d shm --wait spin-then-sleep --json {flags}")).json().remove(0)
}

#[test]
fn a_link_runs_its_test_with_the_stock_defaults_and_columns() {
    let links = Links::new();
    assert_eq!(links.start("ib_read_lat", "-V").end().stdout, ["Version: 6.06"]);
    let ended = links.start("ib_write_bw", "--pair -d shm -s 8 -N").end();
    assert_eq!(ended.stdout[1].trim(), "RDMA_Write BW Test");
    assert_eq!(ended.rows()[0][..3], [8.0, 5000.0, 0.0]);

    let ended = links.start("ib_send_lat", "--pair -d shm -e -D 0.1 --cpu_util").end();
    let titles = ended.stdout.iter().find(|line| line.contains("#bytes")).unwrap();
    assert!(titles.ends_with("t_avg[usec]    tps average    CPU_Util[%]"), "{titles}");
    let [_, _, average, tps, cpu] = ended.rows()[0][..] else { panic!("{ended:#?}") };
    assert!((2.0 * average * tps / 1e6 - 1.0).abs() < 0.05 && cpu <= 100.0, "{ended:#?}");
}

#[test]
fn a_link_does_not_fall_back_to_tcp() {
    let has_card = run("devices --json").json().iter().any(|device| device["fabric"] == "verbs");
    let links = Links::new();
    let line = format!("-u VERBLINE_DEVICE {} --pair -n 5", links.path("ib_send_lat"));
    let ended = Running::start("env", &line).end();
    let is_on_tcp = ended.stdout.iter().any(|line| line.ends_with(": net"));
    assert!(!is_on_tcp && (has_card || ended.stderr[0].contains("no RDMA card")), "{ended:#?}");
}

#[test]
fn a_target_follows_the_sizes_and_the_length_of_its_requester() {
    let (server, address) = serve("write-bw -d shm");
    let client = run(&format!("write-bw -d shm -s 8,16 -n 7 {address}"));
    assert_eq!(server.end().rows(), client.rows());
    assert_eq!(client.rows()[1][..2], [16.0, 7.0]);
}

#[test]
fn a_reversed_run_has_the_server_make_the_requests() {
    let (server, address) = serve("read-lat -d shm -n 5 --reversed");
    let client = run(&format!("read-lat -d shm -n 5 --reversed {address}"));
    assert_eq!((server.end().rows().len(), client.rows().len()), (1, 0));
}

#[test]
fn an_endless_run_prints_one_result_after_another() {
    let mut pair = start("send-bw --pair -d shm -e -s 8 --run_infinitely -D 0.02 --verify --json");
    (0..3).for_each(|_| _ = pair.await_line("msg_rate_mpps"));
    assert!(!pair.has_ended());
}

#[test]
fn the_software_limiter_holds_the_rate_in_each_unit() {
    for (limit, figure, most) in [
        ("4000 --rate_units p --burst_size 3", "msg_rate_mpps", 0.004),
        ("4 --rate_units M", "bw_mib_s", 4.0),
        ("0.04", "bw_gbit_s", 0.04),
    ] {
        let result = result(&format!(
            "write-bw -s 1K -n 50 -q 2 --verify --rate_limit_type SW --rate_limit {limit}"
        ));
        assert!(
            result["iterations"] == 100 && result[figure].as_f64().unwrap() <= most,
            "{result}"
        );
    }
}

#[test]
fn what_flows_in_the_margins_is_not_counted() {
    let paced = "--rate_limit_type SW --rate_units p --rate_limit 1000 --warm-up 0";
    let result = result(&format!("send-bw -s 8 -D 0.5 -f 0.2 {paced}"));
    // The limit allows 100 messages between the margins, and 500 in all.
    assert!((1..=110).contains(&result["iterations"].as_u64().unwrap()), "{result}");
}

#[test]
fn every_latency_includes_the_gap() {
    for test in ["send-lat", "write-lat", "atomic-lat"] {
        let result = result(&format!("{test} -n 4 --latency_gap 3000"));
        assert!(result["t_min_us"].as_f64().unwrap() > 2990.0, "{result}");
    }
}

#[test]
fn unsorted_samples_are_the_sorted_ones_in_another_order() {
    let result = result("read-lat -n 200 -U");
    let samples: Vec<f64> = serde_json::from_value(result["samples_us"].clone()).unwrap();
    assert!(samples.len() == 200 && !samples.is_sorted(), "{result}");
    let longest = samples.into_iter().fold(0.0, f64::max);
    assert!((longest / result["t_max_us"].as_f64().unwrap() - 1.0).abs() < 0.002, "{result}");
}

#[test]
fn cycles_are_a_finer_unit_than_microseconds() {
    let ended = run("read-lat --pair -d shm -n 3 --latency_gap 1000 -C");
    assert!(ended.stdout.iter().any(|line| line.contains("t_min[cycles]")), "{ended:#?}");
    // No cycle counter is slower than 10 MHz.
    assert!(ended.rows()[0][2] > 10_000.0, "{ended:#?}");
}

#[test]
fn each_direction_is_shown_as_local_at_one_end_and_remote_at_the_other() {
    let line = "write-bw -d shm -e -s 8 -n 9 -b --report-both";
    let (server, address) = serve(line);
    let (client, server) = (run(&format!("{line} {address}")).rows(), server.end().rows());
    assert_eq!((client.len(), &client[1], &client[2]), (3, &server[2], &server[1]));
    assert_eq!(client[1][1], 9.0);
}

#[test]
fn a_lone_figure_is_that_of_the_json_file() {
    let links = Links::new();
    let file = links.path("result.json");
    for (tool, figure, key) in [
        ("ib_send_bw", "bandwidth", "BW_average"),
        ("ib_read_bw", "message_rate", "MsgRate"),
        ("ib_write_lat", "latency", "t_avg"),
    ] {
        let line =
            format!("--pair -d shm -n 9 --output={figure} --out_json --out_json_file={file}");
        let ended = links.start(tool, &line).end();
        let [printed] = &ended.succeeded().stdout[..] else { panic!("{ended:#?}") };
        let report: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        let (printed, written) =
            (printed.parse::<f64>().unwrap(), report["results"][key].as_f64().unwrap());
        assert!((printed - written).abs() < 0.006, "{printed} and {report}");
        assert!(report["test_info"]["Device"] == "shm" && report["results"]["n_iterations"] == 9);
    }
}

#[test]
fn a_result_below_a_limit_is_printed_and_fails_the_run() {
    let line = "send-bw --pair -d shm -e -n 9";
    run(&format!("{line} -w 0.000001 -y 0.0000001")).succeeded();
    for (flag, words) in [("-w", "bandwidth"), ("-y", "message rate")] {
        let ended = run(&format!("{line} {flag} 1e12"));
        ended.failed_with(words);
        assert!(ended.stdout.iter().any(|line| line.starts_with(" 65536")), "{ended:#?}");
    }
}

#[test]
fn what_is_received_lands_in_the_mapped_file_at_its_offset() {
    let links = Links::new();
    let file = links.path("memory");
    for test in ["send-bw -b -q 2", "send-lat -c UD", "read-bw", "write-lat", "write-bw -b"] {
        fs::write(&file, [0; 3 * 4096]).unwrap();
        result(&format!("{test} -s 64 -n 9 -d net --mmap {file} --mmap-offset 4096"));
        let bytes = fs::read(&file).unwrap();
        let is_used = |page: usize| bytes[page * 4096..][..4096].iter().any(|&byte| byte != 0);
        assert_eq!([0, 1, 2].map(is_used), [false, test != "read-bw", true], "{test}");
    }
    run(&format!("read-bw --pair -d shm --mmap {file}")).failed_with("it has 12288 bytes");
}

#[test]
fn queue_pairs_stay_after_the_result_if_asked_to() {
    let mut pair = start("send-bw --pair -d shm -e -n 5 -s 8,16 --wait_destroy 1000 --json");
    pair.await_line("\"size\":16");
    // Without the flag, a whole further run takes longer than the rest of this one.
    result("send-bw -n 5 -s 8,16");
    assert!(!pair.has_ended());
}

#[test]
fn a_client_calls_from_its_source_address() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let _client = start(&format!("send-lat -d shm --source_ip 127.0.0.9 -p {port} 127.0.0.1"));
    assert_eq!(listener.accept().unwrap().1.ip().to_string(), "127.0.0.9");
}
