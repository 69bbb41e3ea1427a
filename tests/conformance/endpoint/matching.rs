use super::*;
use futures::{TryStreamExt, future::try_join_all};
use verbline::endpoint::Filter;

#[test]
fn receives_are_served_in_the_order_of_their_calls() {
    run(async {
        let pair = Pair::open()?;
        let (named, masked) =
            (Filter::tag(0x15).source(pair.to_near), Filter::tag(0x10).mask(0xf0));
        let filters = [0x15.into(), named, masked, Filter::any()].repeat(4);
        let other_tag = pair.far.recv(0x25);
        let mut receives: Vec<_> = filters.iter().map(|filter| pair.far.recv(*filter)).collect();
        let mut batch = numbered_batch(pair.ends.near.pool(), 0..16).await?;
        pair.near.send_batch(pair.to_far, 0x15, &mut batch).await?;
        receives.reverse();
        let messages = try_join_all(receives).await?;
        assert!(messages.iter().map(|message| serial_of(message)).eq((0..16).rev()));
        pair.send(0x25, 5).await?;
        assert_eq!(other_tag.await?.tag(), 0x25);
        Ok(())
    });
}

#[test]
fn waiting_messages_are_picked_by_tag_mask_and_source() {
    run(async {
        let pair = Pair::open()?;
        let third = pair.ends.near.endpoint().build()?;
        let (third_to_far, to_third) =
            (third.peer(pair.far.address())?, pair.far.peer(third.address())?);
        for tag in [0x11, 0x21, 0x12, 0x22] {
            pair.send(tag, 4).await?;
        }
        pair.flush().await?;
        third.send(third_to_far, 0x11, ()).await?;
        third.flush(third_to_far).await?;
        for (filter, source, tag) in [
            (Filter::tag(0x11).source(to_third), to_third, 0x11),
            (Filter::tag(0x02).mask(0x0f), pair.to_near, 0x12),
            (Filter::tag(0x22), pair.to_near, 0x22),
            (Filter::any(), pair.to_near, 0x11),
            (Filter::any().source(pair.to_near), pair.to_near, 0x21),
        ] {
            let message = pair.far.recv(filter).await?;
            assert_eq!((message.source(), message.tag()), (source, tag));
        }
        assert_eq!(pair.far.counters().unexpected_bytes, 0);
        Ok(())
    });
}

#[test]
fn cancelled_receives_and_a_dropped_stream_lose_nothing_and_keep_the_order() {
    run(async {
        let pair = Pair::open()?;
        let (first, second, third) = (pair.far.recv(1), pair.far.recv(1), pair.far.recv(1));
        let mut batch = numbered_batch(pair.ends.near.pool(), 0..50).await?;
        pair.near.send_batch(pair.to_far, 1, &mut batch).await?;
        pair.flush().await?;
        drop((second, third, first));
        drop(pair.far.recv_into(1, pair.ends.far.pool().alloc(2).await?));
        for serial in 0..50 {
            let message = pair.far.messages(1).try_next().await?.expect("a message");
            assert_eq!(serial_of(&message), serial);
        }
        assert_eq!(pair.far.counters().unexpected_bytes, 0);
        pair.finish().await
    });
}

#[test]
fn a_stream_gives_its_tag_in_order_and_leaves_the_others() {
    run(async {
        let (pair, lengths) = (Pair::open()?, mixed_lengths(100));
        for &len in &lengths {
            pair.send(1, len).await?;
            pair.send(2, 3).await?;
        }
        let mut stream = pair.far.messages(1);
        for &len in &lengths {
            assert!(*stream.try_next().await?.expect("a message") == pattern(1, len));
        }
        for _ in &lengths {
            pair.expect(2, 3).await?;
        }
        Ok(())
    });
}

