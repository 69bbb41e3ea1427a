//! A full queue or pool makes the caller wait, and nothing grows meanwhile.

use crate::{messages::expect_in_order, pool::exhaust, support::*};
use futures::{SinkExt, join};
use std::cell::Cell;
use verbline::queue::*;

on_each_transport!(a_sender_that_spends_the_pool_is_refilled_by_its_own_completions);

#[test]
fn a_reader_that_pauses_holds_up_the_sink() {
    run(async {
        needs(Feature::RnrRetry);
        let ring = |far: QueuePairBuilder<Rc>| far.receive_ring(8).receive_depth(8);
        let (near, far) = Ends::open().link(|near| near.send_depth(16), ring).await?;
        let fed = Cell::new(0);
        let feed = async {
            let mut sink = near.sink();
            for serial in 0..200 {
                sink.feed(numbered(near.pool(), serial).await?).await?;
                fed.set(serial + 1);
            }
            sink.flush().await
        };
        let read = async {
            eventually("the send queue is full", || fed.get() >= 16).await;
            pause(50).await;
            assert!(fed.get() <= 16 + 8, "{} were taken", fed.get());
            assert!(far.pool().usage().in_use <= 8 * 64);
            expect_in_order(&far, 200).await
        };
        let (fed, read) = join!(feed, read);
        fed?;
        read
    });
}

async fn a_sender_that_spends_the_pool_is_refilled_by_its_own_completions<T: Tested>() -> Outcome {
    let near = near_builder().pool_limit(64 << 10).open()?;
    let ends = Ends { near, far: far_builder().open()? };
    let (near, far) = ends.link::<T>(|near| near, |far| far.receive_ring(8)).await?;
    let mut sink = near.sink();
    for serial in 0..50 {
        let mut buffer = near.pool().alloc(32 << 10).await?;
        buffer.extend_from_slice(&usize::to_le_bytes(serial));
        sink.feed(near.message(buffer)).await?;
    }
    expect_in_order(&far, 50).await
}

#[test]
fn a_ring_that_finds_the_pool_spent_goes_on_when_buffers_return() {
    run(async {
        needs(Feature::RnrRetry);
        let ends = Ends::with(|builder| builder.pool_limit(64 << 10));
        let ring = |far: QueuePairBuilder<Rc>| far.receive_ring(4096).receive_depth(4);
        let (near, far) = ends.link(|near| near, ring).await?;
        let mut held = exhaust(far.pool(), 4096);
        let batch = near.post_batch(numbered_batch(near.pool(), 0..20).await?);
        for _ in 0..4 {
            held.push(far.recv().await?.into_buffers());
        }
        for serial in 4..20 {
            pause(2).await;
            assert!(far.try_recv()?.is_none());
            let spare = held.pop();
            let free = async { std::thread::spawn(|| drop(spare)).join() };
            let message = join!(far.recv(), free).0?;
            assert_eq!(serial_of(&message), serial);
            held.push(message.into_buffers());
        }
        assert_eq!(batch.await?.len(), 20);
        Ok(())
    });
}
