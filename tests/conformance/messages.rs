//! Sending and receiving, on RC, UC and UD alike.

use crate::support::*;
use futures::{SinkExt, StreamExt, TryStreamExt, future::try_join_all, try_join};
use verbline::{
    memory::{Buffer, BufferList},
    queue::*,
};

on_each_transport!(
    a_message_goes_each_way,
    sizes_up_to_the_mtu_arrive_whole,
    an_empty_message_arrives_with_or_without_buffers,
    immediate_data_arrives_beside_the_payload,
    several_buffers_arrive_as_one_message,
    a_message_fills_each_buffer_before_the_next,
    receives_are_filled_in_the_order_of_their_calls,
    sends_leave_in_the_order_of_their_calls,
    a_batch_may_be_longer_than_the_send_queue,
    a_sink_feeds_a_stream,
    a_ring_refills_itself_without_the_pool_growing,
    a_batch_receive_keeps_to_its_limit,
    registered_memory_is_sent_and_received_into,
    one_frozen_payload_goes_to_many_peers,
);

on_transports! {
    messages_of_many_packets_arrive_whole: rc Rc, uc Uc;
    a_connected_queue_pair_knows_its_peer: rc Rc, uc Uc;
}

/// Reads `count` numbered messages, which must come in order from 0.
pub async fn expect_in_order<T: Tested>(end: &End<T>, count: usize) -> Outcome {
    for serial in 0..count {
        assert_eq!(serial_of(&end.recv().await?), serial);
    }
    Ok(())
}

async fn a_message_goes_each_way<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().rings::<T>().await?;
    let sent = near.tell(near.pool().copy_from_slice(b"ping").await?).await?;
    assert_eq!(sent, b"ping");
    let mut message = far.recv().await?;
    assert_eq!((&message[..], message.immediate(), message.written()), (&b"ping"[..], None, None));

    message[1] = b'o';
    far.tell(message.into_buffers()).await?;
    assert_eq!(*near.recv().await?, b"pong");
    assert!(near.try_recv()?.is_none() && far.try_recv()?.is_none());
    Ok(())
}

async fn sizes_up_to_the_mtu_arrive_whole<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().link::<T>(|near| near, |far| far.receive_ring(4096)).await?;
    let (inline, mtu) = (near.inline_limit(), near.address().mtu().bytes());
    for len in [1, 2, 3, 7, 8, 31, 63, 64, 65, inline, inline + 1, 255, 256, 257, mtu - 1, mtu] {
        near.tell(patterned(near.pool(), len as u64, len).await?).await?;
        assert_eq!(*far.recv().await?, pattern(len as u64, len), "{len} bytes");
    }
    Ok(())
}

async fn messages_of_many_packets_arrive_whole<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().lists::<T>().await?;
    let largest = if T::RELIABLE { 1 << 20 } else { 100_000 };
    for len in [4097, 8191, 8192, 8193, 65_535, 65_536, 65_537, largest + 1] {
        let receive = far.recv_into(far.pool().alloc(len).await?);
        let send = near.tell(patterned(near.pool(), len as u64, len).await?);
        let (message, _) = try_join!(receive, send)?;
        assert!(*message == pattern(len as u64, len), "{len} bytes");
    }
    Ok(())
}

async fn an_empty_message_arrives_with_or_without_buffers<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().link::<T>(|near| near, |far| far.receive_ring(0)).await?;
    near.tell(()).await?;
    near.tell(near.pool().alloc(0).await?).await?;
    near.tell(near.pool().alloc(64).await?).await?;
    near.tell(BufferList::<Buffer>::new()).await?;
    for _ in 0..4 {
        assert_eq!(far.recv().await?.len(), 0);
    }

    let receive = near.recv_into(());
    let immediate = far.device().capabilities().immediate_data.then_some(5);
    far.post(immediate.into_iter().fold(far.message(()), T::immediate)).await?;
    assert_eq!(receive.await?.immediate(), immediate);
    Ok(())
}

async fn immediate_data_arrives_beside_the_payload<T: Tested>() -> Outcome {
    needs(Feature::ImmediateData);
    let (near, far) = Ends::open().rings::<T>().await?;
    for (value, len) in [(0, 10), (0x0102_0304, 0), (u32::MAX, 1000)] {
        let payload = patterned(near.pool(), 1, len).await?;
        near.post(T::immediate(near.message(payload), value)).await?;
        let message = far.recv().await?;
        assert_eq!((message.immediate(), message.written()), (Some(value), None));
        assert_eq!(*message, pattern(1, len));
    }
    near.tell(()).await?;
    assert_eq!(far.recv().await?.immediate(), None);
    Ok(())
}

