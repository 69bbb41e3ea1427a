use super::*;

fn has_channels(pair: &Pair) -> bool {
    let has = pair.ends.near.capabilities();
    has.reliable_connected && has.connect_by_address
}

#[test]
fn a_large_message_stays_with_its_sender_until_it_is_received() {
    run(async {
        let pair = Pair::open()?;
        pair.send(1, LARGE).await?;
        pair.send(2, 8).await?;
        pair.expect(2, 8).await?;
        let mut flush = Box::pin(pair.flush());
        assert!(poll_once(&mut flush).is_pending());
        assert!(pair.far.counters().unexpected_bytes < 1000);
        // The receive does its work without being polled.
        let receive = pair.far.recv(1);
        flush.await?;
        assert!(*receive.await? == pattern(1, LARGE));
        let (counters, direct) = (pair.far.counters(), u64::from(has_channels(&pair)));
        assert_eq!((counters.large_direct, counters.large_in_pieces), (direct, 1 - direct));
        pair.finish().await
    });
}

#[test]
fn without_data_queue_pairs_on_either_end_it_goes_in_pieces() {
    run(async {
        for (near, far) in [(0, 4), (4, 0)] {
            let ends = Ends::open();
            let near = ends.near.endpoint().data_queue_pairs(near).build()?;
            let far = ends.far.endpoint().data_queue_pairs(far).build()?;
            near.send_copy(near.peer(far.address())?, 1, &pattern(1, LARGE)).await?;
            assert!(*far.recv(1).await? == pattern(1, LARGE));
            assert_eq!(far.counters().large_in_pieces, 1);
        }
        Ok(())
    });
}

#[test]
fn a_cancelled_receive_passes_on_a_large_message_whole() {
    run(async {
        let pair = Pair::open()?;
        let pool = pair.ends.far.pool();
        for (round, capacity) in
            [10, LARGE / 2, LARGE, LARGE].into_iter().cycle().take(8).enumerate()
        {
            let landed = || pair.far.counters().large_direct + pair.far.counters().large_in_pieces;
            let before = landed();
            let buffers = (pool.alloc(capacity / 2).await?, pool.alloc(capacity / 2).await?);
            let receive = pair.far.recv_into(1, buffers);
            pair.send(1, LARGE).await?;
            if round < 4 {
                eventually("it has landed", || landed() > before).await;
            } else {
                eventually("it is announced", || {
                    pair.far.counters().messages_received > round as u64
                })
                .await;
            }
            drop(receive);
            if round % 4 == 3 {
                assert!(
                    *pair.far.recv_into(1, pool.alloc(LARGE).await?).await? == pattern(1, LARGE)
                );
            } else {
                pair.expect(1, LARGE).await?;
            }
        }
        pair.flush().await?;
        pair.finish().await
    });
}

#[test]
fn a_large_message_that_a_cancelled_receive_leaves_does_not_fill_the_queue() {
    run(async {
        let pair = Pair::open()?;
        let receive = pair.far.recv(1);
        pair.send(1, LARGE).await?;
        pair.flush().await?;
        drop(receive);
        assert!(pair.far.counters().unexpected_bytes < 1000);
        pair.expect(1, LARGE).await
    });
}

#[test]
fn waiting_messages_are_received_in_any_order_from_a_spent_pool() {
    run(async {
        const LEN: usize = 30 << 10;
        let pair = Pair::on(Ends::with(|builder| builder.pool_limit(2 << 20)), |builder| builder)?;
        // The first eight fill their share of the pool, and the rest go into ordinary memory.
        for tag in 0..14 {
            pair.send(tag, LEN).await?;
        }
        pair.flush().await?;
        let _rest = crate::pool::exhaust(pair.ends.far.pool(), LEN);
        let last = futures::future::try_join_all((10..14).map(|tag| pair.far.recv(tag))).await?;
        assert!(last.iter().zip(10..).all(|(message, tag)| **message == pattern(tag, LEN)));
        for tag in 0..10 {
            pair.expect(tag, LEN).await?;
        }
        Ok(())
    });
}

#[test]
fn a_receive_into_takes_the_start_of_a_message_above_the_pool() {
    run(async {
        let ends = Ends { near: open_device(), far: far_builder().pool_limit(1 << 20).open()? };
        let pair = Pair::on(ends, |builder| builder)?;
        pair.send(1, 1 << 20).await?;
        let start = pair.far.recv_into(1, pair.ends.far.pool().alloc(100).await?).await?;
        assert!(start.is_truncated() && *start == pattern(1, 100));
        pair.flush().await
    });
}

