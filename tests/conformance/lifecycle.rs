//! Flushing, closing, aborting and resetting: every operation ends once, and gives its buffers back.

use crate::{messages::expect_in_order, settings::echo, support::*};
use futures::{SinkExt, StreamExt, future::join_all, join, stream::FusedStream};
use std::{
    any::Any,
    sync::atomic::{AtomicUsize, Ordering},
};
use verbline::{ErrorKind, info::FabricKind, memory::Access, queue::*};

on_each_transport!(
    flushing_waits_for_all_that_was_queued,
    closing_sends_all_that_was_queued_and_then_stops,
    closing_an_unused_queue_pair_succeeds,
    aborting_ends_posted_and_waiting_receives,
    aborting_wakes_every_reader,
    a_closed_queue_pair_refuses_work_with_the_buffers,
    aborting_keeps_what_had_arrived_and_purging_frees_it,
    a_reset_queue_pair_is_as_new,
    dropping_with_work_in_flight_returns_every_buffer,
    a_busy_neighbour_is_not_disturbed_by_closing,
);

async fn flushing_waits_for_all_that_was_queued<T: Tested>() -> Outcome {
    let (near, far) =
        Ends::open().link::<T>(|near| near.send_depth(4), |far| far.receive_ring(8)).await?;
    near.flush().await?;
    let mut batch = near.tell_each(numbered_batch(near.pool(), 0..50).await?);
    near.flush().await?;
    assert_eq!(near.device().poller().counters().requests, 50);
    // The poller makes a task yield now and then, so one poll may be in vain.
    assert!(poll_once(&mut batch).is_ready() || poll_once(&mut batch).is_ready());
    expect_in_order(&far, 50).await
}

async fn closing_sends_all_that_was_queued_and_then_stops<T: Tested>() -> Outcome {
    let (near, far) =
        Ends::open().link::<T>(|near| near.send_depth(4), |far| far.receive_ring(8)).await?;
    let batch = near.tell_each(numbered_batch(near.pool(), 0..50).await?);
    let (closed, read) = join!(near.close(), expect_in_order(&far, 50));
    closed?;
    assert_eq!(batch.await?.len(), 50);
    assert_fails!(near.flush().await, Closed);
    near.close().await?;
    read
}

async fn closing_an_unused_queue_pair_succeeds<T: Tested>() -> Outcome {
    let pair = Ends::open().builders::<T>().0.build()?;
    pair.close().await?;
    assert_eq!(pair.closed().await.kind(), ErrorKind::Closed);
    Ok(())
}

async fn aborting_ends_posted_and_waiting_receives<T: Tested>() -> Outcome {
    let (_near, far) = Ends::open().link::<T>(|near| near, |far| far.receive_depth(4)).await?;
    let buffers = numbered_batch(far.pool(), 0..10).await?;
    let addresses: Vec<_> = buffers.iter().map(|buffer| buffer.as_ptr()).collect();
    let receives = join_all(buffers.into_iter().map(|buffer| far.recv_into(buffer)));
    let (outcomes, ()) = join!(receives, far.abort());
    let returned = outcomes.into_iter().map(|outcome| assert_fails!(outcome, Closed));
    assert!(returned.map(|failed| failed.into_buffers().as_ptr()).eq(addresses));
    assert_eq!(far.pool().usage().in_use, 0);
    Ok(())
}

async fn aborting_wakes_every_reader<T: Tested>() -> Outcome {
    let (_near, far) = Ends::open().rings::<T>().await?;
    let (mut stream, mut messages) = (far.messages(), Vec::new());
    let close = async {
        pause(10).await;
        far.abort().await;
    };
    let (single, batch, streamed, cause, ()) =
        join!(far.recv(), far.recv_batch(&mut messages, 8), stream.next(), far.closed(), close);
    assert_fails!(single, Closed);
    assert_fails!(batch, Closed);
    assert_fails!(streamed.expect("the error comes before the end"), Closed);
    assert!(stream.next().await.is_none() && stream.is_terminated());
    assert_eq!(cause.kind(), ErrorKind::Closed);
    Ok(())
}

async fn a_closed_queue_pair_refuses_work_with_the_buffers<T: Tested>() -> Outcome {
    let (near, _far) = Ends::open().lists::<T>().await?;
    near.abort().await;
    near.abort().await;
    let buffer = assert_fails!(near.tell(numbered(near.pool(), 7).await?).await, Closed);
    let buffer = assert_fails!(near.recv_into(buffer.into_buffers()).await, Closed).into_buffers();
    assert_eq!(serial_of(&buffer), 7);
    assert_eq!(assert_fails!(near.tell_each(vec![buffer]).await, Closed).into_buffers().len(), 1);
    assert_fails!(near.sink().send(near.message(())).await, Closed);
    assert_fails!(near.flush().await, Closed);
    Ok(())
}