async fn several_buffers_arrive_as_one_message<T: Tested>() -> Outcome {
    let ends = Ends::open();
    let most = ends.near.capabilities().max_segments.min(12);
    let (near, far) =
        ends.link::<T>(|near| near.send_segments(most), |far| far.receive_ring(1024)).await?;
    let pool = near.pool();

    let header = pool.copy_from_slice(b"head ").await?;
    let body = pool.copy_from_slice(b"body").await?.freeze();
    let (header, _, body) = near.tell((header, pool.alloc(8).await?, body)).await?;
    assert!(header == b"head " && body == b"body");
    assert_eq!(*far.recv().await?, b"head body");

    // The first list goes inline where the device has room for it; the second does not.
    for part in [1, 80] {
        let whole = patterned(pool, 2, most * part).await?.freeze();
        let parts = (0..most).rev().map(|index| whole.slice(index * part..(index + 1) * part));
        near.tell(parts.collect::<BufferList<_>>()).await?;
        assert_eq!(*far.recv().await?, whole.rchunks(part).collect::<Vec<_>>().concat());
    }
    Ok(())
}

async fn a_message_fills_each_buffer_before_the_next<T: Tested>() -> Outcome {
    let ends = Ends::open();
    // A datagram's GRH takes a segment.
    ends.require("three segments", |has| has.max_receive_segments >= 3);
    let (near, far) = ends.lists::<T>().await?;
    for len in [0, 3, 10, 11, 510] {
        let list = (patterned(far.pool(), 9, 10).await?, patterned(far.pool(), 9, 500).await?);
        let receive = far.recv_into(list);
        near.tell(patterned(near.pool(), 3, len).await?).await?;
        let (first, second) = receive.await?.into_buffers();
        assert_eq!((first.len(), second.len()), (len.min(10), len.saturating_sub(10)));
        assert_eq!([&first[..], &second[..]].concat(), pattern(3, len));
    }
    Ok(())
}

async fn receives_are_filled_in_the_order_of_their_calls<T: Tested>() -> Outcome {
    // RC waits for a receive, so there more may be asked for than the queue holds.
    let ends = Ends::open();
    let depth = if T::RELIABLE && ends.far.capabilities().rnr_retry { 4 } else { 20 };
    let (near, far) = ends.link::<T>(|near| near, |far| far.receive_depth(depth)).await?;
    let mut receives = Vec::new();
    for _ in 0..20 {
        receives.push(far.recv_into(far.pool().alloc(8).await?));
    }
    near.tell_each(numbered_batch(near.pool(), 0..20).await?).await?;
    for (serial, receive) in receives.into_iter().enumerate().rev() {
        assert_eq!(serial_of(&receive.await?), serial);
    }
    Ok(())
}

async fn sends_leave_in_the_order_of_their_calls<T: Tested>() -> Outcome {
    let (near, far) =
        Ends::open().link::<T>(|near| near.send_depth(8), |far| far.receive_ring(8)).await?;
    let batch = numbered_batch(near.pool(), 0..100).await?;
    let sends: Vec<_> = batch.into_iter().map(|message| near.tell(message)).collect();
    let returned = try_join_all(sends.into_iter().rev()).await?;
    assert!(returned.iter().map(|buffer| serial_of(buffer)).eq((0..100).rev()));
    expect_in_order(&far, 100).await
}

async fn a_batch_may_be_longer_than_the_send_queue<T: Tested>() -> Outcome {
    let (near, far) =
        Ends::open().link::<T>(|near| near.send_depth(3), |far| far.receive_ring(8)).await?;
    let batch = near.tell_each(numbered_batch(near.pool(), 0..100).await?).await?;
    assert!(batch.into_iter().map(|sent| serial_of(&sent.into_buffers())).eq(0..100));
    assert!(near.tell_each(Vec::<()>::new()).await?.is_empty());
    expect_in_order(&far, 100).await
}

