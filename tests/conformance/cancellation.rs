//! Futures that are dropped, forgotten or never polled again harm nothing, and lose no message.

use crate::{messages::expect_in_order, pool::exhaust, settings::echo, support::*};
use futures::{SinkExt, StreamExt, join};
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    task::Poll,
};
use verbline::{
    Wait,
    memory::{Access, Buffer},
    queue::*,
};

on_each_transport!(
    the_buffer_of_an_abandoned_receive_is_not_reused,
    a_future_that_is_never_polled_again_holds_up_no_other,
    a_parked_future_is_woken_though_nothing_polls,
    receives_cancelled_at_random_lose_no_message,
    receives_into_buffers_cancelled_at_random_lose_no_message,
    a_message_that_a_cancelled_receive_left_waits_for_room,
    a_panic_with_work_in_flight_leaves_the_poller_working,
);

fn small_ends() -> Ends {
    Ends::with(|builder| builder.pool_limit(256 << 10))
}

/// Takes all that the pool has left in this size, and fills it with 0xee.
fn scribble<T: Tested>(end: &End<T>, size: usize) -> Vec<Buffer> {
    let mut rest = exhaust(end.pool(), size);
    rest.iter_mut().for_each(|buffer| buffer.extend_from_slice(&vec![0xee; size]));
    rest
}

fn is_untouched(scribbled: &[Buffer]) -> bool {
    scribbled.iter().all(|buffer| *buffer == vec![0xee; buffer.len()])
}

#[test]
fn the_buffer_of_an_abandoned_send_is_not_reused_until_it_is_sent() {
    run(async {
        needs(Feature::RnrRetry);
        let ends = small_ends();
        let (near, far) = ends.lists::<Rc>().await?;
        drop(near.send(patterned(near.pool(), 0, 16_384).await?));
        std::mem::forget(near.send(patterned(near.pool(), 1, 16_384).await?));
        drop(near.post_batch(vec![patterned(near.pool(), 2, 16_384).await?]));
        let rest = scribble(&near, 16_384);
        for seed in 0..3 {
            let message = far.recv_into(far.pool().alloc(16_384).await?).await?;
            assert!(*message == pattern(seed, 16_384));
        }
        // The dropped ones come back as they complete, and the forgotten one never does.
        near.pool().alloc_batch(16_384, 2, &mut Vec::new()).await?;
        drop(rest);
        assert_eq!(near.pool().usage().in_use, 16_384);
        Ok(())
    });
}

async fn the_buffer_of_an_abandoned_receive_is_not_reused<T: Tested>() -> Outcome {
    let (near, far) = small_ends().lists::<T>().await?;
    std::mem::forget(far.recv_into(far.pool().alloc(1024).await?));
    drop(far.recv_into(far.pool().alloc(1024).await?));
    let (mine, rest) = (far.pool().alloc(1024).await?, scribble(&far, 1024));
    for seed in 0..2 {
        near.tell(patterned(near.pool(), seed, 1024).await?).await?;
    }
    assert_eq!(*far.recv_into(mine).await?, pattern(1, 1024));
    assert!(is_untouched(&rest));
    Ok(())
}

#[test]
fn the_buffer_of_an_abandoned_read_is_not_reused_until_it_is_filled() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) = small_ends().lists::<Rc>().await?;
        let window = crate::one_sided::window_of(&far, 16_384, Access::READ).await?;
        // This send has no receive yet, so the READ behind it cannot start.
        let blocker = near.send(());
        drop(near.read(near.pool().alloc(16_384).await?, window.remote()));
        let rest = scribble(&near, 16_384);
        far.recv_into(()).await?;
        blocker.await?;
        near.flush().await?;
        assert!(is_untouched(&rest));
        assert_eq!(near.pool().usage().in_use, rest.len() * 16_384);
        Ok(())
    });
}

#[test]
fn a_send_that_still_waits_for_room_is_withdrawn_whole() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) = Ends::open().link::<Rc>(|near| near.send_depth(2), |far| far).await?;
        let pool = near.pool();
        drop(near.post_batch(numbered_batch(pool, 0..4).await?));
        let single = near.send((numbered(pool, 90).await?, numbered(pool, 91).await?));
        let kept = near.send(numbered(pool, 4).await?);
        let batch = near.post_batch(numbered_batch(pool, 92..95).await?);
        let last = near.send(numbered(pool, 5).await?);
        drop((single, batch));
        assert_eq!(pool.usage().in_use, 6 * 64);
        for serial in 0..6 {
            assert_eq!(serial_of(&far.recv_into(far.pool().alloc(16).await?).await?), serial);
        }
        assert_eq!((serial_of(&last.await?), serial_of(&kept.await?)), (5, 4));
        Ok(())
    });
}

