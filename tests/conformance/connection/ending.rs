//! Closing, dropping, and time that passes.

use super::{fill, with_small_pools};
use crate::support::*;
use futures::try_join;
use std::time::Duration;

const SIZES: [usize; 6] = [5, 0, 100_000, 64, 64, 8192];

#[test]
fn closing_delivers_everything_and_then_ends_the_stream() {
    run(async {
        let ends = with_small_pools();
        let (near, far) = ends.connections().await?;
        send_patterns(&near, &SIZES).await?;
        near.close().await?;
        expect_patterns(&far, &SIZES).await?;
        assert!(far.recv().await?.is_none() && far.recv().await?.is_none());
        assert_fails!(far.send_copy(b"late").await, Disconnected);
        far.close().await?;
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn dropping_a_connection_and_its_device_delivers_what_was_queued() {
    run(async {
        let (near, far) = with_small_pools().connections().await?;
        let count = fill(&near, 1000).await?;
        drop(near);
        for serial in 0..count {
            assert_eq!(serial_of(&far.recv().await?.ok_or("too few")?[..8]), serial);
        }
        assert!(far.recv().await?.is_none());
        Ok(())
    });
}

#[test]
fn the_other_direction_goes_on_after_a_shutdown() {
    run(async {
        let (near, far) = with_small_pools().connections().await?;
        near.shutdown().await?;
        assert_fails!(near.send_copy(b"late").await, Closed);
        assert!(far.recv().await?.is_none());
        transfer(&far, &near, &mixed_sizes(1, 300, 200_000)).await?;
        far.close().await?;
        assert!(near.recv().await?.is_none());
        Ok(())
    });
}

#[test]
fn a_reader_that_leaves_fails_the_sender_that_waits_for_it() {
    run(async {
        for len in [1000, 1 << 20] {
            let ends = with_small_pools();
            let (near, far) = ends.connections().await?;
            fill(&near, len).await?;
            let (far_sender, far_receiver) = far.split();
            drop(far_receiver);
            assert_fails!(near.flush().await, Disconnected);
            assert_fails!(near.send_copy(b"more").await, Disconnected);
            far_sender.send_copy(b"still here").await?;
            assert_eq!(near.recv().await?.ok_or("no message")?, b"still here");
            drop((near, far_sender));
            ends.all_buffers_return().await;
        }
        Ok(())
    });
}

#[test]
fn two_ends_that_close_with_unread_messages_do_not_wait_for_each_other() {
    run(async {
        let ends = with_small_pools();
        let (near, far) = ends.connections().await?;
        // One end's queue may drain while the other's fills.
        while try_join!(fill(&near, 1 << 20), fill(&far, 64))? != (0, 0) {}
        let (first, second) = futures::join!(near.close(), far.close());
        assert_fails!(first, Disconnected);
        assert_fails!(second, Disconnected);
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn an_idle_connection_outlives_its_peer_timeout_and_gets_its_credits_again() {
    run(async {
        let timeout = Duration::from_secs(2);
        let (near, far) =
            with_small_pools().connections_with(|settings| settings.peer_timeout(timeout)).await?;
        transfer(&near, &far, &[5000; 200]).await?;
        let before = near.counters().requests;
        pause(2500).await;
        // On shm it only gives its credits back, as the kernel tells of a peer's death.
        let heartbeats = if near.path().fabric == verbline::info::FabricKind::Shm { 0 } else { 2 };
        eventually("requests were sent", || near.counters().requests > before + heartbeats).await;
        transfer(&near, &far, &[5000; 200]).await
    });
}

#[test]
fn a_flush_fails_for_a_message_that_crossed_the_peers_notice_that_it_reads_no_more() {
    run(async {
        let ends = Ends::with(|builder| builder.wait(verbline::Wait::Sleep));
        let (near, far) = ends.connections().await?;
        transfer(&near, &far, &[8]).await?;
        let (_sender, receiver) = far.split();
        drop(receiver);
        let sent = async {
            near.send_copy(b"too late").await?;
            // The transport may succeed before the notice is polled, but the notice then counts.
            _ = near.flush().await;
            while near.send_copy(b"").await.is_ok() {
                pause(1).await;
            }
            near.flush().await
        };
        assert_fails!(sent.await, Disconnected);
        Ok(())
    });
}

#[test]
fn a_sinks_flush_covers_what_was_sent_since_one_was_cancelled() {
    run(async {
        let (near, far) = Ends::open().connections().await?;
        let (mut sender, _receiver) = near.split();
        // Nothing so large is fetched before its reader asks.
        let large = vec![7; 5 << 20];
        sender.send_copy(&large).await?;
        assert!(poll_once(&mut futures::SinkExt::flush(&mut sender)).is_pending());
        far.recv().await?;
        sender.flush().await?;
        sender.send_copy(&large).await?;
        assert!(poll_once(&mut futures::SinkExt::flush(&mut sender)).is_pending());
        Ok(far.recv().await.map(drop)?)
    });
}
