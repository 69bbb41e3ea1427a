//! WRITE, READ and atomics that succeed. `windows` has those that must not.

use crate::support::*;
use bytes::Buf;
use futures::{SinkExt, future::try_join_all};
use std::sync::atomic::Ordering;
use verbline::{
    memory::{Access, BufferList, Window},
    queue::*,
};

on_transports! {
    a_write_changes_its_slice_and_nothing_else: rc Rc, uc Uc;
    a_write_with_immediate_uses_up_a_receive: rc Rc, uc Uc;
}

/// A window on `end`'s device that holds `pattern(0, len)`.
pub async fn window_of<T: Tested>(end: &End<T>, len: usize, access: Access) -> Outcome<Window> {
    Ok(end.pool().open_window(patterned(end.pool(), 0, len).await?, access)?)
}

/// A link, and at its far end a window of 64 zeros that allows everything.
pub async fn counters() -> Outcome<(End<Rc>, End<Rc>, Window)> {
    let (near, far) = Ends::open().require("atomics", |has| has.atomics).rings::<Rc>().await?;
    let zeros = far.pool().copy_from_slice(&[0; 64]).await?;
    let window = far.pool().open_window(zeros, Access::READ | Access::WRITE | Access::ATOMIC)?;
    Ok((near, far, window))
}

async fn a_write_changes_its_slice_and_nothing_else<T: Tested + Connected>() -> Outcome {
    let (near, far) = Ends::open().rings::<T>().await?;
    let window = window_of(&far, 100_000, Access::WRITE).await?;
    let mut expected = pattern(0, 100_000);
    for (offset, len) in [(0, 1), (5, 0), (7, 9), (99_999, 1), (4090, 5000), (20_001, 70_000)] {
        let mut front = patterned(near.pool(), 1, len).await?;
        let back = front.split_off(len / 3);
        near.write((front, back), window.remote().slice(offset as u64, len as u64)?).await?;
        expected[offset..][..len].copy_from_slice(&pattern(1, len));
    }
    // A send arrives after the WRITEs before it.
    near.tell(()).await?;
    assert_eq!(far.recv().await?.written(), None, "a plain WRITE uses up no receive");
    assert!(window.revoke().await? == expected);
    Ok(())
}

async fn a_write_with_immediate_uses_up_a_receive<T: Tested + Connected>() -> Outcome {
    needs(Feature::ImmediateData);
    let (near, far) = Ends::open().link::<T>(|near| near, |far| far.receive_ring(0)).await?;
    let window = window_of(&far, 20_000, Access::WRITE).await?;
    for len in [0, 10, 20_000] {
        let write = Write::new(patterned(near.pool(), 2, len).await?, window.remote());
        near.post(write.immediate(0x0a0b_0c0d)).await?;
        let notice = far.recv().await?;
        assert_eq!((notice.immediate(), notice.written()), (Some(0x0a0b_0c0d), Some(len)));
        assert!(notice.is_empty());
        let mut landed = vec![0; len];
        window.read(0, &mut landed)?;
        assert!(landed == pattern(2, len));
    }
    Ok(())
}

#[test]
fn a_read_brings_its_slice() {
    run(async {
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let window = window_of(&far, 300_000, Access::READ).await?;
        let expected = pattern(0, 300_000);
        for (offset, len) in [(0, 1), (5, 0), (3, 13), (299_999, 1), (4090, 5000), (0, 300_000)] {
            let stale = patterned(near.pool(), 9, len + 10).await?;
            let read = near.read(stale, window.remote().slice(offset as u64, len as u64)?).await?;
            assert!(read == expected[offset..][..len], "{len} bytes at {offset}");
        }
        Ok(())
    });
}

#[test]
fn a_read_scatters_as_far_as_the_device_allows() {
    run(async {
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let window = window_of(&far, 20, Access::READ).await?;
        let list: BufferList = numbered_batch(near.pool(), 0..3).await?.into_iter().collect();
        let read = near.read(list, window.remote()).await;
        if near.device().capabilities().max_read_segments < 3 {
            assert_eq!(assert_fails!(read, TooManySegments).into_buffers().len(), 3);
        } else {
            assert!(read?.iter().map(|buffer| &buffer[..]).eq(pattern(0, 20).chunks(8)));
        }
        Ok(())
    });
}

