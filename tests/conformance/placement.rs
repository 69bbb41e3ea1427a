//! The buffer posted is the buffer used, and only the bytes that the sender wrote leave it.

use crate::{one_sided::window_of, support::*};
use bytes::{Buf, BufMut};
use verbline::{memory::Access, queue::*};

on_each_transport!(
    a_message_lands_in_the_very_buffer_that_was_posted,
    a_ring_hands_out_the_buffers_that_it_posted,
    only_the_bytes_within_the_length_are_sent,
);

async fn a_message_lands_in_the_very_buffer_that_was_posted<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().lists::<T>().await?;
    for len in [8, if T::DATAGRAMS { 1000 } else { 50_000 }] {
        let (source, target) =
            (patterned(near.pool(), 1, len).await?, far.pool().alloc(len).await?);
        let addresses = (source.as_ptr(), target.as_ptr());
        let receive = far.recv_into(target);
        let (sent, message) = futures::try_join!(near.tell(source), receive)?;
        assert_eq!((sent.as_ptr(), message.as_ptr()), addresses);
        assert!(*message == pattern(1, len));
    }
    Ok(())
}

async fn a_ring_hands_out_the_buffers_that_it_posted<T: Tested>() -> Outcome {
    let ends = Ends::with(|builder| builder.pool_limit(64 << 10));
    let ring = |far: QueuePairBuilder<T>| far.receive_ring(960).receive_depth(4);
    let (near, far) = ends.link(|near| near, ring).await?;
    // With the rest of the pool taken, a copy would have nowhere to go.
    let taken = crate::pool::exhaust(far.pool(), if T::DATAGRAMS { 1000 } else { 960 });
    let mut addresses = std::collections::HashSet::new();
    for seed in 0..20 {
        near.tell(patterned(near.pool(), seed, 960).await?).await?;
        let message = far.recv().await?;
        assert_eq!(*message, pattern(seed, 960));
        assert_eq!(message.local_key(), taken[0].local_key());
        addresses.insert(message.as_ptr());
        drop(message);
        assert!(far.try_recv()?.is_none());
    }
    assert_eq!(addresses.len(), 4);
    Ok(())
}

async fn only_the_bytes_within_the_length_are_sent<T: Tested>() -> Outcome {
    let (near, far) = Ends::open().lists::<T>().await?;
    for len in [1, 5, 61, 301] {
        let mut source = near.pool().copy_from_slice(&[0x55; 1000]).await?;
        source.advance(3);
        source.clear();
        source.extend_from_slice(&pattern(2, len));
        // The target's memory is the test's own, so all of it can be inspected.
        let receive = far.recv_into(far.pool().register(vec![0u8; 1000])?);
        near.tell(source).await?;
        let message = receive.await?.into_buffers();
        assert_eq!(message, pattern(2, len));
        let memory: Vec<u8> = message.into_memory().expect("it is alone");
        assert!(memory[len..].iter().all(|&byte| byte == 0), "{len} bytes");
    }
    Ok(())
}

#[test]
fn no_safe_call_shows_what_a_buffers_last_owner_left() -> Outcome {
    let device = open_device();
    let reused = || -> Outcome<_> {
        let mut secret = device.pool().try_alloc(256)?;
        secret.resize(256, 0x55);
        let address = secret.as_ptr();
        drop(secret);
        let buffer = device.pool().try_alloc(256)?;
        assert_eq!((buffer.as_ptr(), buffer.len()), (address, 0));
        Ok(buffer)
    };
    assert!(reused()?.split_off(10).is_empty() && reused()?.split_to(10).is_empty());
    assert!(reused()?.freeze().slice(..).is_empty());
    let mut buffer = reused()?;
    buffer.put_bytes(0, 100);
    buffer.resize(256, 0);
    assert_eq!(buffer, [0; 256]);
    drop(buffer);

    let mut front = reused()?;
    let mut back = front.split_off(128);
    back.extend_from_slice(b"mine");
    assert!(front.try_unsplit(back).is_err(), "the gap before it was never written");
    Ok(())
}

#[test]
fn a_window_covers_a_buffers_length_and_not_its_capacity() {
    run(async {
        let (near, far) = Ends::open().lists::<Rc>().await?;
        let mut buffer = window_of(&far, 64, Access::READ).await?.revoke().await?;
        buffer.truncate(10);
        let window = far.pool().open_window(buffer, Access::READ)?;
        let remote = window.remote();
        assert_eq!(remote.len(), 10);
        let wider = verbline::memory::RemoteWindow::new(remote.address(), 11, remote.key());
        let read = near.read(near.pool().alloc(64).await?, wider).await;
        assert!(crate::windows::refusal(&near, read).is_empty());
        Ok(())
    });
}