#[test]
fn waiting_sends_withdrawn_in_any_order_leave_the_others_whole_and_in_order() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) = Ends::open().link::<Rc>(|near| near.send_depth(2), |far| far).await?;
        let (pool, mut random) = (near.pool(), fastrand::Rng::with_seed(1));
        for _ in 0..10 {
            let mut sends = Vec::new();
            for serial in 0..40 {
                let mut parts = verbline::memory::BufferList::new();
                for _ in 0..random.usize(1..=3) {
                    parts.push(numbered(pool, serial).await?);
                }
                sends.push((serial, parts.total_len(), near.send(parts)));
                while sends.len() > 2 && random.u8(..5) < 2 {
                    drop(sends.remove(random.usize(2..sends.len())));
                }
            }
            for &(serial, len, _) in &sends {
                let message = far.recv_into(far.pool().alloc(64).await?).await?;
                assert_eq!((serial_of(&message[len - 8..]), message.len()), (serial, len));
            }
            futures::future::try_join_all(sends.into_iter().map(|(.., send)| send)).await?;
            near.flush().await?;
        }
        Ok(())
    });
}

#[test]
fn a_lone_send_counts_against_the_depth_and_comes_before_those_behind_it() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) = Ends::open().link::<Rc>(|near| near.send_depth(2), |far| far).await?;
        let pool = near.pool();
        let lone = near.send(numbered(pool, 0).await?);
        let mut flushed = std::pin::pin!(near.flush());
        assert!(futures::poll!(&mut flushed).is_pending());
        drop(near.send(numbered(pool, 1).await?));
        drop(near.send(numbered(pool, 90).await?));
        let last = near.send(numbered(pool, 2).await?);
        for serial in 0..3 {
            assert_eq!(serial_of(&far.recv_into(far.pool().alloc(16).await?).await?), serial);
        }
        flushed.await?;
        assert_eq!(serial_of(&last.await?), 2);
        // Its outcome has waited all this while, and waits out another send on the idle queue.
        for serial in 3..7 {
            let (sending, room) = (near.send(numbered(pool, serial).await?), far.pool().alloc(16));
            assert_eq!(serial_of(&far.recv_into(room.await?).await?), serial);
            assert_eq!(serial_of(&sending.await?), serial);
        }
        assert_eq!(serial_of(&lone.await?), 0);
        Ok(())
    });
}

#[test]
fn withdrawing_the_end_of_a_chain_does_not_send_its_front_again() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) = Ends::open().link::<Rc>(|near| near.send_depth(2), |far| far).await?;
        let pool = near.pool();
        let mut sends =
            vec![near.send(numbered(pool, 0).await?), near.send(numbered(pool, 1).await?)];
        drop(near.send(numbered(pool, 90).await?));
        for serial in 0..3 {
            assert_eq!(serial_of(&far.recv_into(far.pool().alloc(16).await?).await?), serial);
            sends.remove(0).await?;
            if serial == 1 {
                sends.push(near.send(numbered(pool, 2).await?));
            }
        }
        Ok(())
    });
}

#[test]
fn what_a_dropped_sink_had_taken_is_sent() {
    run(async {
        let (near, far) = Ends::open().rings::<Rc>().await?;
        let mut sink = near.sink();
        for serial in 0..10 {
            sink.feed(numbered(near.pool(), serial).await?).await?;
        }
        drop(sink);
        expect_in_order(&far, 10).await
    });
}

async fn a_future_that_is_never_polled_again_holds_up_no_other<T: Tested>() -> Outcome {
    for wait in [Wait::Spin, Wait::Sleep, Wait::default()] {
        let ends = Ends::with(|builder| builder.wait(wait));
        let ((near, far), (idle, its_peer)) = (ends.rings::<T>().await?, ends.rings::<T>().await?);
        // Two of them wait for the very messages that the live futures get.
        let mut stuck = [idle.recv(), its_peer.recv(), near.recv(), far.recv()];
        assert!(stuck.iter_mut().all(|receive| poll_once(receive).is_pending()));
        echo(&near, &far).await?;

        // Now the live one is the older, so the one that stops has come between it and the poller.
        let late = async {
            pause(5).await;
            let mut newest = its_peer.recv();
            assert!(poll_once(&mut newest).is_pending());
            pause(5).await;
            near.tell(()).await.map(|()| newest)
        };
        let (message, newest) = join!(far.recv(), late);
        assert!(message?.is_empty());
        drop(newest?);
    }
    Ok(())
}

async fn a_parked_future_is_woken_though_nothing_polls<T: Tested>() -> Outcome {
    let (near, far) = Ends::with(|builder| builder.wait(Wait::Sleep)).rings::<T>().await?;
    for serial in 0..20 {
        let (mut receive, mut rival) = (far.recv(), far.recv());
        assert!(poll_once(&mut rival).is_pending());
        // Only the newest waker counts.
        assert!(poll_once(&mut receive).is_pending());
        let flag = WakeFlag::new();
        assert!(flag.poll(&mut receive).is_pending());
        drop(rival);
        drop(near.tell(numbered(near.pool(), serial).await?));
        eventually("the receive is woken", || flag.is_raised()).await;
        assert_eq!(serial_of(&receive.await?), serial);
    }
    Ok(())
}

