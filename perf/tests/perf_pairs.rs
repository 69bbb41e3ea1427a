//! Every benchmark between two verbline ends, with each payload checked.

mod common;

use common::run;
use serde_json::Value;

const SOFTWARE: [&str; 2] = ["-d shm", "-d net"];
const SOFT_ROCE: [&str; 1] = ["-d rxe0 --server-device rxe1"];

const EVERY_TEST: &[&str] = &[
    "send-lat -s 0,1,5000",
    "send-lat -c UC",
    "send-lat -c UD -s 4K",
    "send-bw -s 0,64,100000",
    "send-bw -c UC -s 64,20000",
    "send-bw -c UD",
    "write-lat -s 1,5000",
    "write-bw -s 0,64,100000",
    "write-bw -c UC -s 64",
    "read-lat -s 0,9,5000",
    "read-bw -s 64,100000",
    "atomic-lat",
    "atomic-bw -A CMP_AND_SWAP",
    "conn-lat -s 0,64,100000",
    "conn-bw -s 0,64,100000",
    "transfer-bw -s 100,10000 --pages 9 -q 2",
    "transfer-bw -s 5000 --pages 5 --read-pages --vec",
    "call-lat -s 0,64,100000",
    "call-rate -s 0,64,100000 -q 2",
    "tag-lat -s 0,64,100000",
    "tag-bw -s 0,64,10000,100000",
];

const EVERY_SHAPE: &[&str] = &[
    "send-bw -s 64 -b -q 3",
    "send-bw -s 64 -b -c UD -r 8",
    "send-bw -s 64 -q 40 --use-srq",
    "send-bw -s 64 -t 1 -r 1 -I 0",
    "send-bw -s 64 -l 7 -Q 3 -m 512",
    "send-bw -s 8,64 -R -q 2",
    "send-bw -s 64 -R -c UD -q 2",
    "send-bw -s 64 -z --reversed --recv_post_list 7",
    "send-bw -s 64,5000 -q 2 -r 9 --mr_per_qp",
    "read-bw -s 64 -q 2 -t 9 --mr_per_qp",
    "write-bw -s 64 -b -q 2 -R",
    "read-bw -s 64 -b -o 1",
    "atomic-bw -b -q 2",
    "conn-bw -s 64,20000 -b -q 5 -r 1",
    "conn-bw -s 64 -R",
    "tag-bw -s 64,50000 -b -q 3",
];

const MULTICAST: &[&str] = &["send-lat -g", "send-bw -s 64 -b -g -M 239.77.0.9"];

/// Runs a pair with `--verify`, and checks that each result is whole.
fn verified(device: &str, test: &str, iterations: u64) -> Vec<Value> {
    // A spinning pair crawls on a loaded machine.
    let line =
        format!("{test} {device} --pair --verify --json --wait spin-then-sleep -n {iterations}");
    let results = run(&line).json();
    assert!(!results.is_empty(), "{line}");
    for result in &results {
        let figure =
            |name: &str| result[name].as_f64().unwrap_or_else(|| panic!("{name} in {result}"));
        assert!(line.starts_with(result["test"].as_str().unwrap()), "{result}");
        assert!(device.contains(result["device"].as_str().unwrap()), "{result}");
        assert!(result["format"] == 1 && result["verified"] == true, "{result}");
        let pages = test.split(' ').skip_while(|word| *word != "--pages").nth(1);
        let each = figure("queue_pairs") * pages.map_or(1.0, |pages| pages.parse().unwrap());
        assert_eq!(figure("iterations"), iterations as f64 * each, "{line}");
        if test.contains("-lat") {
            let times = ["t_min_us", "t_typical_us", "p99_us", "t_max_us"].map(figure);
            assert!(times[0] > 0.0 && times.is_sorted(), "{result}");
        } else {
            let bytes = figure("msg_rate_mpps") * 1e6 * figure("size");
            assert!(figure("msg_rate_mpps") > 0.0 && figure("lost") == 0.0, "{result}");
            assert!((figure("bw_mib_s") * 1048576.0 - bytes).abs() <= bytes * 1e-4, "{result}");
        }
    }
    results
}

fn each_verified(devices: &[&str], tests: &[&str], iterations: u64) {
    for device in devices {
        tests.iter().for_each(|test| _ = verified(device, test, iterations));
    }
}

#[test]
fn every_test_verifies_on_the_software_fabrics() {
    each_verified(&SOFTWARE, EVERY_TEST, 150);
}

#[test]
fn every_shape_of_traffic_verifies_on_the_software_fabrics() {
    each_verified(&SOFTWARE, EVERY_SHAPE, 150);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn every_test_verifies_on_soft_roce() {
    each_verified(&SOFT_ROCE, EVERY_TEST, 20);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn every_shape_of_traffic_verifies_on_soft_roce() {
    each_verified(&SOFT_ROCE, EVERY_SHAPE, 20);
}

#[test]
fn both_directions_of_a_multicast_run_verify() {
    each_verified(&["-d shm"], MULTICAST, 150);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn both_directions_of_a_multicast_run_verify_on_soft_roce() {
    each_verified(&SOFT_ROCE, MULTICAST, 20);
}

#[test]
fn a_connection_verifies_at_every_size_up_to_64_mib() {
    assert_eq!(verified("-d shm", "conn-bw -s 0..64M", 3).len(), 28);
}

#[test]
fn the_end_of_one_sizes_queue_pairs_does_not_touch_the_next() {
    assert_eq!(verified("-d net", "send-bw -s 0..256 -q 3", 5).len(), 10);
}

#[test]
fn all_sizes_are_the_powers_of_two_that_fit() {
    for (test, largest) in [("send-bw -a", 23), ("send-lat -a -c UD", 12)] {
        let results = verified("-d shm", test, 3);
        let sizes: Vec<_> = results.iter().map(|result| result["size"].as_u64().unwrap()).collect();
        assert_eq!(sizes, Vec::from_iter((1..=largest).map(|power| 1 << power)));
    }
}

#[test]
fn every_runtime_carries_a_run_asleep_and_spinning() {
    let has_io_uring = run("doctor").stdout.iter().any(|line| line.starts_with("ok     io_uring"));
    for runtime in ["block-on", "futures", "smol", "tokio", "io-uring", "thread", "spin"] {
        if runtime == "io-uring" && !has_io_uring {
            run("send-lat --pair -d shm --runtime io-uring").failed_with("io_uring");
            continue;
        }
        for test in ["send-lat -d shm -e", "read-bw -d net -e", "send-bw -d net"] {
            let results =
                run(&format!("{test} --pair --verify --json -n 20 --runtime {runtime}")).json();
            assert!(results[0]["runtime"] == runtime && results[0]["iterations"] == 20);
        }
    }
}

#[test]
fn a_timed_run_goes_on_past_its_first_legs() {
    for test in ["send-lat", "send-bw", "write-bw"] {
        let results = run(&format!("{test} --pair -d shm -s 64 -D 2 -e --verify --json")).json();
        assert!(results[0]["iterations"].as_u64().unwrap() > 16, "{results:?}");
    }
}
