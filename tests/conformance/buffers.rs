//! Buffers: reading, writing, splitting and freezing them, and memory that the user owns.

use crate::support::*;
use bytes::{Buf, BufMut, Bytes};
use memmap2::{Mmap, MmapMut};
use rustix::fs::{MemfdFlags, memfd_create};
use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    ptr::NonNull,
    sync::Arc,
};
use verbline::{memory::Access, queue::Rc};

#[test]
fn a_buffer_is_written_and_read_through_the_bytes_traits() -> Outcome {
    let mut buffer = open_device().pool().try_alloc(32)?;
    buffer.put_u32(0xdead_beef);
    buffer.put_bytes(7, 3);
    buffer.put(&b"tail"[..]);
    assert_eq!((buffer.remaining(), buffer.remaining_mut()), (11, 21));
    assert_eq!(buffer.get_u32(), 0xdead_beef);
    assert_eq!(buffer, b"\x07\x07\x07tail");
    assert_eq!((buffer.capacity(), buffer.remaining_mut()), (28, 21));
    Ok(())
}

#[test]
fn writing_past_the_capacity_is_an_error() -> Outcome {
    let mut buffer = open_device().pool().try_alloc(8)?;
    write!(buffer, "n={}", 42)?;
    let error = buffer.write_all(b"too long").expect_err("only four bytes fit");
    assert_eq!(error.kind(), io::ErrorKind::WriteZero);
    assert_eq!(buffer, b"n=42too ");
    Ok(())
}

#[test]
#[should_panic(expected = "do not fit")]
fn extending_past_the_capacity_panics() {
    open_device().pool().try_alloc(3).expect("the pool is new").extend_from_slice(b"four");
}

#[test]
fn parts_share_the_memory_which_returns_with_the_last() {
    run(async {
        let device = open_device();
        let mut middle = device.pool().copy_from_slice(b"front-middle-end").await?;
        let (start, key) = (middle.as_ptr(), middle.local_key());
        let (front, end) = (middle.split_to(6), middle.split_off(7));
        assert!(front == b"front-" && middle == b"middle-" && end == b"end");
        assert_eq!((front.as_ptr(), end.as_ptr()), (start, start.wrapping_add(13)));
        assert_eq!((front.local_key(), end.local_key()), (key, key));

        let front = middle.try_unsplit(front).expect_err("it does not follow");
        middle.try_unsplit(end).expect("it follows");
        assert_eq!(middle, b"middle-end");
        drop(middle);
        assert_ne!(device.pool().usage().in_use, 0);
        drop(front);
        assert_eq!(device.pool().usage().in_use, 0);
        Ok(())
    });
}

#[test]
fn neighbours_in_the_pool_do_not_unsplit() -> Outcome {
    let mut batch = Vec::new();
    open_device().pool().try_alloc_batch(64, 2, &mut batch)?;
    batch.sort_by_key(|buffer| buffer.as_ptr());
    let second = batch.remove(1);
    batch[0].resize(64, 0);
    assert!(batch[0].try_unsplit(second).is_err());
    Ok(())
}

#[test]
fn a_frozen_buffer_thaws_only_when_it_is_alone() {
    run(async {
        let device = open_device();
        let frozen = device.pool().copy_from_slice(b"to everyone").await?.freeze();
        let (start, tail) = (frozen.as_ptr(), frozen.slice(3..));
        assert_eq!((&tail[..], tail.as_ptr()), (&b"everyone"[..], start.wrapping_add(3)));
        let frozen = frozen.try_into_mut().expect_err("a slice is alive");
        drop(tail);

        let bytes = Bytes::from(frozen.try_into_mut().expect("it is alone"));
        assert_eq!((&bytes[..], bytes.as_ptr()), (&b"to everyone"[..], start));
        drop(bytes);
        assert_eq!(device.pool().usage().in_use, 0);
        Ok(())
    });
}

