//! Flags that only a card can show the effect of. The stand-in's cards reach each other only within
//! one process, so the two ends are threads here.

#[allow(dead_code, reason = "these tests use a part")]
#[path = "../../tests/support/standin.rs"]
mod standin;

use crate::{
    cli::{self, Cli, Command},
    settings::Settings,
};
use anyhow::Result;
use std::{net::TcpListener, thread::JoinHandle, time::Duration};

/// Starts a server and its client, which also has `client_flags`.
fn start(line: &str, client_flags: &str) -> [JoinHandle<Result<()>>; 2] {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let host = if line.contains("-R") { "127.77.0.2" } else { "127.0.0.1" };
    let ends =
        [format!("-d standin1 --source_ip {host}"), format!("-d standin0 {client_flags} {host}")];
    ends.map(|end| {
        let line = format!("verbline-perf {line} -e -p {port} {end}");
        let (Cli { command }, invocation) =
            cli::parse(line.split_whitespace().map(Into::into).collect()).unwrap();
        let Command::Benchmark(benchmark) = command else { panic!("{line}") };
        let settings = Settings::new(benchmark, invocation).unwrap();
        std::thread::spawn(move || crate::run::run(&settings))
    })
}

/// How the cards are set up once `is_ready` says so. The ends go with the process.
fn setup_of(line: &str, is_ready: fn(&standin::Setup) -> bool) -> standin::Setup {
    let ends = start(&format!("{line} --wait_destroy 1000"), "");
    loop {
        let setup = standin::setup();
        if is_ready(&setup) {
            return setup;
        }
        assert!(!ends.iter().any(JoinHandle::is_finished), "{line} failed");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn the_level_the_rate_the_vector_and_the_ordering_reach_the_card() {
    standin::on(&["infiniband"], || {
        let setup =
            setup_of("send-bw -s 8 -S 3 --rate_limit 25 -X 2 --disable_pcie_relaxed", |setup| {
                setup.queue_pairs == 2
            });
        // 15 is InfiniBand's code for 25 Gb/s.
        assert_eq!((setup.service_level, setup.static_rate), (3, 15));
        assert_eq!((setup.completion_vectors, setup.relaxed_regions), (0b100, 0));
    });
}

#[test]
fn the_type_of_service_reaches_the_connection_manager_and_the_queue_pairs() {
    standin::on(&["roce"], || {
        // The handshake has a queue pair too.
        let setup = setup_of("write-bw -s 8 -R -T 0x68", |setup| setup.queue_pairs == 4);
        assert_eq!((setup.type_of_service, setup.traffic_class), (0x68, 0x68));
    });
}

#[test]
fn each_queue_pair_registers_a_source_and_a_target_of_its_own() {
    standin::on(&["infiniband"], || {
        let setup =
            setup_of("send-bw -s 8 -n 9 -q 16 --mr_per_qp", |setup| setup.relaxed_regions >= 32);
        assert_eq!(setup.queue_pairs, 32);
    });
}

#[test]
fn packets_go_to_the_lid_that_is_given() {
    standin::on(&["infiniband"], || {
        let lid = verbline::Device::open("standin1").unwrap().info().ports[0].lid.get();
        let run = |lid: u16| {
            let [_, client] = start("write-bw -s 8 -n 9 -u 1", &format!("--dlid {lid}"));
            client.join().unwrap()
        };
        run(lid).unwrap();
        let error = run(0x777).unwrap_err();
        assert_eq!(
            error.downcast_ref().map(verbline::Error::kind),
            Some(verbline::ErrorKind::PeerLost)
        );
    });
}

#[test]
fn a_dual_port_run_has_half_of_its_queue_pairs_and_figures_on_each_port() {
    standin::on(&["infiniband"], || {
        let file = std::env::temp_dir().join(format!("verbline-ports-{}", std::process::id()));
        let to_file = format!("--out_json --out_json_file {}", file.display());
        let run = |test: &str, flags: &str| {
            let line = format!("{test} -s 64 -n 50 -q 2 -O --report-per-port --verify -u 1");
            let [_, client] = start(&line, &format!("{to_file} {flags}"));
            client.join().unwrap()
        };
        for test in ["send-bw", "read-bw -b"] {
            run(test, "").unwrap();
            let report: serde_json::Value =
                serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
            let results = &report["results"];
            assert_eq!(results["n_iterations"], 200);
            let rates =
                ["MsgRate_port1", "MsgRate_port2"].map(|key| results[key].as_f64().unwrap());
            assert!(rates.iter().all(|&rate| rate > 0.0), "{report}");
        }
        std::fs::remove_file(file).unwrap();
        // The peer's first port has none of the queue pairs of the second half.
        let lid = verbline::Device::open("standin1").unwrap().info().ports[0].lid.get();
        run("write-bw", &format!("--dlid {lid}")).unwrap_err();
    });
}
