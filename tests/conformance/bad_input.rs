//! Each bad input gives an error that names the cause, and hands the buffers back.

use crate::{messages::expect_in_order, support::*};
use futures::{SinkExt, join};
use verbline::{
    Device, ErrorKind,
    address::{Mtu, PKey, QueuePairAddress},
    info::FabricKind,
    memory::{Access, BufferList},
    queue::*,
};

on_each_transport!(
    a_buffer_of_another_device_is_refused,
    too_many_segments_are_refused,
    one_bad_request_keeps_its_whole_batch_from_being_sent,
    a_sink_goes_on_after_refusing_a_request,
    a_message_larger_than_its_receive_fails_the_receiver,
    a_message_larger_than_the_ring_fails_the_receiver,
    the_wrong_way_to_receive_names_the_right_one,
    a_setting_out_of_range_is_named,
    a_ring_larger_than_the_pool_is_refused,
    an_address_of_another_fabric_is_refused,
);

/// Shows that `near` is unharmed, and that nothing was sent before.
async fn expect_unharmed<T: Tested>(near: &End<T>, far: &End<T>) -> Outcome {
    near.tell(numbered(near.pool(), 0).await?).await?;
    expect_in_order(far, 1).await
}

async fn a_buffer_of_another_device_is_refused<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().link::<T>(|near| near, |far| far.receive_ring(64)).await?;
    let foreign = numbered(far.pool(), 7).await?;
    let sent = near.tell((near.pool().alloc(8).await?, foreign)).await;
    let (_, foreign) = assert_fails!(sent, ForeignBuffer, "another device").into_buffers();
    let foreign = assert_fails!(near.recv_into(foreign).await, ForeignBuffer).into_buffers();
    let opened = near.pool().open_window(foreign, Access::READ);
    assert_eq!(serial_of(&assert_fails!(opened, ForeignBuffer).into_buffers()), 7);
    expect_unharmed(&near, &far).await
}

async fn too_many_segments_are_refused<T: Tested>() -> Outcome {
    let narrow = |near: QueuePairBuilder<T>| near.send_segments(2).receive_segments(1);
    let (near, far) = Ends::open().link(narrow, |far| far.receive_ring(64)).await?;
    let list: BufferList = numbered_batch(near.pool(), 0..3).await?.into_iter().collect();
    let failed = assert_fails!(near.tell(list).await, TooManySegments, "3 buffers", "the 2");
    let received = near.recv_into(failed.into_buffers()).await;
    let list = assert_fails!(received, TooManySegments, "3 buffers", "the 1").into_buffers();
    assert!(list.iter().map(|buffer| serial_of(buffer)).eq(0..3));
    expect_unharmed(&near, &far).await
}

async fn one_bad_request_keeps_its_whole_batch_from_being_sent<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().rings::<T>().await?;
    let mut batch = numbered_batch(near.pool(), 10..20).await?;
    batch.insert(5, numbered(far.pool(), 99).await?);
    let failed = assert_fails!(near.tell_each(batch).await, ForeignBuffer);
    assert_eq!((failed.completed(), failed.into_buffers().len()), (0, 11));
    expect_unharmed(&near, &far).await
}

async fn a_sink_goes_on_after_refusing_a_request<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().rings::<T>().await?;
    let mut sink = near.sink();
    assert_fails!(sink.feed(near.message(numbered(far.pool(), 9).await?)).await, ForeignBuffer);
    sink.send(near.message(numbered(near.pool(), 0).await?)).await?;
    expect_in_order(&far, 1).await
}

fn require_length_errors<T: Tested>() {
    if T::DATAGRAMS && open_device().name().starts_with("rxe") {
        skip("Soft-RoCE drops a datagram that is larger than its receive");
    }
}

async fn a_message_larger_than_its_receive_fails_the_receiver<T: Tested>() -> Outcome {
    require_length_errors::<T>();
    let (near, far) = Ends::open().lists::<T>().await?;
    let mut buffer = patterned(far.pool(), 1, 400).await?;
    let guard = buffer.split_off(200);
    let (receive, next) = (far.recv_into(buffer), far.recv_into(far.pool().alloc(999).await?));
    let (sent, received) = join!(near.tell(patterned(near.pool(), 2, 201).await?), receive);
    let failed = assert_fails!(received, ReceiveTooSmall, "larger than the receive");
    assert_eq!(failed.into_buffers().capacity(), 200);
    assert_eq!(guard, pattern(1, 400)[200..]);
    assert_eq!(assert_fails!(next.await, ReceiveTooSmall).into_buffers().capacity(), 999);
    // A software fabric may have completed the send before the receiver saw it.
    if let Err(failed) = sent {
        // Without acknowledgements, it can only learn that the receiver has stopped.
        let expected =
            if T::RELIABLE { ErrorKind::RemoteOperation } else { ErrorKind::Disconnected };
        assert_eq!(failed.kind(), expected, "{failed:?}");
        assert_eq!(failed.into_buffers(), pattern(2, 201));
    }
    Ok(())
}