async fn a_sink_feeds_a_stream<T: Tested>() -> Outcome {
    // Only RC slows a sender down to its reader.
    let ends = Ends::open();
    let count = if T::RELIABLE && ends.far.capabilities().rnr_retry { scaled(5000) } else { 100 };
    let (near, far) = ends.link::<T>(|near| near.send_depth(16), |far| far.receive_ring(8)).await?;
    let feed = async {
        let mut sink = near.sink();
        for serial in 0..count {
            sink.feed(near.message(numbered(near.pool(), serial).await?)).await?;
        }
        sink.close().await
    };
    let read = far.messages().take(count).map_ok(|message| serial_of(&message)).try_collect();
    let ((), serials): (_, Vec<_>) = try_join!(feed, read)?;
    assert!(serials.into_iter().eq(0..count));
    assert_eq!(near.pool().usage().in_use, 0, "a flushed sink holds no buffer");
    Ok(())
}

async fn a_ring_refills_itself_without_the_pool_growing<T: Tested>() -> Outcome {
    let ring = |far: QueuePairBuilder<T>| far.receive_ring(1000).receive_depth(4);
    let (near, far) = Ends::open().link(|near| near, ring).await?;
    let registered = far.pool().usage().registered;
    for serial in 0..scaled(500) {
        near.tell(numbered(near.pool(), serial).await?).await?;
        assert_eq!(serial_of(&far.recv().await?), serial);
    }
    assert_eq!(far.pool().usage().registered, registered);
    Ok(())
}

async fn a_batch_receive_keeps_to_its_limit<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().rings::<T>().await?;
    near.tell_each(numbered_batch(near.pool(), 0..30).await?).await?;
    eventually("all have arrived", || far.device().poller().counters().receives == 30).await;
    let mut messages = Vec::new();
    for (limit, expected) in [(0, 0), (1, 1), (20, 20), (20, 9)] {
        assert_eq!(far.recv_batch(&mut messages, limit).await?, expected);
    }
    assert!(messages.iter().map(|message| serial_of(message)).eq(0..30));
    Ok(())
}

async fn registered_memory_is_sent_and_received_into<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().lists::<T>().await?;
    for len in [5, if T::DATAGRAMS { 1000 } else { 50_000 }] {
        let receive = far.recv_into(far.pool().register(vec![0u8; len])?);
        let sent = near.tell(near.pool().register_read_only(pattern(4, len))?);
        let (received, sent) =
            try_join!(async { receive.await.map_err(verbline::Error::from) }, async {
                sent.await.map_err(verbline::Error::from)
            })?;
        let landed: Vec<u8> = received.into_buffers().into_memory().expect("its only part");
        assert!(landed == sent.into_memory::<Vec<u8>>().expect("its only part"));
        assert!(landed == pattern(4, len));
    }
    Ok(())
}

async fn one_frozen_payload_goes_to_many_peers<T: Tested>() -> Outcome {
    let ends = Ends::open();
    let ring = |far: QueuePairBuilder<T>| far.receive_ring(1000).receive_depth(2);
    let links = try_join_all((0..5).map(|_| ends.link(|near| near, ring))).await?;
    let payload = patterned(ends.near.pool(), 5, 1000).await?.freeze();
    try_join_all(links.iter().map(|(near, _)| near.tell(payload.clone()))).await?;
    for (_, far) in &links {
        assert_eq!(*far.recv().await?, payload);
    }
    assert!(payload.try_into_mut().is_ok(), "every clone came back");
    Ok(())
}

async fn a_connected_queue_pair_knows_its_peer<T: Tested + Connected>() -> Outcome {
    needs(Feature::ConnectByAddress);
    let (near, far) = Ends::open().builders::<T>();
    let (near, far) = (near.build()?, far.build()?);
    assert_eq!(near.peer_address(), None);
    let (near, far) = link(near, far).await?;
    assert_eq!(
        (near.peer_address(), far.peer_address()),
        (Some(far.address()), Some(near.address()))
    );
    Ok(())
}

#[test]
fn a_reliable_send_waits_for_a_late_receive() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let mut send = near.send(patterned(near.pool(), 6, 100).await?);
        pause(30).await;
        let _ = poll_once(&mut send).map(|_| panic!("it ended with no receive posted"));
        let (message, _) = try_join!(far.recv_into(far.pool().alloc(100).await?), send)?;
        assert_eq!(*message, pattern(6, 100));
        Ok(())
    });
}

#[test]
fn two_queue_pairs_of_one_poller_reach_each_other() {
    run(async {
        let device = open_device();
        let (near, far) = Ends { near: device.clone(), far: device }.rings::<Rc>().await?;
        let fenced = Message::new(numbered(near.pool(), 0).await?).fenced().solicited();
        near.post(fenced).await?;
        expect_in_order(&far, 1).await
    });
}
