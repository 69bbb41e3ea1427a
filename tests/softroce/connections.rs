//! Connections over a cable that loses packets or is cut.

use crate::{
    machine::{End, impair, new_cable, new_impairable_cable, run},
    support::{Outcome, assert_fails, mixed_sizes, pause, transfer},
};
use futures::try_join;
use std::time::{Duration, Instant};
use verbline::Connection;

async fn connect([near, far]: &[End; 2], timeout: Duration) -> Outcome<(Connection, Connection)> {
    let listener = far.device.connection().peer_timeout(timeout).listen((far.ip, 0)).await?;
    let dialler = near.device.connection().peer_timeout(timeout);
    Ok(try_join!(dialler.connect(listener.local_addr()), listener.accept())?)
}

fn counter(end: &End, name: &str) -> Outcome<u64> {
    let path = format!("/sys/class/infiniband/{}/ports/1/hw_counters/{name}", end.device.name());
    Ok(std::fs::read_to_string(path)?.trim().parse()?)
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_connection_delivers_everything_under_one_percent_loss() {
    run(async {
        let cable = new_impairable_cable(40).await?;
        let (near, far) = connect(&cable, Duration::from_secs(4)).await?;
        impair(&cable, "loss 1%").await;
        let sizes = [mixed_sizes(1, 300, 100_000), vec![2 << 20]].concat();
        try_join!(transfer(&near, &far, &sizes), transfer(&far, &near, &sizes))?;
        try_join!(near.close(), far.close())?;
        assert!(counter(&cable[0], "rcvd_seq_err")? > 0, "no packet was lost");
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_slow_reader_never_causes_a_receiver_not_ready() {
    run(async {
        let cable = new_cable(41).await?;
        let (near, far) = connect(&cable, Duration::from_secs(10)).await?;
        let sizes = [vec![3000; 300], mixed_sizes(2, 200, 50_000)].concat();
        let read_late = async {
            pause(1000).await;
            crate::support::expect_patterns(&far, &sizes).await
        };
        try_join!(crate::support::send_patterns(&near, &sizes), read_late)?;
        assert!(near.counters().credit_waits > 0);
        assert_eq!(counter(&cable[0], "rcvd_rnr_err")?, 0);
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_short_cut_heals_and_a_lasting_one_fails_an_idle_connection_at_both_ends() {
    run(async {
        let cable = new_impairable_cable(42).await?;
        let (patient, hasty) = (Duration::from_secs(60), Duration::from_secs(2));
        let ((near, far), (idle_near, idle_far)) =
            (connect(&cable, patient).await?, connect(&cable, hasty).await?);
        impair(&cable, "loss 100%").await;
        let cut = Instant::now();
        near.send_copy(b"across the cut").await?;
        let (first, second) = futures::join!(idle_near.recv(), idle_far.recv());
        println!("the cut was noticed after {:?}", cut.elapsed());
        assert_fails!(first, PeerLost);
        assert_fails!(second, PeerLost);
        assert_fails!(idle_near.send_copy(b"more").await, PeerLost);
        impair(&cable, "loss 0%").await;
        assert_eq!(far.recv().await?.ok_or("no message")?, b"across the cut");
        Ok(())
    });
}
