//! Registered memory buys speed, not progress, and one peer cannot stall another.

use super::*;
use crate::pool::hoard;
use futures::{TryStreamExt, try_join};

const POOL: usize = 1 << 20;

fn with_tiny_pools() -> Outcome<Pair> {
    Pair::on(Ends::with(|builder| builder.pool_limit(POOL)), |builder| builder)
}

async fn send_copies(from: &Endpoint, to: Peer, sizes: &[usize]) -> Outcome {
    for (serial, &len) in sizes.iter().enumerate() {
        from.send_copy(to, 0, &pattern(serial as u64, len)).await?;
    }
    Ok(())
}

async fn expect_all(endpoint: &Endpoint, sizes: &[usize]) -> Outcome {
    let mut messages = endpoint.messages(0);
    for (serial, &len) in sizes.iter().enumerate() {
        let message = messages.try_next().await?.ok_or("too few")?;
        assert!(*message == pattern(serial as u64, len), "message {serial} of {len} bytes");
    }
    Ok(())
}

impl Pair {
    async fn send_both_ways(&self, sizes: &[usize]) -> Outcome {
        let there = send_copies(&self.near, self.to_far, sizes);
        try_join(there, send_copies(&self.far, self.to_near, sizes)).await.map(drop)
    }

    async fn expect_at_both_ends(&self, sizes: &[usize]) -> Outcome {
        try_join(expect_all(&self.near, sizes), expect_all(&self.far, sizes)).await.map(drop)
    }
}

#[test]
fn messages_larger_than_the_pool_arrive_among_others_and_are_counted() {
    run(async {
        let pair = with_tiny_pools()?;
        let mut sizes = mixed_sizes(5, scaled(200), POOL / 2);
        sizes.iter_mut().skip(3).step_by(70).for_each(|size| *size = 2 * POOL + 1);
        try_join!(pair.send_both_ways(&sizes), pair.expect_at_both_ends(&sizes))?;
        assert!(pair.ends.far.pool().usage().overflows > 0);
        pair.finish().await
    });
}

#[test]
fn with_memory_to_spare_nothing_leaves_the_pool() {
    run(async {
        let pair = Pair::on(Ends::with(|builder| builder.pool_limit(6 << 20)), |builder| builder)?;
        for len in [0, 64, 5000, LARGE, 1 << 20] {
            pair.send(1, len).await?;
            pause(30).await;
            pair.expect(1, len).await?;
            pair.flush().await?;
        }
        let Ends { near, far } = &pair.ends;
        assert_eq!([near, far].map(|end| end.pool().usage().overflows), [0, 0]);
        Ok(())
    });
}

#[test]
fn a_program_that_holds_its_whole_pool_still_sends_receives_and_keeps_messages() {
    run(async {
        let pair = with_tiny_pools()?;
        let mut held = vec![hoard(&pair.ends.near), hoard(&pair.ends.far)];
        let sizes = mixed_sizes(6, scaled(300), 200_000);
        try_join!(pair.send_both_ways(&sizes), pair.expect_at_both_ends(&sizes))?;
        // It also takes each buffer that the endpoint lets go of.
        let mut kept = Vec::new();
        for _ in 0..100 {
            pair.send(1, 8).await?;
            kept.push(pair.far.recv(1).await?);
            held.extend([hoard(&pair.ends.near), hoard(&pair.ends.far)]);
        }
        pair.stream(&[5000, LARGE]).await
    });
}

#[test]
fn endpoints_are_built_however_little_of_the_pool_is_left() {
    run(async {
        let ends = Ends::with(|builder| builder.pool_limit(POOL));
        let build = |_| ends.near.endpoint().build();
        let _others = (0..6).map(build).collect::<Result<Vec<_>, _>>()?;
        let _held = [hoard(&ends.near), hoard(&ends.far)];
        Pair::on(ends, |builder| builder)?.stream(&mixed_sizes(8, scaled(100), 200_000)).await
    });
}

#[test]
fn a_program_may_keep_more_messages_than_its_pool_holds_and_send_them_on() {
    run(async {
        let pair = with_tiny_pools()?;
        let sizes = [vec![3000; 400], mixed_sizes(7, scaled(300), 300_000)].concat();
        let keep = async {
            let mut kept = Vec::new();
            while kept.len() < sizes.len() {
                pair.far.recv_batch(0, &mut kept, 64).await?;
            }
            drop(pair.ends.far.pool().alloc(POOL / 2).await?);
            Ok(pair.far.send_batch(pair.to_near, 0, &mut kept).await?)
        };
        let there = send_copies(&pair.near, pair.to_far, &sizes);
        try_join!(there, keep, expect_all(&pair.near, &sizes))?;
        pair.finish().await
    });
}