async fn a_message_larger_than_the_ring_fails_the_receiver<T: Tested>() -> Outcome {
    require_length_errors::<T>();
    let (near, far) = Ends::open().link::<T>(|near| near, |far| far.receive_ring(100)).await?;
    near.tell(numbered(near.pool(), 0).await?).await?;
    drop(near.tell(patterned(near.pool(), 1, 101).await?));
    expect_in_order(&far, 1).await?;
    assert_fails!(far.recv().await, ReceiveTooSmall);
    assert_eq!(far.pool().usage().in_use, 0);
    Ok(())
}

async fn the_wrong_way_to_receive_names_the_right_one<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().link::<T>(|near| near, |far| far.receive_ring(64)).await?;
    assert_fails!(near.recv().await, InvalidInput, "recv_into");
    let received = far.recv_into(numbered(far.pool(), 3).await?).await;
    assert_eq!(serial_of(&assert_fails!(received, InvalidInput, "`recv`").into_buffers()), 3);
    expect_unharmed(&near, &far).await
}

async fn a_setting_out_of_range_is_named<T: Tested>() -> Outcome {
    let ends = Ends::open();
    let new = || ends.builders::<T>().0;
    let limits = ends.near.capabilities();
    for (builder, name) in [
        (new().send_depth(0), "send depth"),
        (new().send_depth(limits.max_queue_depth + 1), "send depth"),
        (new().receive_depth(usize::MAX), "receive depth"),
        (new().send_segments(limits.max_segments + 1), "send segments"),
        (new().receive_segments(0), "receive segments"),
        (new().doorbell_batch(0), "doorbell batch"),
        (new().signal_interval(0), "signal interval"),
        (new().receive_ring(8).receive_depth(4).refill_batch(5), "refill batch"),
        (new().service_level(16), "service level"),
        (new().path_bits(128), "path bits"),
    ] {
        assert_fails!(builder.build(), InvalidInput, name);
    }
    assert_fails!(new().port(9).build(), NotFound, "port 9");
    assert_fails!(new().gid_index(200).build(), NotFound, "200");
    let error = new().pkey(PKey::new(0x9abc)).build().expect_err("the port is not in it");
    assert!(error.to_string().contains("0x9abc"), "{error}");
    Ok(())
}

async fn a_ring_larger_than_the_pool_is_refused<T: Tested>() -> Outcome {
    let ends = Ends::with(|builder| builder.pool_limit(1 << 20));
    let new = || ends.builders::<T>().0;
    assert_fails!(new().receive_ring(8000).receive_depth(200).build(), PoolExhausted, "200");
    assert_fails!(new().receive_ring(usize::MAX).build(), TooLarge);
    ends.all_buffers_return().await;
    Ok(())
}

async fn an_address_of_another_fabric_is_refused<T: Tested>() -> Outcome {
    let ends = Ends::open();
    let (near, far) = ends.builders::<T>();
    let (near, far) = (near.build()?, far.receive_ring(8).build()?);
    let other = Device::open(if ends.near.fabric() == FabricKind::Shm { "net" } else { "shm" })?;
    let stranger = other.queue_pair::<T>().build()?;
    assert_fails!(T::route(&near, &stranger.address()).await, InvalidAddress, other.name());
    let (near, far) = link(near, far).await?;
    expect_unharmed(&near, &far).await
}

#[test]
fn a_datagram_above_the_mtu_is_refused() {
    run(async {
        let ends = Ends::open();
        for mtu in [Mtu::MIN, Mtu::MAX] {
            let (near, far) =
                ends.link::<Ud>(|near| near.mtu(mtu), |far| far.receive_ring(8)).await?;
            let len = near.address().mtu().bytes() + 1;
            assert!(len <= mtu.bytes() + 1);
            let sent = near.tell(patterned(near.pool(), 1, len).await?).await;
            assert_eq!(assert_fails!(sent, TooLarge, "MTU").into_buffers(), pattern(1, len));
            expect_unharmed(&near, &far).await?;
        }
        Ok(())
    });
}