#[test]
fn a_receive_into_scatters_and_reports_truncation_at_every_size() {
    run(async {
        let pair = Pair::open()?;
        let pool = pair.ends.far.pool();
        for len in [0, 40, 10_000, LARGE] {
            for capacity in [0, len / 2, len, len + 100] {
                pair.send(5, len).await?;
                let buffers =
                    (pool.alloc(capacity / 4).await?, pool.alloc(capacity - capacity / 4).await?);
                let place = buffers.1.as_ptr();
                let message = pair.far.recv_into(5, buffers).await?;
                assert_eq!((message.sent_len(), message.is_truncated()), (len, capacity < len));
                let (head, body) = message.into_buffers();
                assert!([&head[..], &body[..]].concat() == pattern(5, len)[..len.min(capacity)]);
                assert_eq!((body.as_ptr(), head.capacity() + body.capacity()), (place, capacity));
            }
        }
        pair.flush().await?;
        pair.finish().await
    });
}

#[test]
fn a_full_queue_pauses_the_sender_that_filled_it_and_no_other() {
    run(async {
        const LIMIT: usize = 64 << 10;
        let pair = Pair::with(|builder| {
            builder.unexpected_limit(LIMIT).send_backlog(LIMIT).receive_depth(64)
        })?;
        pair.send(9, LARGE).await?;
        let flooding = async {
            for serial in 0..1000 {
                pair.near.send_copy(pair.to_far, 1, &pattern(serial, 900)).await?;
            }
            pair.flush().await
        };
        let reading = async {
            eventually("the queue is full", || pair.far.counters().unexpected_bytes > LIMIT).await;
            let polite = pair.ends.near.endpoint().receive_depth(16).build()?;
            polite.send_copy(polite.peer(pair.far.address())?, 2, b"me too").await?;
            assert_eq!(*pair.far.recv(2).await?, b"me too");
            // The exchange that fetches a large message goes through the pause.
            pair.expect(9, LARGE).await?;
            pause(20).await;
            assert!(pair.far.counters().unexpected_bytes < 3 * LIMIT);
            assert!(pair.near.counters().messages_sent < 400);
            for serial in 0..1000 {
                assert!(*pair.far.recv(1).await? == pattern(serial, 900));
            }
            Ok(())
        };
        try_join(flooding, reading).await?;
        pair.finish().await
    });
}

#[test]
fn more_unexpected_packets_than_the_pool_holds_do_not_stop_the_endpoint() {
    run(async {
        let pair = Pair::on(Ends::with(|builder| builder.pool_limit(1 << 20)), |builder| builder)?;
        let tags = 0..1200;
        for tag in tags.clone() {
            pair.send(tag, 900).await?;
        }
        pair.flush().await?;
        for tag in tags.rev() {
            pair.expect(tag, 900).await?;
        }
        pair.finish().await
    });
}

#[test]
fn unreceived_messages_of_one_tag_hold_up_no_other_tag() {
    run(async {
        for len in [64, 4096, LARGE] {
            let ends = Ends::with(|builder| builder.pool_limit(6 << 20));
            let pair = Pair::on(ends, |it| it.unexpected_limit(64 << 10).send_backlog(384 << 10))?;
            let sent = std::cell::Cell::new(0);
            let mut flooding = Box::pin(async {
                loop {
                    pair.send(1, len).await?;
                    sent.set(sent.get() + 1);
                }
            });
            let mut before = usize::MAX;
            while std::mem::replace(&mut before, sent.get()) != sent.get() {
                for _ in 0..10 {
                    let _: std::task::Poll<Outcome> = poll_once(&mut flooding);
                    pause(5).await;
                }
            }
            for _ in 0..20 {
                pair.send(2, len).await?;
                pair.expect(2, len).await?;
            }
            assert!(pair.far.counters().unexpected_bytes < 1 << 20);
            drop(flooding);
            for _ in 0..sent.get() {
                pair.expect(1, len).await?;
            }
            pair.stream(&[len]).await?;
        }
        Ok(())
    });
}