#[test]
fn a_message_in_ordinary_memory_can_be_sent_on_and_received_into() {
    run(async {
        let pair = with_tiny_pools()?;
        let (client, server) = pair.ends.connections().await?;
        let bytes = pattern(1, POOL + 1);
        let (_, message) = try_join!(server.send_copy(&bytes), client.recv())?;
        pair.near.send(pair.to_far, 1, message.ok_or("too few")?).await?;
        let mut message = pair.far.recv(1).await?;
        assert!(*message == bytes);
        for len in [LARGE, 8] {
            pair.send(2, len).await?;
            message = pair.far.recv_into(2, message.into_buffers()).await?;
            assert!(*message == pattern(2, len));
        }
        Ok(())
    });
}

#[test]
fn two_ends_may_each_send_as_much_as_a_socket_holds_before_they_read() {
    run(async {
        for sizes in [vec![3000; 400], vec![40 << 10; 40], vec![POOL; 3], vec![300; 4000]] {
            let pair = with_tiny_pools()?;
            pair.send_both_ways(&sizes).await?;
            pair.expect_at_both_ends(&sizes).await?;
        }
        Ok(())
    });
}

#[test]
fn sends_to_a_peer_that_takes_nothing_come_to_wait() {
    run(async {
        for (len, most) in [(POOL / 2, 4 * POOL), (30 << 10, POOL)] {
            let (pair, stoppable) = (with_tiny_pools()?, stoppable_device()?);
            let stopped = stoppable.endpoint().build()?;
            let (to_stopped, sizes) = (pair.near.peer(stopped.address())?, vec![len; 100]);
            let mut sending = Box::pin(send_copies(&pair.near, to_stopped, &sizes));
            let queued = || pair.near.counters().messages_sent as usize * len;
            while queued() < most {
                assert!(poll_once(&mut sending).is_pending());
                pause(5).await;
            }
            pause(50).await;
            assert!(poll_once(&mut sending).is_pending() && queued() < most + len);
            pair.near.forget(to_stopped);
        }
        Ok(())
    });
}

#[test]
fn stopped_peers_leave_the_pool_to_a_healthy_one_and_later_get_their_messages() {
    run(async {
        let (pair, stoppable) = (with_tiny_pools()?, stoppable_device()?);
        let pool = pair.ends.near.pool();
        let mut stopped = Vec::new();
        for sizes in [[POOL / 4, 8], [30_000; 2], [POOL / 2, 3000]].repeat(3) {
            let endpoint = stoppable.endpoint().receive_depth(16).build()?;
            let peer = pair.near.peer(endpoint.address())?;
            turning(&stoppable, pair.near.ping(peer)).await?;
            for (serial, len) in sizes.into_iter().enumerate() {
                pair.near.send(peer, 0, patterned(pool, serial as u64, len).await?).await?;
            }
            stopped.push((endpoint, sizes));
        }
        eventually("half of the pool is free", || pool.usage().in_use <= POOL / 2).await;
        for _ in 0..4 {
            pair.near.send(pair.to_far, 1, patterned(pool, 1, POOL / 2).await?).await?;
            pair.expect(1, POOL / 2).await?;
        }
        for (endpoint, sizes) in &stopped {
            turning(&stoppable, expect_all(endpoint, sizes)).await?;
        }
        Ok(())
    });
}

#[test]
fn sends_that_wait_for_a_peer_that_does_not_receive_leave_the_pool() {
    run(async {
        for len in [20_000, LARGE] {
            let ends = Ends::with(|builder| builder.pool_limit(POOL));
            let pair = Pair::on(ends, |builder| builder.unexpected_limit(0))?;
            let (pool, count) = (pair.ends.near.pool(), 7 * POOL / len);
            let allocated = std::cell::Cell::new(0);
            let send = async |_| {
                let message = patterned(pool, 1, len).await?;
                allocated.set(allocated.get() + 1);
                Outcome::Ok(pair.near.send(pair.to_far, 1, message).await?)
            };
            let receive = async {
                eventually("each send has its buffer", || allocated.get() == count).await;
                for _ in 0..count {
                    pair.expect(1, len).await?;
                }
                Ok(())
            };
            try_join(futures::future::try_join_all((0..count).map(send)), receive).await?;
        }
        Ok(())
    });
}