#[test]
fn an_address_handle_of_another_device_is_refused() {
    run(async {
        let (near, far) = Ends::open().rings::<Ud>().await?;
        assert_fails!(near.send_to((), &far.route).await, InvalidAddress, "another device");
        expect_unharmed(&near, &far).await
    });
}

#[test]
fn an_address_handle_that_has_outlived_its_device_is_refused_by_each_later_one() {
    run(async {
        needs(Feature::Datagrams);
        let mut stale = Vec::new();
        // The heap tends to give a new device the place of an old one.
        for _ in 0..scaled(20) {
            let pair = open_device().queue_pair::<Ud>().build()?;
            for handle in &stale {
                assert_fails!(pair.send_to((), handle).await, InvalidAddress, "another device");
            }
            stale.push(pair.address_handle(&pair.address()).await?);
        }
        Ok(())
    });
}

#[test]
fn connecting_is_done_once_and_before_sending() {
    run(async {
        let (near, far) = Ends::open().builders::<Rc>();
        let (near, far) = (near.build()?, far.receive_ring(8).build()?);
        let sent = near.send(numbered(near.device().pool(), 4).await?).await;
        assert_eq!(serial_of(&assert_fails!(sent, NotConnected, "connect").into_buffers()), 4);
        let (near, far) = link(near, far).await?;
        assert_fails!(near.connect(&far.address()).await, InvalidInput, "connected already");
        expect_unharmed(&near, &far).await
    });
}

#[test]
fn a_setting_of_rc_out_of_range_is_named() {
    run(async {
        let ends = Ends::open();
        let new = || ends.builders::<Rc>().0;
        assert_fails!(new().retries(8).build(), InvalidInput, "retries");
        assert_fails!(new().rnr_retries(7).build(), InvalidInput, "RNR retries");
        assert_fails!(new().max_reads(u8::MAX).build(), InvalidInput, "max reads");
        Ok(())
    });
}

#[test]
fn a_missing_device_is_an_error_that_lists_those_present() {
    let error = assert_fails!(Device::open("absent9"), NotFound, "absent9");
    let present = Device::list().devices;
    assert!(present.iter().any(|device| device.name == open_device().name()));
    for device in present {
        assert!(error.to_string().contains(&device.name), "{error}");
    }
    assert_fails!(near_builder().port(9).open(), NotFound, "port 9");
    assert_fails!(near_builder().poll_batch(0).open(), InvalidInput, "poll batch");
}

#[test]
fn a_feature_works_or_is_named_as_unsupported_as_the_capabilities_say() {
    run(async {
        let device = open_device();
        let has = device.capabilities();
        let window = device.pool().open_window(numbered(device.pool(), 0).await?, Access::ATOMIC);
        for (present, error, name) in [
            (has.reliable_connected, device.queue_pair::<Rc>().build().err(), "RC"),
            (has.unreliable_connected, device.queue_pair::<Uc>().build().err(), "UC"),
            (has.unreliable_datagram, device.queue_pair::<Ud>().build().err(), "UD"),
            (has.shared_receive_queues, device.shared_receive_queue::<Ud>(8, 8).err(), "shared"),
            (has.atomics, window.err().map(Into::into), "atomics"),
        ] {
            match error {
                None => assert!(present, "{name}"),
                Some(error) if present => Err(error)?,
                Some(error) => _ = assert_fails!(Err::<(), _>(error), Unsupported, name),
            }
        }
        Ok(())
    });
}

#[test]
fn a_malformed_address_is_quoted() {
    let text = any_address(&open_device()).expect("an address").to_string();
    for cut in 0..text.rfind('=').expect("it has fields") {
        assert_fails!(text[..cut].parse::<QueuePairAddress>(), InvalidAddress, &text[..cut]);
    }
}

#[test]
fn an_error_keeps_its_cause_as_an_io_error() {
    let error = std::io::Error::from(Device::open("absent9").expect_err("it is absent"));
    assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
    let inner = error.downcast::<verbline::Error>().expect("it wraps the error");
    assert_eq!(inner.kind(), ErrorKind::NotFound);
}
