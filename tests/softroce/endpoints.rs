//! Endpoints on a cable that loses, repeats and reorders packets.

use crate::machine::{impair, new_impairable_cable, run};
use crate::support::pattern;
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