/// Polls `future` up to twice, and then drops it.
fn poll_briefly<F: Future + Unpin>(random: &mut fastrand::Rng, mut future: F) -> Option<F::Output> {
    (0..random.u8(..3)).find_map(|_| match poll_once(&mut future) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    })
}

async fn receives_cancelled_at_random_lose_no_message<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().rings::<T>().await?;
    let mut random = fastrand::Rng::with_seed(1);
    let (mut sent, mut messages) = (0, Vec::new());
    while messages.len() < scaled(500) {
        if sent < messages.len() + 4 && random.u8(..4) == 0 {
            near.sink().feed(near.message(numbered(near.pool(), sent).await?)).await?;
            sent += 1;
        }
        match random.u8(..3) {
            0 => messages.extend(poll_briefly(&mut random, far.recv()).transpose()?),
            1 => messages
                .extend(poll_briefly(&mut random, far.messages().next()).flatten().transpose()?),
            _ => _ = poll_briefly(&mut random, far.recv_batch(&mut messages, 2)).transpose()?,
        }
        smol::future::yield_now().await;
    }
    assert!(messages.iter().map(|message| serial_of(message)).eq(0..messages.len()));
    Ok(())
}

async fn receives_into_buffers_cancelled_at_random_lose_no_message<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().lists::<T>().await?;
    let mut random = fastrand::Rng::with_seed(2);
    for serial in 0..scaled(300) {
        let send_at = random.u64(..4);
        for attempt in 0u64.. {
            let receive = far.recv_into(far.pool().alloc(random.usize(8..100)).await?);
            if attempt == send_at {
                near.sink().feed(near.message(numbered(near.pool(), serial).await?)).await?;
            }
            if let Some(message) = poll_briefly(&mut random, receive) {
                assert_eq!(serial_of(&message?), serial);
                break;
            }
            smol::future::yield_now().await;
        }
    }
    assert_eq!(far.pool().usage().in_use, 0, "cancelled receives do not pile up");
    Ok(())
}

async fn a_message_that_a_cancelled_receive_left_waits_for_room<T: Tested>() -> Outcome {
    needs(Feature::ImmediateData);
    let (near, far) = Ends::open().lists::<T>().await?;
    let receives = [(); 2].map(|()| far.recv_into(far.pool().try_alloc(100).unwrap()));
    receives.into_iter().rev().for_each(drop);
    near.post(T::immediate(near.message(patterned(near.pool(), 1, 100).await?), 7)).await?;
    near.tell(numbered(near.pool(), 2).await?).await?;

    let received = far.recv_into(far.pool().alloc(99).await?).await;
    let first = assert_fails!(received, ReceiveTooSmall, "stays").into_buffers();
    let message = far.recv_into((first, far.pool().alloc(1).await?)).await?;
    assert_eq!([&message.0[..], &message.1].concat(), pattern(1, 100));
    assert_eq!(message.immediate(), Some(7));
    assert_eq!(serial_of(&far.recv_into(far.pool().alloc(8).await?).await?), 2);
    Ok(())
}

#[test]
fn the_buffers_of_a_cancelled_receive_still_bound_the_next_message() {
    run(async {
        let (near, far) = Ends::open().lists::<Rc>().await?;
        drop(far.recv_into(far.pool().alloc(8).await?));
        let receive = far.recv_into(far.pool().alloc(1000).await?);
        drop(near.send(patterned(near.pool(), 1, 1000).await?));
        assert_eq!(assert_fails!(receive.await, ReceiveTooSmall).into_buffers().capacity(), 1000);
        Ok(())
    });
}

async fn a_panic_with_work_in_flight_leaves_the_poller_working<T: Tested>() -> Outcome {
    let ends = Ends::open();
    let (near, far) = ends.rings::<T>().await?;
    let deep = |far: QueuePairBuilder<T>| far.receive_ring(8).receive_depth(300);
    let (doomed, its_peer) = match ends.far.capabilities().rnr_retry {
        true => ends.lists::<T>().await?,
        false => ends.link(|near| near, deep).await?,
    };
    let task = async move {
        let mut receive = doomed.recv_into(doomed.pool().try_alloc(64).unwrap());
        let _batch = doomed.tell_each(numbered_batch(doomed.pool(), 0..300).await.unwrap());
        assert!(poll_once(&mut receive).is_pending());
        panic!("on purpose");
    };
    let panic = catch_unwind(AssertUnwindSafe(|| block_on(task))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"on purpose"));
    echo(&near, &far).await?;
    drop((near, far, its_peer));
    ends.all_buffers_return().await;
    Ok(())
}