#[test]
fn a_sender_that_gives_up_fails_the_named_receive_of_its_large_message_and_no_other() {
    run(async {
        let (stoppable, device) = (stoppable_device()?, open_device());
        let (dying, living) = (stoppable.endpoint().build()?, device.endpoint().build()?);
        let receiver = device.endpoint().build()?;
        let (to_receiver, to_dying) =
            (dying.peer(receiver.address())?, receiver.peer(dying.address())?);
        turning(&stoppable, async {
            for tag in [1, 2, 3] {
                dying.send_copy(to_receiver, tag, &pattern(0, LARGE)).await?;
            }
            eventually("all are announced", || receiver.counters().messages_received == 3).await;
            Outcome::Ok(())
        })
        .await?;
        let buffer = device.pool().alloc(LARGE).await?;
        let named = receiver.recv_into(verbline::endpoint::Filter::tag(1).source(to_dying), buffer);
        let any = receiver.recv(2);
        turning(&stoppable, async { dying.forget(to_receiver) }).await;
        let failed = turning(&stoppable, named).await;
        assert_eq!(assert_fails!(failed, PeerLost).into_buffers().capacity(), LARGE);
        living.send_copy(living.peer(receiver.address())?, 2, b"alive").await?;
        assert_eq!(*any.await?, b"alive");
        assert_eq!(receiver.counters().unexpected_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_stopped_sender_that_holds_the_only_data_queue_pair_does_not_hold_up_another() {
    run(async {
        let (stoppable, pair) =
            (stoppable_device()?, Pair::with(|builder| builder.data_queue_pairs(1))?);
        let stopped = stoppable.endpoint().build()?;
        stopped.send_copy(stopped.peer(pair.far.address())?, 1, &pattern(1, LARGE)).await?;
        let announced =
            eventually("it is announced", || pair.far.counters().messages_received == 1);
        turning(&stoppable, announced).await;
        let held_up = pair.far.recv(1);
        pair.send(2, LARGE).await?;
        pair.expect(2, LARGE).await?;
        assert!(*turning(&stoppable, held_up).await? == pattern(1, LARGE));
        Ok(())
    });
}

#[test]
fn a_gibibyte_arrives() {
    run(async {
        let pair = Pair::open()?;
        if pair.ends.far.name() != "shm" {
            skip("a gibibyte is sent on shm alone, for its memory and its time");
        }
        let part = patterned(pair.ends.near.pool(), 1, 128 << 20).await?.freeze();
        pair.near.send(pair.to_far, 1, std::array::from_fn::<_, 8, _>(|_| part.clone())).await?;
        let message = pair.far.recv(1).await?;
        assert!(message.len() == 1 << 30 && message.chunks(128 << 20).all(|chunk| part == chunk));
        Ok(())
    });
}

#[test]
fn a_stopped_sender_does_not_hold_up_a_receive_from_any_peer() {
    run(async {
        for (into, channels) in [(false, 4), (true, 4), (true, 0)] {
            let pair = Pair::with(|builder| builder.data_queue_pairs(channels))?;
            let stoppable = stoppable_device()?;
            let stopped = stoppable.endpoint().build()?;
            let to_far = stopped.peer(pair.far.address())?;
            stopped.send_copy(to_far, 1, &pattern(7, LARGE)).await?;
            stopped.send_copy(to_far, 1, b"behind").await?;
            let arrived = eventually("both arrive", || pair.far.counters().messages_received == 2);
            turning(&stoppable, arrived).await;
            let receive = async || match into {
                true => {
                    let buffer = pair.ends.far.pool().alloc(LARGE).await?;
                    Outcome::Ok(pair.far.recv_into(1, buffer).await?)
                }
                false => Ok(pair.far.recv(1).await?),
            };
            for len in [8, LARGE, 8, 8] {
                let (message, ()) = try_join(receive(), pair.send(1, len)).await?;
                assert!(*message == pattern(1, len));
            }
            assert!(*turning(&stoppable, receive()).await? == pattern(7, LARGE));
            assert_eq!(*receive().await?, b"behind");
        }
        Ok(())
    });
}