async fn aborting_keeps_what_had_arrived_and_purging_frees_it<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().rings::<T>().await?;
    near.tell_each(numbered_batch(near.pool(), 0..5).await?).await?;
    eventually("all have arrived", || far.device().poller().counters().receives == 5).await;
    far.abort().await;
    expect_in_order(&far, 2).await?;
    assert_ne!(far.pool().usage().in_use, 0);
    far.purge().await;
    assert_fails!(far.recv().await, Closed);
    assert_eq!(far.pool().usage().in_use, 0);
    Ok(())
}

async fn a_reset_queue_pair_is_as_new<T: Tested>() -> Outcome {
    let (mut near, mut far) = Ends::open().rings::<T>().await?;
    for _ in 0..3 {
        let poller = far.device().poller().clone();
        let received = poller.counters().receives;
        near.tell(numbered(near.pool(), 999).await?).await?;
        eventually("a message is unread", || poller.counters().receives > received).await;
        let before = near.address();
        near.reset().await?;
        far.reset().await?;
        assert_ne!(near.address(), before);
        (near, far) = link(near.pair, far.pair).await?;
        echo(&near, &far).await?;
    }
    Ok(())
}

async fn dropping_with_work_in_flight_returns_every_buffer<T: Tested>() -> Outcome {
    let ends = Ends::open();
    for round in 0..10 {
        let ring = |near: QueuePairBuilder<T>| near.receive_ring(500).send_depth(16);
        let (near, far) = ends.link(ring, |far| far).await?;
        for _ in 0..round {
            drop(far.recv_into(far.pool().alloc(500).await?));
            drop(far.tell(patterned(far.pool(), 1, 500).await?));
        }
        drop(near.tell_each(numbered_batch(near.pool(), 0..40).await?));
        if round % 2 == 0 {
            drop((near, far))
        } else {
            drop((far, near))
        }
        ends.all_buffers_return().await;
    }
    Ok(())
}

/// Slots and queue numbers are reused at once, so a late completion would hit the next in line.
async fn a_busy_neighbour_is_not_disturbed_by_closing<T: Tested>() -> Outcome {
    let ends = Ends::open();
    let (near, far) = ends.rings::<T>().await?;
    for _ in 0..scaled(20) {
        let (passing, its_peer) = ends.rings::<T>().await?;
        drop(passing.tell_each(vec![(); 30]));
        drop(its_peer.tell_each(vec![(); 30]));
        drop((passing, its_peer));
        echo(&near, &far).await?;
    }
    Ok(())
}

#[test]
fn closing_ends_each_send_once_whether_posted_or_waiting() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) = Ends::open().link::<Rc>(|near| near.send_depth(8), |far| far).await?;
        let receives = join_all([(); 3].map(|()| far.recv_into(far.pool().try_alloc(8).unwrap())));
        let first = near.post_batch(numbered_batch(near.pool(), 0..3).await?);
        let rest = numbered_batch(near.pool(), 3..30).await?;
        let sends = join_all(rest.into_iter().map(|message| near.send(message)));
        assert_eq!(join!(receives, first).1?.len(), 3);

        let (outcomes, ()) = join!(sends, near.abort());
        let returned = outcomes.into_iter().map(|outcome| assert_fails!(outcome, Closed));
        assert!(returned.map(|failed| serial_of(&failed.into_buffers())).eq(3..30));
        assert_eq!(near.pool().usage().in_use, 0);
        Ok(())
    });
}

#[test]
fn a_batch_that_is_cut_short_tells_how_far_it_got() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) =
            Ends::open().link::<Rc>(|near| near.signal_interval(1), |far| far).await?;
        let batch = near.post_batch(numbered_batch(near.pool(), 0..10).await?);
        for _ in 0..4 {
            far.recv_into(far.pool().alloc(8).await?).await?;
        }
        eventually("some have completed", || near.device().poller().counters().completions > 0)
            .await;
        near.abort().await;
        let failed = assert_fails!(batch.await, Closed);
        // The last acknowledgements may have been on their way.
        assert!((1..=4).contains(&failed.completed()), "{}", failed.completed());
        assert!(failed.into_buffers().iter().map(|buffer| serial_of(buffer)).eq(0..10));
        Ok(())
    });
}

