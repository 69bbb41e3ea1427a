//! Connections where nothing is retried, a completion vouches for nothing, or nothing times out.

use crate::{
    rig::*,
    standin,
    support::{self, expect_patterns, mixed_sizes, pause, send_patterns, transfer},
};
use futures::{future::try_join_all, try_join};
use std::{pin::pin, time::Duration};
use verbline::{
    Device, Result,
    info::FabricKind::{Net, Verbs},
};

const IWARP: &[&str] = &["irdma", "erdma", "chelsio", "siw"];

#[test]
fn more_connections_than_the_pool_has_frames_for_all_finish() {
    standin::on(&["chelsio"], || {
        let open = |card| {
            let builder = Device::builder().name(format!("standin{card}")).address(address(card));
            builder.pool_limit(1 << 20).open().unwrap()
        };
        let (a, b) = (open(0), open(1));
        support::block_on(async {
            let mut pairs = Vec::new();
            for _ in 0..40 {
                pairs.push(connection(&a, &b).await.unwrap());
            }
            let sizes = mixed_sizes(3, 40, 20_000);
            let both_ways = pairs
                .iter()
                .flat_map(|[near, far]| [transfer(near, far, &sizes), transfer(far, near, &sizes)]);
            try_join_all(both_ways).await.unwrap();
        });
        assert_eq!(standin::overruns(), 0);
    });
}

#[test]
fn frames_that_use_no_credit_wait_for_a_peer_that_does_not_poll() {
    standin::on(&["siw"], || {
        let open = |card| Device::builder().name(format!("standin{card}")).address(address(card));
        let (a, b) = (open(0).hosted().open().unwrap(), open(1).open().unwrap());
        let settings = |device: &Device| device.connection().peer_timeout(Duration::from_secs(2));
        let (near, far) = a.poller().block_on(async {
            let listener = settings(&b).listen((address(1), 0)).await.unwrap();
            let dialler = settings(&a).receive_depth(1);
            let ends =
                try_join!(dialler.connect(listener.local_addr()), listener.accept()).unwrap();
            ends.0.send_batch(&mut vec![(); 200]).await.unwrap();
            ends.0.flush().await.unwrap();
            ends
        });
        // A slow reader says at each tick that it is still reading.
        support::block_on(async {
            for _ in 0..60 {
                far.recv().await.unwrap();
                pause(60).await;
            }
        });
        assert_eq!(standin::overruns(), 0);
        let reply = async { try_join!(far.send_copy(b"still here"), near.recv()) };
        assert_eq!(&a.poller().block_on(reply).unwrap().1.unwrap()[..], b"still here");
    });
}

#[test]
fn flush_and_shutdown_wait_until_the_peer_has_the_messages() {
    on(IWARP, async |a, b| {
        let [near, far] = connection(a, b).await?;
        standin::cut(1, true);
        near.send(message(a, 1)?).await?;
        let (mut flush, mut shutdown) = (pin!(near.flush()), pin!(near.shutdown()));
        for _ in 0..2 {
            assert!(support::poll_once(&mut flush).is_pending());
            assert!(support::poll_once(&mut shutdown).is_pending());
            pause(30).await;
        }
        standin::cut(1, false);
        try_join!(flush, shutdown)?;
        assert_eq!(far.recv().await?.unwrap()[..], [1; LONG]);
        assert!(far.recv().await?.is_none());
        Ok(())
    });
}

#[test]
fn a_connection_leaves_a_silent_card_that_never_times_out_and_loses_nothing() {
    standin::on(&["siw", "irdma-roce"], || {
        let open = |card| Device::builder().address(address(card)).open().unwrap();
        let (a, b) = (open(1), open(1));
        let run = async {
            let settings = |device: &Device| {
                device.connection().fabrics([Verbs, Net]).peer_timeout(Duration::from_secs(2))
            };
            let (listener, dialler) = (settings(&b).listen((address(1), 0)).await?, settings(&a));
            let (near, far) = try_join!(dialler.connect(listener.local_addr()), listener.accept())?;
            assert_eq!(near.path().fabric, Verbs);
            (0..2).for_each(|card| standin::cut(card, true));
            let (sizes, start) = (mixed_sizes(5, 30, 50_000), std::time::Instant::now());
            try_join!(send_patterns(&near, &sizes), expect_patterns(&far, &sizes)).unwrap();
            assert_eq!((near.path().fabric, start.elapsed().as_secs() < 4), (Net, true));
            Result::<()>::Ok(())
        };
        support::block_on(run).unwrap();
    });
}

#[test]
fn closing_a_queue_pair_waits_until_the_peer_has_its_sends() {
    on(IWARP, async |a, b| {
        let (near, far) = support::link(with_ring(a).build()?, with_ring(b).build()?).await?;
        standin::cut(1, true);
        near.send(message(a, 1)?).await?;
        let mut close = pin!(near.close());
        for _ in 0..2 {
            assert!(support::poll_once(&mut close).is_pending());
            pause(30).await;
        }
        standin::cut(1, false);
        close.await?;
        assert_eq!(far.recv().await?[..], [1; LONG]);
        Ok(())
    });
}
