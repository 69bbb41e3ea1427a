//! The pool: its limit, waiting for it, and that no two buffers overlap.

use crate::support::*;
use futures::future::join;
use std::{pin::pin, thread};
use verbline::{
    Device, ErrorKind,
    memory::{Buffer, Pool},
};

const LIMIT: usize = 1 << 20;

fn small_device() -> Device {
    near_builder().pool_limit(LIMIT).open().expect("the near device opens")
}

/// Takes buffers of `size` bytes until the pool has no more.
pub fn exhaust(pool: &Pool, size: usize) -> Vec<Buffer> {
    let buffers = std::iter::from_fn(|| pool.try_alloc(size).ok()).collect();
    assert_fails!(pool.try_alloc(size), PoolExhausted, "raise the pool's limit");
    buffers
}

/// Takes all that the pool has, down to the last 64 bytes. A protocol may give more back at any time.
pub fn hoard(device: &verbline::Device) -> Vec<Buffer> {
    let all_of = |len| std::iter::from_fn(move || device.pool().try_alloc(len).ok());
    [65_536, 8192, 64].into_iter().flat_map(all_of).collect()
}

#[test]
fn a_buffer_is_empty_aligned_and_of_the_size_asked_for() -> Outcome {
    let device = open_device();
    for size in [0, 1, 63, 64, 65, 1000, 4096, 4097, 65_537, 1 << 20] {
        let mut buffer = device.pool().try_alloc(size)?;
        assert_eq!((buffer.len(), buffer.capacity()), (0, size));
        assert!(buffer.as_ptr().addr().is_multiple_of(64));
        buffer.extend_from_slice(&pattern(1, size));
        assert!(buffer == pattern(1, size));
    }
    assert_eq!(device.pool().usage().in_use, 0);
    Ok(())
}

#[test]
fn the_largest_buffer_has_2_gib() {
    run(async {
        let device = open_device();
        if device.capabilities().locks_memory {
            skip("it would pin 2 GiB");
        }
        let pool = device.pool();
        assert_eq!(pool.max_alloc(), 2 << 30);
        let mut front = pool.alloc(2 << 30).await?;
        assert_eq!(front.capacity(), 2 << 30);
        let mut end = front.split_off((2 << 30) - 3);
        end.extend_from_slice(b"end");
        assert!(end == b"end" && end.capacity() == 3);
        assert_fails!(pool.alloc((2 << 30) + 1).await, TooLarge, "2 GiB");
        Ok(())
    });
}

#[test]
fn a_pool_fills_up_to_its_limit_and_no_further() {
    let device = small_device();
    assert_eq!(device.pool().usage().registered, 0);
    let buffers = exhaust(device.pool(), 4096);
    let usage = device.pool().usage();
    assert_eq!(buffers.len(), LIMIT / 4096);
    assert_eq!((usage.limit, usage.registered, usage.in_use), (LIMIT, LIMIT, LIMIT));
    drop(buffers);
    assert_eq!(device.pool().usage().in_use, 0);
}

#[test]
fn a_request_that_can_never_be_met_fails_at_once() {
    run(async {
        let device = small_device();
        let (pool, mut batch) = (device.pool(), Vec::new());
        assert_fails!(pool.alloc(LIMIT + 1).await, TooLarge, "limit is 1 MiB");
        assert_fails!(pool.try_alloc(usize::MAX), TooLarge);
        assert_fails!(pool.alloc_batch(4096, 257, &mut batch).await, TooLarge, "257 buffers");
        assert_fails!(pool.try_alloc_batch(0, usize::MAX, &mut batch), TooLarge);
        assert!(batch.is_empty());
        assert_eq!(pool.alloc(pool.max_alloc()).await?.capacity(), LIMIT);
        assert_fails!(near_builder().pool_limit(1000).open(), InvalidInput, "64 KiB");
        Ok(())
    });
}

#[test]
fn memory_freed_in_one_size_serves_any_other() {
    let device = small_device();
    for size in [64, 4096, LIMIT, 256, 65_536, 64] {
        assert_eq!(exhaust(device.pool(), size).len(), LIMIT / size, "{size} bytes each");
    }
}

