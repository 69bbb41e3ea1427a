//! The soak command.

mod common;

use common::run;

#[test]
fn a_short_soak_checks_and_cancels_messages_on_every_layer() {
    for device in ["shm", "net"] {
        let ended = run(&format!("soak -d {device} -D 2 --seed 1"));
        let lines = &ended.succeeded().stdout;
        assert!(lines[0].ends_with("seed 1") && lines[lines.len() - 1].starts_with("Passed"));
        assert!(ended.rows().len() >= 12, "{ended:#?}");
        for workload in ["sends:", "windows:", "connections:", "endpoints:"] {
            let line = lines.iter().find(|line| line.starts_with(workload)).expect(workload);
            let counts: Vec<u64> = line.split(' ').filter_map(|word| word.parse().ok()).collect();
            assert!(matches!(counts[..], [(12..), (100..), (1..)]), "{line}");
        }
    }
}

#[test]
fn a_soak_between_two_fabrics_fails_and_names_its_seed() {
    run("soak -d shm --peer-device net --seed 7").failed_with("seed 7 failed: session 0 of sends");
}
