//! Runs on a link that drops packets. A program of its own, as that would disturb other tests.

mod common;

use common::{Running, run};

const PAIR: &str = "--pair -d rxe0 --server-device rxe1 --wait spin-then-sleep --json";

/// Drops packets on their way from `rxe0` to `rxe1` while it lives.
struct Loss;

impl Loss {
    fn of(percent: u8) -> Self {
        assert!(std::env::var_os("SOFTROCE_VM").is_some(), "only the VM's network may be broken");
        let arguments = format!("qdisc replace dev veth0 root netem loss {percent}%");
        Running::start("tc", &arguments).end().succeeded();
        Self
    }
}

impl Drop for Loss {
    fn drop(&mut self) {
        Running::start("tc", "qdisc del dev veth0 root").end();
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn loss_is_reported_and_nothing_hangs() {
    // The ends find each other's link addresses while nothing is lost.
    run(&format!("send-lat {PAIR} -c UD -n 2")).succeeded();
    let _loss = Loss::of(20);
    let result = &run(&format!("send-bw {PAIR} -c UD -s 64 -n 300 --warm-up 0")).json()[0];
    assert!((1..300).contains(&result["lost"].as_u64().unwrap()), "{result}");
    assert_eq!(result["iterations"], 300);
    let verified = common::start(&format!("send-bw {PAIR} -c UC -s 64 --verify"));
    run(&format!("send-lat {PAIR} -c UD")).failed_with("was lost");
    verified.end().failed_with("--verify: ");
}