#[test]
fn a_software_fabric_counts_the_unsignalled_successes_of_a_batch_that_is_cut_short() {
    run(async {
        let ends = Ends::open();
        if ends.near.fabric() == FabricKind::Verbs {
            skip("a card does not tell of unsignalled successes");
        }
        let (near, far) = ends.lists::<Rc>().await?;
        let answer = near.recv_into(near.pool().alloc(8).await?);
        let batch = near.post_batch(numbered_batch(near.pool(), 0..10).await?);
        for _ in 0..4 {
            far.recv_into(far.pool().alloc(8).await?).await?;
        }
        // The acknowledgements do not come after this.
        far.tell(()).await?;
        answer.await?;
        near.abort().await;
        assert_eq!(assert_fails!(batch.await, Closed).completed(), 4);
        Ok(())
    });
}

#[test]
fn closing_with_nothing_queued_succeeds_although_it_stops_at_that_moment() {
    run(async {
        let ends = Ends::open();
        for round in 0..scaled(300) {
            let (near, _far) = ends.lists::<Rc>().await?;
            let arrived = AtomicUsize::new(0);
            // Threads that spin leave together, which those that a `Barrier` wakes do not.
            let meet = |lag| {
                arrived.fetch_add(1, Ordering::AcqRel);
                while arrived.load(Ordering::Acquire) < 2 {
                    std::thread::yield_now();
                }
                (0..lag).for_each(|_| std::hint::spin_loop());
            };
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    meet(round % 64);
                    block_on(near.abort());
                });
                meet(0);
                block_on(near.close())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_peer_that_vanishes_fails_what_is_sent_to_it() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let receive = near.recv_into(near.pool().alloc(64).await?);
        let batch = near.post_batch(numbered_batch(near.pool(), 0..300).await?);
        drop(far);
        let (received, sent) = join!(receive, batch);
        let (received, sent) = (received.expect_err("none came"), sent.expect_err("none went"));
        assert!(matches!(sent.kind(), ErrorKind::PeerLost | ErrorKind::Disconnected), "{sent}");
        assert_eq!((received.kind(), near.closed().await.kind()), (sent.kind(), sent.kind()));
        assert_eq!((sent.completed(), sent.into_buffers().len()), (0, 300));
        Ok(())
    });
}

#[test]
fn closing_or_resetting_before_connecting_works() {
    run(async {
        let (near, far) = Ends::open().builders::<Rc>();
        let (near, far) = (near.receive_ring(8).build()?, far.receive_ring(8).build()?);
        near.abort().await;
        assert_fails!(near.connect(&far.address()).await, Closed);
        near.reset().await?;
        far.reset().await?;
        let (near, far) = link(near, far).await?;
        echo(&near, &far).await
    });
}

#[test]
fn handles_may_be_dropped_in_any_order() {
    run(async {
        for seed in 0..scaled(30) as u64 {
            let ends = Ends::open();
            let (near, far) = ends.rings::<Rc>().await?;
            let (datagrams, peer) = ends.rings::<Ud>().await?;
            let window = patterned(far.pool(), 1, 5000).await?;
            let window = far.pool().open_window(window, Access::READ)?;
            drop(near.read(near.pool().alloc(5000).await?, window.remote()));
            drop(near.post_batch(numbered_batch(near.pool(), 0..20).await?));
            datagrams.tell(numbered(near.pool(), 5).await?).await?;
            let message = peer.recv().await?;

            let mut handles: Vec<Box<dyn Any>> = vec![
                Box::new(near.sink::<()>()),
                Box::new(far.messages()),
                Box::new(ends.near.events()),
                Box::new(ends.near.pool().clone()),
                Box::new(ends.far.poller().clone()),
                Box::new(datagrams.route),
                Box::new(datagrams.pair),
                Box::new(ends.near),
                Box::new(ends.far),
                Box::new(window),
                Box::new(near),
                Box::new(far),
                Box::new(peer),
            ];
            fastrand::Rng::with_seed(seed).shuffle(&mut handles);
            drop(handles);
            assert_eq!(serial_of(&message), 5, "seed {seed}");
        }
        Ok(())
    });
}

#[test]
fn closing_fails_if_any_request_that_waited_for_room_does() {
    run(async {
        needs(Feature::RnrRetry);
        let (near, far) = Ends::open().link::<Rc>(|near| near.send_depth(1), |far| far).await?;
        let sends: Vec<_> = (0..3).map(|_| near.send(())).collect();
        let take_two = async {
            for _ in 0..2 {
                far.recv_into(()).await?;
            }
            pause(50).await;
            far.abort().await;
            Outcome::Ok(())
        };
        let (closed, taken) = futures::join!(near.close(), take_two);
        assert!(closed.is_err() && futures::future::join_all(sends).await[2].is_err());
        taken
    });
}
