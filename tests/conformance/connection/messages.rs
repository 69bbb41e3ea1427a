//! What is sent arrives: whole, once and in order.

use super::with_small_pools;
use crate::support::*;
use futures::{AsyncReadExt, AsyncWriteExt, SinkExt, StreamExt, TryStreamExt, try_join};
use std::{pin::pin, task::Poll};
use verbline::{
    Connection,
    memory::{BufferList, SharedBuffer},
};

#[test]
fn vectored_writes_of_a_multiplexed_stream_arrive_in_order_with_no_flush() {
    use futures::{AsyncReadExt, AsyncWriteExt};
    run(async {
        let (near, far) = Ends::open().connections().await?;
        let [mut writer, mut reader] = [near, far].map(|it| it.into_byte_stream().multiplexed());
        let sizes = mixed_sizes(5, scaled(300), 300_000);
        let parts = Vec::from_iter((0..).zip(sizes).map(|(seed, len)| pattern(seed, len)));
        let (all, mut got) = (parts.concat(), vec![0; parts.concat().len()]);
        let writing = async {
            for group in parts.chunks(7) {
                let mut slices = Vec::from_iter(group.iter().map(|it| std::io::IoSlice::new(it)));
                let mut rest = &mut slices[..];
                while !rest.is_empty() {
                    let written = writer.write_vectored(rest).await?;
                    std::io::IoSlice::advance_slices(&mut rest, written);
                }
            }
            Ok(())
        };
        futures::try_join!(writing, reader.read_exact(&mut got))?;
        assert!(got == all && writer.connection().counters().messages_sent < parts.len() as u64);
        Ok(())
    });
}

