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
        try_join!(fill(&near, 1 << 20), fill(&far, 64))?;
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
        eventually("heartbeats were sent", || near.counters().requests > before + 2).await;
        transfer(&near, &far, &[5000; 200]).await
    });
}
