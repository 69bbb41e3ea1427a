//! The steady path makes no heap allocation, and registers nothing.

use crate::support::*;
use futures::{SinkExt, StreamExt, future::try_join};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    pin::pin,
};
use verbline::{
    Wait,
    memory::{Access, BufferList},
    queue::*,
};

on_each_transport!(single_messages, batches, a_sink_and_a_stream, lists_of_buffers);

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });
thread_local!(static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) });

/// Counts for each thread, as other tests run meanwhile.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work. Growing and zeroing go through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() + layout.size());
        // SAFETY: the caller's terms.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's terms.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Both ends on one poller that no other thread turns, so that all its work is counted.
pub fn ends_on_this_thread() -> Outcome<Ends> {
    let device = near_builder().hosted().wait(Wait::Spin).open()?;
    Ok(Ends { near: device.clone(), far: device })
}

/// The allocations of a run of rounds, once queues and the pool have grown to their working size.
async fn steady_allocations(ends: &Ends, mut round: impl AsyncFnMut() -> Outcome) -> Outcome<u64> {
    let tally = || ALLOCATIONS.get() + ends.near.pool().usage().registered as u64;
    let (rounds, mut least) = (scaled(300), u64::MAX);
    for _ in 0..4 {
        let before = tally();
        for _ in 0..rounds {
            round().await?;
        }
        least = least.min(tally() - before);
        if least == 0 {
            break;
        }
    }
    Ok(least)
}

pub async fn expect_no_allocation(ends: &Ends, round: impl AsyncFnMut() -> Outcome) -> Outcome {
    assert_eq!(steady_allocations(ends, round).await?, 0);
    Ok(())
}

#[test]
fn the_count_sees_an_allocation_in_one_round_of_ten() {
    run(async {
        let mut rounds = 0;
        let round = async || {
            rounds += 1;
            std::hint::black_box(vec![0u8; usize::from(rounds % 10 == 0)]);
            Ok(())
        };
        assert_eq!(steady_allocations(&ends_on_this_thread()?, round).await?, scaled(30) as u64);
        Ok(())
    });
}

async fn single_messages<T: Tested>() -> Outcome {
    let ends = ends_on_this_thread()?;
    let (near, far) = ends.rings::<T>().await?;
    expect_no_allocation(&ends, async || {
        for payload in [&[1; 8][..], &[2; 1000]] {
            near.tell(near.pool().copy_from_slice(payload).await?).await?;
            far.tell(far.recv().await?.into_buffers().freeze()).await?;
            assert_eq!(*near.recv().await?, payload);
        }
        Ok(())
    })
    .await
}

async fn batches<T: Tested>() -> Outcome {
    let ends = ends_on_this_thread()?;
    let (near, far) = ends.rings::<T>().await?;
    let (mut buffers, mut batch, mut messages) = (Vec::new(), Vec::new(), Vec::new());
    expect_no_allocation(&ends, async || {
        near.pool().alloc_batch(64, 16, &mut buffers).await?;
        buffers.iter_mut().for_each(|buffer| buffer.resize(64, 3));
        batch.extend(buffers.drain(..).map(|buffer| near.message(buffer)));
        batch = near.post_batch(std::mem::take(&mut batch)).await?;
        buffers.extend(batch.drain(..).map(Request::into_buffers));
        near.pool().free_batch(&mut buffers);
        while messages.len() < 16 {
            far.recv_batch(&mut messages, 16).await?;
        }
        assert!(messages.drain(..).all(|message| *message == [3; 64]));
        Ok(())
    })
    .await
}

async fn a_sink_and_a_stream<T: Tested>() -> Outcome {
    let ends = ends_on_this_thread()?;
    let (near, far) = ends.link::<T>(|near| near.send_depth(4), |far| far.receive_ring(8)).await?;
    let (mut sink, mut stream) = (near.sink(), far.messages());
    expect_no_allocation(&ends, async || {
        for serial in 0..10 {
            sink.feed(near.message(numbered(near.pool(), serial).await?)).await?;
        }
        sink.flush().await?;
        for serial in 0..10 {
            assert_eq!(serial_of(&stream.next().await.expect("it goes on")?), serial);
        }
        Ok(())
    })
    .await
}

async fn lists_of_buffers<T: Tested>() -> Outcome {
    let ends = ends_on_this_thread()?;
    let (near, far) = ends.lists::<T>().await?;
    let count = (ends.near.capabilities().max_receive_segments - usize::from(T::DATAGRAMS)).min(4);
    expect_no_allocation(&ends, async || {
        let (mut source, mut target) = (BufferList::new(), BufferList::new());
        for _ in 0..count {
            source.push(near.pool().copy_from_slice(&[4; 100]).await?);
            target.push(far.pool().alloc(100).await?);
        }
        let receive = far.recv_into(target);
        let (message, _) = try_join(receive, near.tell(source)).await?;
        assert_eq!(message.total_len(), count * 100);
        Ok(())
    })
    .await
}

#[test]
fn one_sided_requests_and_large_sends() {
    run(async {
        let ends = ends_on_this_thread()?;
        let (near, far) = ends.require("atomics", |has| has.atomics).lists::<Rc>().await?;
        let access = Access::READ | Access::WRITE | Access::ATOMIC;
        let window = crate::one_sided::window_of(&far, 20_000, access).await?;
        expect_no_allocation(&ends, async || {
            let buffer = near.read(near.pool().alloc(20_000).await?, window.remote()).await?;
            let buffer = near.write(buffer, window.remote()).await?;
            near.fetch_add(window.remote(), 1).await?;
            try_join(far.recv_into(far.pool().alloc(20_000).await?), near.send(buffer)).await?;
            Ok(())
        })
        .await
    });
}

#[test]
fn a_shared_receive_queue() {
    run(async {
        let ends = ends_on_this_thread()?;
        ends.require("shared receive queues", |has| has.shared_receive_queues);
        let shared = ends.far.shared_receive_queue::<Rc>(8, 16)?;
        let (near, _far) = ends.link(|near| near, |far| far.shared_receives(&shared)).await?;
        expect_no_allocation(&ends, async || {
            near.send(numbered(near.pool(), 5).await?).await?;
            assert_eq!(serial_of(&shared.recv().await?.1), 5);
            Ok(())
        })
        .await
    });
}

#[test]
fn replies_to_the_source_of_a_datagram() {
    run(async {
        let ends = ends_on_this_thread()?;
        ends.require("source addresses", |has| has.datagram_sources);
        let (near, far) = ends.rings::<Ud>().await?;
        expect_no_allocation(&ends, async || {
            near.tell(()).await?;
            far.send_to((), &far.address_handle(far.recv().await?.source()).await?).await?;
            near.recv().await?;
            Ok(())
        })
        .await
    });
}

#[test]
fn cancelled_flushes_do_not_pile_up_behind_a_send_that_waits() {
    run(async {
        needs(Feature::RnrRetry);
        let ends = ends_on_this_thread()?;
        // The far end posts no receive.
        let (near, _far) = ends.lists::<Rc>().await?;
        let _waiting = near.tell(());
        let cancel_flushes = |count| {
            (0..count).for_each(|_| assert!(poll_once(&mut pin!(near.flush())).is_pending()));
        };
        cancel_flushes(10);
        let before = ALLOCATED_BYTES.get();
        cancel_flushes(scaled(5000));
        let grown = ALLOCATED_BYTES.get() - before;
        assert!(grown < 16 * scaled(5000), "{grown} bytes");
        Ok(())
    });
}