#[test]
fn more_reads_than_the_peer_serves_at_once_wait_their_turn() {
    run(async {
        let (near, far) = Ends::open().link::<Rc>(|near| near, |far| far.max_reads(1)).await?;
        let window = window_of(&far, 3000, Access::READ).await?;
        let mut batch = Vec::new();
        for row in 0..300 {
            batch.push(Read::new(
                near.pool().alloc(10).await?,
                window.remote().slice(row * 10, 10)?,
            ));
        }
        let rows = near.post_batch(batch).await?.into_iter().map(Read::into_buffers);
        assert!(rows.flat_map(|row| row.to_vec()).eq(pattern(0, 3000)));
        Ok(())
    });
}

#[test]
fn writes_share_doorbells_like_sends() {
    run(async {
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let window = window_of(&far, 8 * 200, Access::WRITE).await?;
        let mut sink = near.sink();
        for serial in 0..200 {
            let slot = window.remote().slice(serial as u64 * 8, 8)?;
            sink.feed(Write::new(numbered(near.pool(), serial).await?, slot)).await?;
        }
        sink.flush().await?;
        assert!(window.revoke().await?.chunks(8).map(serial_of).eq(0..200));
        let counters = near.device().poller().counters();
        assert!(counters.requests == 200 && counters.doorbells < 200, "{counters:?}");
        Ok(())
    });
}

#[test]
fn a_read_sees_the_write_before_it_and_not_the_fenced_one_after() {
    run(async {
        const LEN: usize = 40_000;
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let window = window_of(&far, LEN, Access::READ | Access::WRITE).await?;
        let (pool, remote) = (near.pool(), window.remote());
        for seed in [1, 3, 5] {
            let (before, after) = (patterned(pool, seed, LEN), patterned(pool, seed + 1, LEN));
            let (before, room, after) = (before.await?, pool.alloc(LEN).await?, after.await?);
            let (first, read) = (near.write(before, remote), near.read(room, remote));
            near.post(Write::new(after, remote).fenced()).await?;
            first.await?;
            assert!(read.await? == pattern(seed, LEN));
        }
        assert!(window.revoke().await? == pattern(6, LEN));
        Ok(())
    });
}

#[test]
fn atomics_give_the_value_from_before() {
    run(async {
        let (near, _far, window) = counters().await?;
        let word = window.remote().slice(8, 8)?;
        window.atomic_u64(8)?.store(0x0102_0304_0506_0708, Ordering::SeqCst);
        assert_eq!(near.fetch_add(word, 0xf8).await?, 0x0102_0304_0506_0708);
        assert_eq!(near.compare_swap(word, 1, 2).await?, 0x0102_0304_0506_0800);
        assert_eq!(
            near.compare_swap(word, 0x0102_0304_0506_0800, u64::MAX).await?,
            0x0102_0304_0506_0800
        );
        assert_eq!(near.fetch_add(word, 3).await?, u64::MAX);
        assert_eq!(window.atomic_u64(8)?.load(Ordering::SeqCst), 2);
        let buffer = window.revoke().await?;
        assert!(buffer[..8].iter().chain(&buffer[16..]).all(|&byte| byte == 0));
        Ok(())
    });
}

#[test]
fn additions_from_several_queue_pairs_each_see_another_value() {
    run(async {
        let (first, far, window) = counters().await?;
        let ends = Ends { near: first.device().clone(), far: far.device().clone() };
        let links = try_join_all((0..3).map(|_| ends.lists::<Rc>())).await?;
        let mut batches = Vec::new();
        for (near, _) in &links {
            let buffers = numbered_batch(near.pool(), 0..100).await?;
            let add = |buffer| Atomic::fetch_add(buffer, window.remote(), 1);
            batches.push(near.post_batch(buffers.into_iter().map(add).collect()));
        }
        let done = try_join_all(batches).await?.into_iter().flatten();
        let mut seen: Vec<_> = done.map(|atomic| atomic.into_buffers().get_u64_ne()).collect();
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..300));
        Ok(())
    });
}

#[test]
fn a_window_may_lie_in_the_users_own_memory_at_any_alignment() {
    run(async {
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let mut middle = far.pool().register(pattern(0, 10_000))?;
        let (front, end) = (middle.split_to(3), middle.split_off(9990));
        let window = far.pool().open_window(middle, Access::READ | Access::WRITE)?;
        window.write(1, b"owner")?;
        near.write(near.pool().copy_from_slice(b"peer").await?, window.remote().slice(9986, 4)?)
            .await?;
        let read = near.read(near.pool().alloc(9990).await?, window.remote()).await?;

        let mut expected = pattern(0, 10_000);
        expected[4..9].copy_from_slice(b"owner");
        expected[9989..9993].copy_from_slice(b"peer");
        assert!(read == expected[3..9993]);
        drop((front, end));
        assert!(window.revoke().await?.into_memory::<Vec<u8>>().expect("it is alone") == expected);
        Ok(())
    });
}
