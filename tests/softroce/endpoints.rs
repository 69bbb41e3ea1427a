//! Endpoints on a cable that loses, repeats and reorders packets, or falls.

use crate::machine::{execute, impair, new_cable, new_impairable_cable, run};
use crate::support::{assert_fails, pattern};
use futures::future::try_join;

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn tagged_messages_survive_loss_duplication_and_reordering() {
    run(async {
        let cable = new_impairable_cable(20).await?;
        let [near, far] = [0, 1].map(|side| cable[side].device.endpoint().build());
        let (near, far) = (near?, far?);
        let peer = near.peer(far.address())?;
        near.ping(peer).await?;
        impair(&cable, "delay 1ms loss 5% duplicate 5% reorder 25%").await;
        let mut lengths = [0, 64, 64, 700, 64, 9000, 3].repeat(60);
        lengths.insert(200, 40_000);
        let sending = async {
            for (serial, &len) in lengths.iter().enumerate() {
                near.send_copy(peer, 0, &pattern(serial as u64, len)).await?;
            }
            near.close().await
        };
        let receiving = async {
            for (serial, &len) in lengths.iter().enumerate() {
                assert!(*far.recv(0).await? == pattern(serial as u64, len), "message {serial}");
            }
            Ok(())
        };
        try_join(sending, receiving).await?;
        assert!(near.counters().packets_resent > 0 && far.counters().repeated_packets > 0);
        Ok(())
    });
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/test"]
fn a_fallen_port_ends_an_endpoints_work_with_the_cause() {
    run(async {
        let [near_end, far_end] = new_cable(21).await?;
        let (near, far) = (near_end.device.endpoint().build()?, far_end.device.endpoint().build()?);
        let (peer, receive) = (near.peer(far.address())?, near.recv(0));
        near.ping(peer).await?;
        near.send_copy(peer, 0, &pattern(0, 100_000)).await?;
        execute(&format!("ip link set {} down", near_end.interface)).await;
        assert_fails!(receive.await, PortDown, "went down");
        assert_fails!(near.flush(peer).await, PortDown);
        assert_fails!(near.send(peer, 0, ()).await, PortDown);
        Ok(())
    });
}
