//! Credits, fairness and memory.

use super::{fill, with_small_pools};
use crate::support::*;
use futures::{future::try_join_all, try_join};

#[test]
fn a_reader_that_does_not_read_stops_its_sender_and_no_other() {
    run(async {
        let ends = with_small_pools();
        let mut stalled = Vec::new();
        for len in [64, 5000, 300_000] {
            let (near, far) = ends.connections().await?;
            let count = fill(&near, len).await?;
            assert!(near.counters().credit_waits > 0 || len > 8192);
            assert!(far.counters().pool_bytes <= 5 << 20);
            stalled.push((near, far, count));
        }
        let (near, far) = ends.connections().await?;
        transfer(&near, &far, &mixed_sizes(1, scaled(1000), 200_000)).await?;
        for (_, far, count) in &stalled {
            for serial in 0..*count {
                assert_eq!(serial_of(&far.recv().await?.ok_or("too few")?[..8]), serial);
            }
        }
        Ok(())
    });
}

#[test]
fn both_directions_saturated_at_the_smallest_depth_make_progress() {
    run(async {
        let ends = Ends::with(|builder| builder.pool_limit(1 << 20));
        let (near, far) = ends.connections_with(|settings| settings.receive_depth(1)).await?;
        let sizes = mixed_sizes(2, scaled(3000), 20_000);
        try_join!(transfer(&near, &far, &sizes), transfer(&far, &near, &sizes)).map(drop)
    });
}

#[test]
fn half_of_a_small_pool_can_be_allocated_and_sent_after_any_mix_of_other_sizes() {
    run(async {
        for limit in [1 << 20, 2 << 20] {
            let ends = Ends::with(|builder| builder.pool_limit(limit));
            let (near, far) = ends.connections().await?;
            let mut sizes = mixed_sizes(3, scaled(200), limit / 2);
            sizes.iter_mut().skip(15).step_by(40).for_each(|size| *size = limit / 2);
            transfer(&near, &far, &sizes).await?;
            transfer(&far, &near, &sizes).await?;
        }
        Ok(())
    });
}

#[test]
fn slices_that_are_kept_do_not_use_up_the_pool() {
    run(async {
        let ends = Ends::with(|builder| builder.pool_limit(1 << 20));
        let (near, far) = ends.connections().await?;
        // Each comes in a frame of its own, and the pool has room for 128 frames.
        let mut kept = Vec::new();
        for serial in 0..600 {
            near.send_batch(&mut numbered_batch(ends.near.pool(), serial..serial + 2).await?)
                .await?;
            kept.push(far.recv().await?.ok_or("too few")?);
            far.recv().await?;
        }
        assert!(kept.iter().map(|message| serial_of(message)).eq(0..600));
        Ok(())
    });
}

#[test]
fn traffic_resumes_when_a_spent_pool_has_memory_again() {
    run(async {
        let ends = Ends::with(|builder| builder.pool_limit(1 << 20));
        let (near, far) = ends.connections().await?;
        let hoard: Vec<_> = std::iter::from_fn(|| ends.far.pool().try_alloc(8192).ok()).collect();
        let sizes = mixed_sizes(3, 300, 100_000);
        let release = async {
            pause(100).await;
            drop(hoard);
            Ok(())
        };
        try_join!(transfer(&near, &far, &sizes), release).map(drop)
    });
}

#[test]
fn a_sender_whose_messages_fill_its_pool_still_sends_them() {
    run(async {
        let ends = Ends::with(|builder| builder.pool_limit(1 << 20));
        let (near, far) = ends.connections().await?;
        let mut batch = Vec::new();
        for len in [100_000, 16_384, 64] {
            batch.extend(std::iter::from_fn(|| ends.near.pool().try_alloc(len).ok()));
        }
        batch.iter_mut().for_each(|buffer| buffer.resize(buffer.capacity(), 7));
        let lengths: Vec<_> = batch.iter().map(|buffer| buffer.len()).collect();
        let receive = async {
            for &len in &lengths {
                assert_eq!(far.recv().await?.map(|message| message.len()), Some(len));
            }
            Ok(())
        };
        try_join!(near.send_batch(&mut batch), receive)?;
        Ok(())
    });
}

#[test]
fn a_busy_connection_starves_no_other() {
    run(async {
        let ends = with_small_pools();
        let ((busy_near, busy_far), (near, far)) =
            (ends.connections().await?, ends.connections().await?);
        let flood = async {
            loop {
                transfer(&busy_near, &busy_far, &[64; 5000]).await?;
            }
        };
        let rounds = async {
            for _ in 0..20 {
                transfer(&near, &far, &[8, 50_000]).await?;
                transfer(&far, &near, &[8]).await?;
            }
            Ok(())
        };
        smol::future::or(flood, rounds).await
    });
}

#[test]
fn more_connections_than_the_pool_has_frames_for_all_make_progress() {
    run(async {
        let ends = Ends::with(|builder| builder.pool_limit(2 << 20));
        ends.require("shared receive queues", |has| has.shared_receive_queues);
        let listener = ends.far.listen(ends.listen_address()).await?;
        let mut pairs = Vec::new();
        for _ in 0..100 {
            pairs.push(try_join!(ends.near.connect(listener.local_addr()), listener.accept())?);
        }
        let sizes = mixed_sizes(4, 20, 3000);
        try_join_all(pairs.iter().map(|(near, far)| transfer(near, far, &sizes))).await?;
        drop(pairs);
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn the_steady_path_makes_no_heap_allocation() {
    run(async {
        let ends = crate::allocations::ends_on_this_thread()?;
        ends.require("RC", |has| has.reliable_connected);
        let listener = ends.far.listen("127.0.0.1:0").await?;
        let (near, far) = try_join!(ends.near.connect(listener.local_addr()), listener.accept())?;
        let payload = patterned(ends.near.pool(), 1, 20_000).await?.freeze();
        let (mut batch, mut messages) = (Vec::new(), Vec::new());
        let round = async || {
            near.send(payload.slice(..100)).await?;
            near.send(payload.clone()).await?;
            batch.extend((0..50).map(|_| payload.slice(..64)));
            near.send_batch(&mut batch).await?;
            while messages.len() < 52 {
                far.recv_batch(&mut messages, 64).await?;
            }
            ends.far.pool().free_batch(&mut messages);
            Ok(())
        };
        crate::allocations::expect_no_allocation(&ends, round).await
    });
}
