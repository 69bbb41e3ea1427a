//! The selftest command.

mod common;

use common::{Ended, run, start};

/// How many features have this verdict.
fn count(ended: &Ended, verdict: &str) -> usize {
    ended.stdout.iter().filter(|line| line.starts_with(verdict)).count()
}

#[test]
fn a_software_fabric_passes_all_but_the_subnet_administrator() {
    for device in ["shm", "net"] {
        let ended = run(&format!("selftest -d {device} -D 0.3"));
        assert_eq!(
            [count(ended.succeeded(), "pass"), count(&ended, "skip")],
            [12, 1],
            "{ended:#?}"
        );
    }
}

#[test]
fn two_hosts_each_print_the_report() {
    let server = start("selftest --serve -p 0 -d net -D 0.1");
    let waiting = server.await_line("Waiting on port");
    let port = waiting.rsplit(' ').next().unwrap();
    let client = run(&format!("selftest 127.0.0.1 -p {port} -d net"));
    assert_eq!(
        [count(client.succeeded(), "pass"), count(server.end().succeeded(), "pass")],
        [12; 2]
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn soft_roce_passes_all_but_the_subnet_administrator() {
    let ended = run("selftest -d rxe0 --peer-device rxe1 -D 0.1");
    assert_eq!(count(ended.succeeded(), "pass"), 12, "{ended:#?}");
}
