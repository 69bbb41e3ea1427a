//! A key opens its window, with its rights, until it is revoked, and nothing else.

use crate::{
    one_sided::{counters, window_of},
    support::*,
};
use verbline::{
    ErrorKind, Failed,
    address::{RemoteAddress, RemoteKey},
    memory::Buffer,
    memory::{Access, RemoteWindow},
    queue::*,
};

/// Both a WRITE and a READ of `remote` fail, each on a link of its own, as each stops its link.
async fn expect_refused(ends: &Ends, remote: RemoteWindow) -> Outcome {
    let len = remote.len() as usize;
    let (near, far) = ends.lists::<Rc>().await?;
    let buffer = refused_write(&near, &far, patterned(near.pool(), 7, len).await?, remote).await;

    let (near, _far) = ends.lists::<Rc>().await?;
    let buffer = refusal(&near, near.read(buffer, remote).await);
    assert_eq!(buffer, pattern(7, len), "a refused READ brings no byte");
    Ok(())
}

/// The buffer of a request that was refused. An iWARP card may tell only that the connection ended.
pub fn refusal(near: &End<Rc>, outcome: Result<Buffer, Failed<Buffer>>) -> Buffer {
    let failed = outcome.expect_err("it was refused");
    assert!(is_refusal(near, failed.kind()), "{failed}");
    failed.into_buffers()
}

fn is_refusal(near: &End<Rc>, kind: ErrorKind) -> bool {
    kind == ErrorKind::RemoteAccess
        || (kind == ErrorKind::Disconnected && !near.device().capabilities().acknowledged_sends)
}

/// Makes a WRITE that is refused. On iWARP it may complete first, and then only the target knows why.
async fn refused_write(near: &End<Rc>, far: &End<Rc>, buffer: Buffer, to: RemoteWindow) -> Buffer {
    let written = near.write(buffer, to).await;
    if !near.device().capabilities().acknowledged_sends {
        futures::join!(near.closed(), far.closed());
        return written.unwrap_or_else(Failed::into_buffers);
    }
    let buffer = assert_fails!(written, RemoteAccess, "refused the access").into_buffers();
    assert_fails!(near.send(()).await, RemoteAccess);
    buffer
}

/// The same key, for `len` bytes at `offset` from the start.
fn shifted(remote: RemoteWindow, offset: i64, len: u64) -> RemoteWindow {
    let address = RemoteAddress::new(remote.address().get().wrapping_add_signed(offset));
    RemoteWindow::new(address, len, remote.key())
}

#[test]
fn a_key_opens_nothing_beside_its_window() {
    run(async {
        let ends = Ends::open();
        let mut middle = patterned(ends.far.pool(), 0, 3000).await?;
        let (front, end) = (middle.split_to(1000), middle.split_off(1000));
        let window = ends.far.pool().open_window(middle, Access::READ | Access::WRITE)?;
        for (offset, len) in [(-1, 1), (-8, 16), (1000, 1), (999, 2), (0, 1001), (1 << 40, 8)] {
            expect_refused(&ends, shifted(window.remote(), offset, len)).await?;
        }
        let middle = window.revoke().await?;
        assert!([&front[..], &middle, &end].concat() == pattern(0, 3000));
        Ok(())
    });
}

#[test]
fn neither_the_pools_key_nor_another_windows_opens_a_window() {
    run(async {
        let ends = Ends::open();
        let (pool, access) = (ends.far.pool(), Access::READ | Access::WRITE);
        let (first, second) = (patterned(pool, 0, 64).await?, patterned(pool, 0, 64).await?);
        let pools_key = RemoteKey::new(first.local_key().get());
        let (first, second) = (pool.open_window(first, access)?, pool.open_window(second, access)?);
        let remote = first.remote();
        for key in [pools_key, RemoteKey::new(remote.key().get() ^ 0x80), RemoteKey::new(0)] {
            expect_refused(&ends, RemoteWindow::new(remote.address(), 64, key)).await?;
        }
        if second.remote().address() != remote.address() {
            let crossed = RemoteWindow::new(remote.address(), 64, second.remote().key());
            expect_refused(&ends, crossed).await?;
        }
        assert!(
            first.revoke().await? == pattern(0, 64) && second.revoke().await? == pattern(0, 64)
        );
        Ok(())
    });
}