#[test]
fn a_pool_that_grew_in_small_steps_still_gives_its_largest_buffer() -> Outcome {
    let device = near_builder().pool_limit(5 << 20).open()?;
    drop(exhaust(device.pool(), 1024));
    let largest = device.pool().max_alloc();
    assert_eq!(device.pool().try_alloc(largest)?.capacity(), 5 << 20);
    assert!(device.pool().usage().registered <= 5 << 20);
    Ok(())
}

#[test]
fn small_buffers_that_are_kept_do_not_stand_in_the_way_of_a_large_one() -> Outcome {
    let device = near_builder().pool_limit(6 << 20).open()?;
    let (pool, mut kept, mut passing) = (device.pool(), Vec::new(), Vec::new());
    for _ in 0..10 {
        passing.push(pool.try_alloc(384 << 10)?);
        pool.try_alloc_batch(8192, 4, &mut kept)?;
    }
    drop(passing);
    assert_eq!(pool.try_alloc(3 << 20)?.capacity(), 3 << 20);
    Ok(())
}

#[test]
fn large_buffers_of_changing_sizes_share_a_registration_and_fill_the_pool() -> Outcome {
    let device = near_builder().pool_limit(6 << 20).open()?;
    let (pool, _small) = (device.pool(), device.pool().try_alloc(64)?);
    let beside = pool.try_alloc(512 << 10)?;
    drop(pool.try_alloc(3 << 20)?);
    let registered = pool.usage().registered;
    for size in [5 << 19, 3 << 20, 5 << 19] {
        drop(pool.try_alloc(size)?);
        assert_eq!(pool.usage().registered, registered);
    }
    drop(beside);
    assert_eq!(exhaust(pool, 512 << 10).len(), 11, "the small buffer costs one of twelve");
    Ok(())
}

#[test]
fn small_buffers_that_are_kept_all_over_the_pool_do_not_block_a_large_one() {
    run(async {
        let device = near_builder().pool_limit(2 << 20).open()?;
        let kept: Vec<_> = exhaust(device.pool(), 1024).into_iter().step_by(16).collect();
        assert_fails!(device.pool().try_alloc(1 << 20), PoolExhausted);
        let large = device.pool().alloc(1 << 20).await?;
        assert!(large.capacity() == 1 << 20 && large.as_ptr().addr() % 64 == 0);
        assert_eq!((device.pool().usage().overflows, kept.len()), (1, 128));

        let mut second = device.pool().alloc(1 << 20);
        assert!(poll_once(&mut second).is_pending());
        pause(50).await;
        assert!(poll_once(&mut second).is_pending(), "the limit still bounds what is allocated");
        drop((kept, large));
        Ok(second.await.map(drop)?)
    });
}

#[test]
fn a_large_request_is_not_overtaken_for_ever_by_small_ones() {
    run(async {
        let device = near_builder().pool_limit(2 << 20).open()?;
        let churn = async |task: u64| -> Outcome {
            loop {
                let _held = device.pool().alloc(64 << 10).await?;
                pause(1 + task % 5).await;
            }
        };
        let large = async {
            pause(20).await;
            Ok(device.pool().alloc(1 << 20).await.map(drop)?)
        };
        let small = async { futures::future::try_join_all((0..80).map(churn)).await.map(drop) };
        smol::future::or(large, small).await
    });
}

#[test]
fn a_request_that_waits_for_memory_of_a_later_one_does_not_block_it() {
    run(async {
        let device = near_builder().pool_limit(2 << 20).open()?;
        let held = device.pool().alloc(3 << 19).await?;
        let mut first = device.pool().alloc(3 << 19);
        assert!(poll_once(&mut first).is_pending());
        drop((device.pool().alloc(64).await?, held));
        Ok(first.await.map(drop)?)
    });
}

#[test]
fn a_spent_pool_makes_the_caller_wait_for_a_drop_on_another_thread() {
    run(async {
        let device = small_device();
        let mut held = exhaust(device.pool(), 65_536);
        let last = held.pop().expect("the pool had some");
        let address = last.as_ptr();
        let mut waiting = pin!(device.pool().alloc(65_536));
        assert!(poll_once(&mut waiting).is_pending());

        let free = async {
            pause(20).await;
            thread::spawn(|| drop(last)).join().expect("dropping does not panic");
        };
        assert_eq!(join(waiting, free).await.0?.as_ptr(), address);
        Ok(())
    });
}