#[test]
fn sizes_around_every_threshold_arrive_both_ways() {
    run(async {
        let ends = with_small_pools();
        let (near, far) = ends.connections().await?;
        let edges = (0..=20).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
        let sizes: Vec<usize> = edges.chain(8186..8192).collect();
        try_join!(transfer(&near, &far, &sizes), transfer(&far, &near, &sizes))?;
        let (sent, received) = (near.counters(), far.counters());
        let expected = (sizes.len() as u64, sizes.iter().sum::<usize>() as u64);
        assert_eq!((sent.messages_sent, sent.bytes_sent), expected);
        assert_eq!((received.messages_received, received.bytes_received), expected);
        drop((near, far));
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn a_message_of_half_the_pool_arrives() {
    run(async {
        let ends = with_small_pools();
        let (near, far) = ends.connections().await?;
        transfer(&near, &far, &[3 << 20, 5, 3 << 20]).await
    });
}

#[test]
fn a_message_of_one_gibibyte_arrives() {
    run(async {
        if is_emulated() {
            skip("a gibibyte takes too long under emulation");
        }
        let (near, far) = Ends::open().connections().await?;
        if near.device().pool().max_alloc() < 1 << 30 {
            skip("the locked-memory limit has no room for a gibibyte");
        }
        let part = patterned(near.device().pool(), 1, 128 << 20).await?.freeze();
        near.send([(); 8].map(|()| part.clone())).await?;
        let message = far.recv().await?.ok_or("no message")?;
        assert!(message.len() == 1 << 30 && message.chunks(128 << 20).all(|chunk| part == chunk));
        Ok(())
    });
}

#[test]
fn a_list_of_any_length_arrives_as_one_message() {
    run(async {
        let ends = with_small_pools();
        let (near, far) = ends.connections().await?;
        let shapes = [(2, 10), (4, 2000), (5, 100), (89, 92), (3, 50_000), (70, 3000), (0, 1)];
        for (count, len) in shapes {
            let whole = patterned(ends.near.pool(), count as u64, count * len).await?.freeze();
            let parts = (0..count).map(|index| whole.slice(index * len..(index + 1) * len));
            let list: BufferList<SharedBuffer> = parts.chain([whole.slice(..0)]).collect();
            let sent = async {
                near.send(list.clone()).await?;
                near.send(list).await?;
                near.flush().await
            };
            let received = async { Ok([far.recv().await?, far.recv().await?]) };
            let ((), messages) = try_join!(sent, received)?;
            assert!(messages.iter().all(|got| got.as_deref() == Some(&whole)), "{count} of {len}");
        }
        Ok(())
    });
}

#[test]
fn a_lone_message_is_posted_within_its_call() {
    run(async {
        let ends = Ends::open();
        let (near, far) = ends.connections().await?;
        let message = (
            patterned(ends.near.pool(), 1, 16).await?,
            patterned(ends.near.pool(), 2, 4096).await?,
        );
        let before = ends.near.poller().counters().requests;
        assert!(matches!(poll_once(&mut pin!(near.send(message))), Poll::Ready(Ok(()))));
        assert!(ends.near.poller().counters().requests > before);
        assert!(
            far.recv().await?.ok_or("no message")? == [pattern(1, 16), pattern(2, 4096)].concat()
        );
        Ok(())
    });
}

#[test]
fn a_batch_of_small_messages_shares_a_request_and_arrives_as_slices_of_one_buffer() {
    run(async {
        let ends = Ends::open();
        let (near, far) = ends.connections().await?;
        near.send_batch(&mut numbered_batch(ends.near.pool(), 0..500).await?).await?;
        let mut messages = Vec::new();
        assert_eq!(far.recv_batch(&mut messages, 7).await?, 7);
        assert_eq!(far.recv_batch(&mut messages, 1000).await?, 493);
        assert!(messages.iter().map(|message| serial_of(message)).eq(0..500));
        assert!(messages.windows(2).all(|pair| pair[0].as_ptr_range().end == pair[1].as_ptr()));
        Ok(())
    });
}

#[test]
fn the_end_of_a_burst_leaves_with_no_further_call() {
    run(async {
        let (near, far) = Ends::open().connections().await?;
        send_patterns(&near, &[8; 100]).await?;
        expect_patterns(&far, &[8; 100]).await
    });
}

#[test]
fn a_message_above_the_peers_limit_is_refused_at_the_sender() {
    run(async {
        let ends = Ends::open();
        let (near, far) = ends.connections_with(|settings| settings.max_message_size(100)).await?;
        let (pool, before) = (ends.near.pool(), ends.far.pool().usage().in_use);
        for len in [101, 1 << 20] {
            let refused = assert_fails!(
                near.send(patterned(pool, 0, len).await?).await,
                TooLarge,
                "100 bytes"
            );
            assert_eq!(refused.into_buffers().len(), len);
            assert_fails!(near.send_copy(&pattern(0, len)).await, TooLarge);
        }
        // It may have fallen, since an idle connection gives credits back.
        assert!(ends.far.pool().usage().in_use <= before);
        let mut batch = vec![
            patterned(pool, 0, 100).await?,
            patterned(pool, 1, 101).await?,
            pool.alloc(1).await?,
        ];
        assert_fails!(near.send_batch(&mut batch).await, TooLarge);
        assert_eq!(batch.iter().map(|left| left.len()).collect::<Vec<_>>(), [101, 0]);
        expect_patterns(&far, &[100]).await
    });
}

#[test]
fn a_buffer_of_another_device_is_refused() {
    run(async {
        let ends = Ends::open();
        let (near, far) = ends.connections().await?;
        assert_fails!(near.send(numbered(ends.far.pool(), 0).await?).await, ForeignBuffer);
        transfer(&near, &far, &[1]).await
    });
}

#[test]
fn the_halves_work_as_a_sink_and_a_stream_on_other_threads() {
    run(async {
        let ends = with_small_pools();
        let (near, far) = ends.connections().await?;
        let (echo_sink, echo_stream) = far.split();
        let echo = std::thread::spawn(|| block_on(echo_stream.forward(echo_sink)));
        let (mut sink, mut stream) = near.split();
        let sizes = mixed_sizes(1, scaled(3000), 100_000);
        let (pool, to_send) = (ends.near.pool().clone(), sizes.clone());
        let sender = std::thread::spawn(move || {
            block_on(async {
                for (serial, len) in to_send.into_iter().enumerate() {
                    sink.feed(patterned(&pool, serial as u64, len).await?).await?;
                }
                sink.close().await
            })
        });
        for (serial, &len) in sizes.iter().enumerate() {
            assert!(stream.try_next().await?.ok_or("too few")? == pattern(serial as u64, len));
        }
        assert!(stream.next().await.is_none());
        sender.join().expect("the sender")?;
        Ok(echo.join().expect("the echo")?)
    });
}

#[test]
fn a_borrowed_stream_loses_nothing_when_dropped_and_ends_with_the_peers() {
    run(async {
        let (near, far) = Ends::open().connections().await?;
        assert!(poll_once(&mut far.messages().next()).is_pending());
        for word in ["one", "two", "three"] {
            near.send_copy(word.as_bytes()).await?;
        }
        near.shutdown().await?;
        assert_eq!(far.messages().try_next().await?.ok_or("too few")?, "one");
        assert_eq!(far.messages().try_collect::<Vec<_>>().await?, ["two", "three"]);
        Ok(())
    });
}

#[test]
fn a_byte_stream_carries_bytes_whatever_the_writes_and_reads() {
    run(async {
        let (near, far) = with_small_pools().connections().await?;
        let (mut near, mut far) = (near.into_byte_stream(), far.into_byte_stream());
        let sizes = mixed_sizes(2, scaled(500), 400_000);
        let bytes = pattern(3, sizes.iter().sum());
        let write = async {
            let mut rest = &bytes[..];
            for &len in &sizes {
                near.write_all(rest.split_off(..len).expect("enough bytes")).await?;
                if len % 3 == 0 {
                    near.flush().await?;
                }
            }
            near.close().await
        };
        let mut got = Vec::new();
        try_join!(write, far.read_to_end(&mut got))?;
        assert!(got == bytes);
        Ok(())
    });
}

/// Polls `future` up to `polls` times, and drops it if it has not finished by then.
async fn within<F: Future>(mut polls: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    std::future::poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Pending if polls > 0 => {
            polls -= 1;
            Poll::Pending
        }
        Poll::Pending => Poll::Ready(None),
        Poll::Ready(output) => Poll::Ready(Some(output)),
    })
    .await
}

async fn send_and_cancel(connection: &Connection, sizes: &[usize], seed: u64) -> Outcome {
    let (pool, mut random) = (connection.device().pool(), fastrand::Rng::with_seed(seed));
    let mut next = 0;
    while next < sizes.len() {
        let (polls, mut batch) = (random.usize(..3), Vec::new());
        let count = if random.bool() { 1 } else { random.usize(1..8).min(sizes.len() - next) };
        for (serial, &len) in sizes.iter().enumerate().skip(next).take(count) {
            batch.push(patterned(pool, serial as u64, len).await?);
        }
        next += match random.usize(..8) {
            0 => within(polls, connection.flush()).await.transpose().map(|_| 0)?,
            1 | 2 => {
                within(polls, connection.send_copy(&batch[0])).await.transpose()?.iter().count()
            }
            3 | 4 => within(polls, connection.send(batch.swap_remove(0)))
                .await
                .transpose()?
                .iter()
                .count(),
            _ => within(polls, connection.send_batch(&mut batch))
                .await
                .transpose()
                .map(|_| count - batch.len())?,
        };
        smol::future::yield_now().await;
    }
    Ok(connection.shutdown().await?)
}

async fn receive_and_cancel(connection: &Connection, sizes: &[usize], seed: u64) -> Outcome {
    let (mut random, mut messages, mut next) = (fastrand::Rng::with_seed(seed), Vec::new(), 0);
    while next < sizes.len() {
        let polls = random.usize(..3);
        if random.bool() {
            messages.extend(within(polls, connection.recv()).await.transpose()?.flatten());
        } else {
            within(polls, connection.recv_batch(&mut messages, random.usize(1..20)))
                .await
                .transpose()?;
        }
        for message in messages.drain(..) {
            assert!(message == pattern(next as u64, sizes[next]), "message {next}, seed {seed}");
            next += 1;
        }
        smol::future::yield_now().await;
    }
    assert!(connection.recv().await?.is_none());
    Ok(())
}

#[test]
fn cancelling_at_random_loses_doubles_and_reorders_nothing() {
    run(async {
        let ends = with_small_pools();
        for (seed, depth) in [(1, 1), (2, 3), (3, 64)] {
            let (near, far) =
                ends.connections_with(|settings| settings.receive_depth(depth)).await?;
            let [there, back] =
                [seed, seed + 100].map(|seed| mixed_sizes(seed, scaled(2000), 150_000));
            try_join!(
                send_and_cancel(&near, &there, seed),
                receive_and_cancel(&far, &there, seed),
                send_and_cancel(&far, &back, seed + 100),
                receive_and_cancel(&near, &back, seed + 100),
            )?;
            try_join!(near.close(), far.close())?;
            ends.all_buffers_return().await;
        }
        Ok(())
    });
}
