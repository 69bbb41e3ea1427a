//! What devices, paths and queue pairs count.

use crate::support::*;
use verbline::{connection::PathCounters, info::FabricKind, queue::Rc};

fn traffic(path: &PathCounters) -> [u64; 4] {
    [path.messages_sent, path.bytes_sent, path.messages_received, path.bytes_received]
}

#[test]
fn a_path_counts_its_connections_also_on_siblings_and_after_their_end() {
    skippable(|| {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let _entered = runtime.enter();
        block_on(async {
            let ends = Ends::open();
            assert_eq!(ends.far.counters().paths, []);
            let mut connections = Vec::new();
            for _ in 0..4 {
                let (near, far) = ends.connections().await?;
                transfer(&near, &far, &[10, 100_000]).await?;
                transfer(&far, &near, &[7]).await?;
                connections.push((near, far));
            }
            let (taken, counters) = (connections[0].1.path(), ends.far.counters());
            let [path] = &counters.paths[..] else { panic!("{counters:?}") };
            assert_eq!((path.fabric, &path.device), (taken.fabric, &taken.device));
            assert_eq!((path.connections, path.taken, path.left, path.fallbacks), (4, 4, 0, 0));
            assert_eq!(traffic(path), [4, 28, 8, 400_040]);
            assert!(counters.pool.registered > 0 && counters.poller.receives >= 8, "{counters:?}");

            transfer(&connections[3].1, &connections[3].0, &[2]).await?;
            drop(connections);
            eventually("all have ended", || ends.far.counters().paths[0].connections == 0).await;
            assert_eq!(traffic(&ends.far.counters().paths[0]), [5, 30, 8, 400_040]);
            Ok(())
        })
    });
}

#[test]
fn a_queue_pair_counts_its_requests_its_messages_and_their_bytes() {
    run(async {
        let (near, far) = Ends::open().rings::<Rc>().await?;
        let buffer = async |len| patterned(near.pool(), 0, len).await;
        near.tell(buffer(5).await?).await?;
        near.tell_each(vec![buffer(10).await?, buffer(20).await?]).await?;
        for _ in 0..3 {
            far.recv().await?;
        }
        let (sent, got) = (near.pair.counters(), far.pair.counters());
        assert_eq!((sent.requests, sent.request_bytes, sent.outstanding), (3, 35, 0));
        assert_eq!((sent.doorbells, sent.messages_received), (2, 0));
        assert_eq!(
            (got.requests, got.messages_received, got.bytes_received, got.unread),
            (0, 3, 35, 0)
        );
        Ok(())
    });
}

#[test]
fn a_cards_own_counters_grow_with_its_traffic() {
    run(async {
        let ends = Ends::open();
        let (near, far) = ends.connections().await?;
        if near.path().fabric != FabricKind::Verbs || standin::is_in_use() {
            skip("only a card of the kernel's has counters in sysfs");
        }
        let sum = || -> u64 {
            ends.near.card_counters().iter().flat_map(|card| card.values.values()).sum()
        };
        let before = sum();
        transfer(&near, &far, &[100_000]).await?;
        eventually("the card has counted", || sum() > before).await;
        Ok(())
    });
}