#[test]
fn a_batch_is_taken_whole_or_not_at_all() {
    run(async {
        let device = small_device();
        let (pool, mut batch) = (device.pool(), Vec::new());
        let mut held = exhaust(pool, 4096);
        held.truncate(held.len() - 3);
        assert_fails!(pool.try_alloc_batch(4096, 4, &mut batch), PoolExhausted);
        assert!(poll_once(&mut pin!(pool.alloc_batch(4096, 4, &mut batch))).is_pending());
        assert_eq!((batch.len(), pool.usage().in_use), (0, LIMIT - 3 * 4096));

        pool.try_alloc_batch(4096, 2, &mut batch)?;
        let free = async {
            pause(5).await;
            pool.free_batch(&mut held);
        };
        join(pool.alloc_batch(4096, 100, &mut batch), free).await.0?;
        assert_eq!((batch.len(), held.len(), pool.usage().in_use), (102, 0, 102 * 4096));
        Ok(())
    });
}

#[test]
fn threads_that_compete_for_a_small_pool_all_finish() {
    let device = small_device();
    thread::scope(|scope| {
        for seed in 0..4 {
            let pool = device.pool();
            scope.spawn(move || {
                run(async {
                    let mut random = fastrand::Rng::with_seed(seed);
                    for _ in 0..scaled(100) {
                        let len = random.usize(..LIMIT * 3 / 4);
                        let buffer = patterned(pool, seed, len).await?;
                        thread::yield_now();
                        assert!(buffer == pattern(seed, len));
                    }
                    Ok(())
                });
            });
        }
    });
    assert_eq!(device.pool().usage().in_use, 0);
}

#[test]
fn a_batch_may_mix_the_buffers_of_several_pools() -> Outcome {
    let ends = Ends::open();
    let pools = [ends.near.pool(), ends.far.pool()];
    let mut batch =
        (0..6).map(|index| pools[index % 2].try_alloc(64)).collect::<Result<Vec<_>, _>>()?;
    batch.push(pools[0].register(vec![0u8; 10])?);
    pools[0].free_batch(&mut batch);
    assert_eq!(pools.map(|pool| pool.usage().in_use), [0, 0]);
    Ok(())
}

#[test]
fn a_buffer_outlives_its_device() -> Outcome {
    let mut buffer = open_device().pool().try_alloc(100_000)?;
    buffer.resize(100_000, 7);
    assert!(buffer.iter().all(|&byte| byte == 7));
    Ok(())
}

/// Each live buffer is filled with a tag of its own, so an overlap shows as a wrong byte.
#[test]
fn random_allocations_splits_and_frees_never_overlap() -> Outcome {
    for seed in 0..4 {
        let device = small_device();
        let (pool, mut random) = (device.pool(), fastrand::Rng::with_seed(seed));
        let mut live: Vec<(Buffer, u8)> = Vec::new();
        let tagged = |mut buffer: Buffer, tag: u8| {
            buffer.clear();
            buffer.extend_from_slice(&vec![tag; buffer.capacity()]);
            (buffer, tag)
        };
        for step in 0..scaled(4000) {
            let size = random.usize(..1 << 17) >> random.u32(..14);
            let mut new = Vec::new();
            match random.u8(..8) {
                0..3 => match pool.try_alloc_batch(size, random.usize(1..4), &mut new) {
                    Err(error) if error.kind() != ErrorKind::PoolExhausted => Err(error)?,
                    _ => {}
                },
                _ if live.is_empty() => {}
                3 => {
                    let index = random.usize(..live.len());
                    let buffer = &mut live[index].0;
                    new.push(buffer.split_off(random.usize(..=buffer.capacity())));
                }
                _ => {
                    let (buffer, tag) = live.swap_remove(random.usize(..live.len()));
                    assert!(buffer == vec![tag; buffer.capacity()], "seed {seed}, step {step}");
                }
            }
            live.extend(new.into_iter().map(|buffer| tagged(buffer, random.u8(..))));
            let usage = pool.usage();
            assert!(usage.in_use <= usage.registered && usage.registered <= LIMIT);
        }
        assert!(live.drain(..).all(|(buffer, tag)| buffer == vec![tag; buffer.capacity()]));
        assert_eq!(pool.usage().in_use, 0, "seed {seed}");
        assert_eq!(pool.try_alloc(LIMIT)?.capacity(), LIMIT, "seed {seed}");
    }
    Ok(())
}