#[test]
fn clones_dropped_on_many_threads_free_the_buffer_once() -> Outcome {
    let device = open_device();
    for _ in 0..scaled(50) {
        let frozen = device.pool().try_alloc(64)?.freeze();
        std::thread::scope(|scope| {
            for clone in vec![frozen; 3] {
                scope.spawn(move || (0..100).for_each(|_| drop(clone.clone())));
            }
        });
        assert_eq!(device.pool().usage().in_use, 0);
        let both = (device.pool().try_alloc(64)?, device.pool().try_alloc(64)?);
        assert_ne!(both.0.as_ptr(), both.1.as_ptr());
    }
    Ok(())
}

#[test]
fn a_registered_vec_comes_back_whole() -> Outcome {
    let device = open_device();
    let memory = pattern(1, 10_000);
    let start = memory.as_ptr();
    let mut buffer = device.pool().register(memory)?;
    assert_eq!((buffer.as_ptr(), buffer.len()), (start, 10_000));
    assert_eq!(device.pool().usage().registered, 0, "it does not count against the limit");

    let part = buffer.split_to(100);
    let buffer = buffer.into_memory::<Vec<u8>>().expect_err("a part is alive");
    drop(part);
    let buffer = buffer.into_memory::<Box<[u8]>>().expect_err("it is of another type");
    let memory: Vec<u8> = buffer.into_memory().expect("it is alone");
    assert!(memory.as_ptr() == start && memory == pattern(1, 10_000));

    assert!(device.pool().try_alloc(8)?.into_memory::<Vec<u8>>().is_err());
    assert_fails!(device.pool().register(Vec::<u8>::new()), InvalidInput, "0 bytes");
    Ok(())
}

#[test]
fn read_only_memory_never_thaws() -> Outcome {
    let shared = open_device().pool().register_read_only(pattern(2, 100))?;
    assert!(shared.try_into_mut().is_err());
    Ok(())
}

#[test]
fn one_mapped_file_is_sent_straight_into_another() {
    run(async {
        const LEN: usize = 100_000;
        let file = || memfd_create("conformance", MemfdFlags::CLOEXEC).map(File::from);
        let (mut source, target) = (file()?, file()?);
        source.write_all(&pattern(3, LEN))?;
        target.set_len(LEN as u64)?;
        // SAFETY: nothing else has these files.
        let (from, to) = unsafe { (Mmap::map(&source)?, MmapMut::map_mut(&target)?) };

        let (near, far) = Ends::open().lists::<Rc>().await?;
        let receive = far.recv_into(far.pool().register(to)?);
        let send = near.send(near.pool().register_read_only(from)?);
        let (received, sent) = futures::join!(receive, send);
        assert_eq!(sent?.into_memory::<Mmap>().expect("it is alone").len(), LEN);
        drop(received?.into_buffers().into_memory::<MmapMut>().expect("it is alone"));

        let mut written = vec![0; LEN];
        target.read_exact_at(&mut written, 0)?;
        assert!(written == pattern(3, LEN));
        Ok(())
    });
}

#[test]
fn the_guard_of_raw_memory_is_dropped_with_the_last_part() -> Outcome {
    let (mut memory, guard) = (vec![0u8; 64], Arc::new(()));
    // SAFETY: `memory` is left alone until both parts are dropped.
    let mut buffer = unsafe {
        open_device().pool().register_raw(NonNull::from(&mut memory[..]), guard.clone())
    }?;
    let mut part = buffer.split_off(32);
    drop(buffer);
    part[0] = 9;
    assert_eq!(Arc::strong_count(&guard), 2);
    drop(part);
    assert_eq!((Arc::strong_count(&guard), memory[32]), (1, 9));
    Ok(())
}

#[test]
fn a_descriptor_that_is_no_dma_buf_is_refused() -> Outcome {
    let file = File::from(memfd_create("conformance", MemfdFlags::CLOEXEC)?);
    file.set_len(4096)?;
    // SAFETY: the file is never mapped.
    let registered = unsafe { open_device().pool().register_dmabuf(&file, 0, 4096, Access::READ) };
    let error = registered.expect_err("it is a plain file");
    assert!(error.to_string().contains("dma-buf"), "{error}");
    Ok(())
}