#[test]
fn a_revoked_or_dropped_window_stays_shut_when_its_memory_is_opened_again() {
    run(async {
        let ends = Ends::open();
        let (near, far) = ends.lists::<Rc>().await?;
        let access = Access::READ | Access::WRITE;
        let window = window_of(&far, 64, access).await?;
        let revoked = window.remote();
        near.read(near.pool().alloc(64).await?, revoked).await?;
        let window = far.pool().open_window(window.revoke().await?, access)?;
        refused_write(&near, &far, patterned(near.pool(), 1, 64).await?, revoked).await;
        expect_refused(&ends, revoked).await?;

        let (dropped, mut bytes) = (window.remote(), [0; 64]);
        window.read(0, &mut bytes)?;
        assert_eq!(bytes[..], pattern(0, 64));
        drop(window);
        expect_refused(&ends, dropped).await?;
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn each_right_allows_its_own_operation_alone() {
    run(async {
        let ends = Ends::open();
        let rights = [Access::READ, Access::WRITE, Access::ATOMIC];
        let rights = &rights[..if ends.far.capabilities().atomics { 3 } else { 2 }];
        for (granted, &access) in rights.iter().enumerate() {
            for tried in 0..rights.len() {
                let (near, far) = ends.lists::<Rc>().await?;
                let window = window_of(&far, 8, access).await?;
                let (buffer, remote) = (numbered(near.pool(), 1).await?, window.remote());
                if tried == 1 && tried != granted {
                    assert_eq!(serial_of(&refused_write(&near, &far, buffer, remote).await), 1);
                    assert_eq!(window.revoke().await?, pattern(0, 8));
                    continue;
                }
                let outcome = match tried {
                    0 => near.read(buffer, remote).await,
                    1 => near.write(buffer, remote).await,
                    _ => near.post(Atomic::fetch_add(buffer, remote, 1)).await,
                };
                if tried == granted {
                    outcome?;
                } else {
                    assert_eq!(serial_of(&refusal(&near, outcome)), 1);
                    assert_eq!(window.revoke().await?, pattern(0, 8));
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_refused_write_fails_the_rest_of_its_batch_before_they_run() {
    run(async {
        needs(Feature::AcknowledgedSends);
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let window = window_of(&far, 80, Access::WRITE).await?;
        let buffers = numbered_batch(near.pool(), 0..10).await?.into_iter();
        let batch = buffers.zip(0..).map(|(buffer, slot)| {
            Write::new(buffer, shifted(window.remote(), if slot == 6 { 80 } else { slot * 8 }, 8))
        });
        let failed = assert_fails!(near.post_batch(batch.collect()).await, RemoteAccess);
        assert_eq!((failed.completed(), failed.into_buffers().len()), (6, 10));
        let buffer = window.revoke().await?;
        assert!(buffer[..48].chunks(8).map(serial_of).eq(0..6));
        assert_eq!(buffer[48..], pattern(0, 80)[48..]);
        Ok(())
    });
}

#[test]
fn no_write_lands_once_revoking_has_returned() {
    run(async {
        const LEN: usize = 50_000;
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let window = window_of(&far, LEN, Access::WRITE).await?;
        let write = Write::new(patterned(near.pool(), 1, LEN).await?.freeze(), window.remote());
        near.post(write.clone()).await?;
        let writer = std::thread::spawn(move || {
            block_on(async {
                loop {
                    if let Err(failed) = near.post_batch(vec![write.clone(); 4]).await {
                        return assert!(is_refusal(&near, failed.kind()), "{failed}");
                    }
                }
            })
        });
        pause(5).await;
        let mut buffer = window.revoke().await?;
        buffer.fill(0);
        writer.join().expect("the writer is refused");
        assert!(buffer == [0; LEN]);
        Ok(())
    });
}

#[test]
fn a_bad_write_on_uc_changes_nothing() {
    run(async {
        let (near, far) = Ends::open().lists::<Uc>().await?;
        let window = window_of(&far, 64, Access::READ).await?;
        // UC has no acknowledgement, so the sender need not learn of it.
        drop(near.write(patterned(near.pool(), 1, 64).await?, window.remote()).await);
        pause(30).await;
        assert_eq!(window.revoke().await?, pattern(0, 64));
        Ok(())
    });
}

#[test]
fn what_does_not_fit_is_refused_before_it_is_sent() {
    run(async {
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let window = window_of(&far, 16, Access::READ | Access::WRITE).await?;
        let remote = window.remote();
        for (offset, len) in [(0, 17), (16, 1), (17, 0), (u64::MAX, 2), (2, u64::MAX)] {
            assert_fails!(remote.slice(offset, len), OutOfBounds);
        }
        let written = near.write(numbered(near.pool(), 3).await?, remote.slice(9, 7)?).await;
        let buffer = assert_fails!(written, OutOfBounds, "8 bytes").into_buffers();
        let buffer = assert_fails!(near.read(buffer, remote).await, ReceiveTooSmall).into_buffers();
        assert_eq!(serial_of(&buffer), 3);
        if !near.device().capabilities().atomics {
            assert_fails!(near.fetch_add(remote, 1).await, Unsupported, "atomics");
        }
        assert_eq!(near.read(buffer, remote.slice(8, 8)?).await?, pattern(0, 16)[8..]);
        Ok(())
    });
}

#[test]
fn a_misaligned_or_short_atomic_is_refused_before_it_is_sent() {
    run(async {
        let (near, _far, window) = counters().await?;
        let remote = window.remote();
        let add = Atomic::fetch_add(numbered(near.pool(), 3).await?, remote.slice(4, 8)?, 1);
        let failed = assert_fails!(near.post(add).await, Misaligned, "multiple of 8");
        assert_eq!(serial_of(&failed.into_buffers()), 3);
        assert_fails!(near.compare_swap(remote.slice(0, 7)?, 0, 1).await, OutOfBounds);
        let add = Atomic::fetch_add(near.pool().alloc(7).await?, remote, 1);
        assert_fails!(near.post(add).await, ReceiveTooSmall);
        assert_eq!(near.fetch_add(remote, 1).await?, 0);
        Ok(())
    });
}

#[test]
fn the_owners_copies_match_a_plain_array_at_every_alignment() -> Outcome {
    let (device, mut random) = (open_device(), fastrand::Rng::with_seed(1));
    for skew in 0..8 {
        let mut model = pattern(0, 45);
        let mut buffer = device.pool().try_alloc(64)?.split_off(skew);
        buffer.extend_from_slice(&model);
        let window = device.pool().open_window(buffer, Access::READ)?;
        for seed in 0..100 {
            let offset = random.usize(..=45);
            let bytes = pattern(seed, random.usize(..=45 - offset));
            window.write(offset, &bytes)?;
            model[offset..][..bytes.len()].copy_from_slice(&bytes);
            let mut read = vec![0; 45 - offset / 2];
            window.read(offset / 2, &mut read)?;
            assert_eq!(read, model[offset / 2..]);
        }
        assert_fails!(window.write(44, b"ab"), OutOfBounds);
        assert_fails!(window.read(usize::MAX, &mut [0; 2]), OutOfBounds);
        assert_fails!(window.atomic_u64(40), OutOfBounds);
        let aligned = (0..8).filter(|&offset| window.atomic_u64(offset).is_ok());
        assert!(aligned.eq([(8 - skew) % 8]));
    }
    let empty = device.pool().try_alloc(64)?;
    assert_fails!(device.pool().open_window(empty, Access::READ), InvalidInput, "resize");
    Ok(())
}
