//! The whole endpoint under loss, and against a peer that breaks the rules inside good packets.

use super::{
    super::{Endpoint, Filter, Peer},
    CHANNEL_DEPTH,
    peers::PeerState,
};
use crate::{
    Device, ErrorKind, Result,
    device::fuzz::finish,
    proto::endpoint::{Record, Request},
    queue::Rc,
};
use futures::{executor::block_on, future::try_join};
use std::time::{Duration, Instant};

fn pair(data_queue_pairs: usize) -> Result<(Endpoint, Peer, Endpoint, Peer)> {
    let open = || Device::open("shm")?.endpoint().data_queue_pairs(data_queue_pairs).build();
    let (near, far) = (open()?, open()?);
    let (to_far, to_near) = (near.peer(far.address())?, far.peer(near.address())?);
    Ok((near, to_far, far, to_near))
}

#[test]
fn messages_of_every_kind_survive_the_loss_of_a_fifth_of_the_packets() -> Result<()> {
    for data_queue_pairs in [0, 1] {
        let (near, to_far, far, _) = pair(data_queue_pairs)?;
        for (seed, endpoint) in [(1, &near), (2, &far)] {
            let mut random = fastrand::Rng::with_seed(seed);
            endpoint
                .with(|shell, _| shell.rails.loses = Some(Box::new(move || random.u8(..5) == 0)));
        }
        let lengths = [0, 64, 64, 700, 9000, 64, 40_000, 3].repeat(12);
        let bytes = |serial: usize| {
            (serial..serial + lengths[serial]).map(|n| (n % 251) as u8).collect::<Vec<_>>()
        };
        let sending = async {
            for serial in 0..lengths.len() {
                near.send_copy(to_far, 0, &bytes(serial)).await?;
            }
            near.close().await
        };
        let receiving = async {
            for serial in 0..lengths.len() {
                assert!(*far.recv(0).await? == bytes(serial));
            }
            Ok(())
        };
        block_on(try_join(sending, receiving))?;
        assert!(near.counters().packets_resent > 0);
    }
    Ok(())
}

/// Two endpoints that have greeted each other. The far one runs only when its device is turned.
fn with_a_stopped_receiver(device: &Device) -> Result<(Endpoint, Peer, Endpoint, Peer)> {
    let near = device.endpoint().build()?;
    let far = Device::builder().name("shm").hosted().open()?.endpoint().build()?;
    let (to_far, to_near) = (near.peer(far.address())?, far.peer(near.address())?);
    finish(far.device(), try_join(near.ping(to_far), far.ping(to_near)))?;
    Ok((near, to_far, far, to_near))
}

#[test]
fn neighbours_of_several_packets_each_go_as_one_reference_where_the_peer_maps_the_pool()
-> Result<()> {
    let (near, to_far, far, _) = with_a_stopped_receiver(&Device::open("shm")?)?;
    let part = |byte, len| block_on(near.device().pool().copy_from_slice(&vec![byte; len]));
    let message = |serial| Ok((part(serial, 100)?, part(serial + 1, 16_000)?));
    let mut batch = (0..3).map(message).collect::<Result<Vec<_>>>()?;
    block_on(near.send_batch(to_far, 1, &mut batch))?;
    finish(far.device(), near.flush(to_far))?;
    assert_eq!(near.counters().data_packets_sent, 1);
    for serial in 0..3 {
        let expected = [vec![serial; 100], vec![serial + 1; 16_000]].concat();
        assert!(*finish(far.device(), far.recv(1))? == expected);
    }
    Ok(())
}

#[test]
fn full_packs_and_whole_packets_share_references_and_come_singly_if_those_are_void() -> Result<()> {
    // Thirty of the first fill three packs, and a fourth follows by itself.
    for ((count, len, packets), is_void) in
        [(30, 500, 2), (8, 4000, 1)].into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let (near, to_far, far, _) = with_a_stopped_receiver(&Device::open("shm")?)?;
        let message = |serial| block_on(near.device().pool().copy_from_slice(&vec![serial; len]));
        let mut batch = (0..count).map(message).collect::<Result<Vec<_>>>()?;
        block_on(near.send_batch(to_far, 1, &mut batch))?;
        assert_eq!(near.counters().data_packets_sent, packets);
        near.with(|shell, _| drop(shell.peers.work(to_far.index).guard.take_if(|_| is_void)));
        for serial in 0..count {
            assert!(*finish(far.device(), far.recv(1))? == vec![serial; len]);
        }
        assert_eq!(near.counters().packets_resent > 0, is_void);
        finish(far.device(), near.flush(to_far))?;
    }
    Ok(())
}

#[test]
fn a_message_whose_reference_is_void_comes_in_fragments_and_keeps_its_place() -> Result<()> {
    let (near, to_far, far, _) = with_a_stopped_receiver(&Device::open("shm")?)?;
    let bytes: Vec<_> = (0..20_000).map(|n| (n % 251) as u8).collect();
    block_on(near.send_copy(to_far, 1, &bytes))?;
    near.with(|shell, _| shell.peers.work(to_far.index).guard.take().map(drop)).unwrap();
    block_on(near.send_copy(to_far, 1, b"behind"))?;
    assert!(*finish(far.device(), far.recv(1))? == bytes);
    assert_eq!(*finish(far.device(), far.recv(1))?, b"behind");
    finish(far.device(), near.flush(to_far))?;
    assert!(near.counters().packets_resent >= 5);
    Ok(())
}

#[test]
fn a_reference_to_a_buffer_that_its_sender_has_taken_back_delivers_nothing() -> Result<()> {
    let (near, to_far, far, to_near) = with_a_stopped_receiver(&Device::open("shm")?)?;
    let message = block_on(near.device().pool().copy_from_slice(&[1; 20_000]))?.freeze();
    block_on(near.send(to_far, 1, message.clone()))?;
    assert_eq!(near.counters().data_packets_sent, 1);
    near.forget(to_far);
    message.try_into_mut().expect("the endpoint has let go").fill(2);
    let received = finish(far.device(), far.recv(Filter::any().source(to_near)));
    assert_eq!(received.unwrap_err().kind(), ErrorKind::PeerLost);
    Ok(())
}

#[test]
fn a_message_that_leaves_a_short_pool_while_its_reference_waits_arrives_unchanged() -> Result<()> {
    let device = Device::builder().name("shm").pool_limit(1 << 20).open()?;
    let (near, to_far, far, _) = with_a_stopped_receiver(&device)?;
    let message = block_on(device.pool().copy_from_slice(&[1; 20_000]))?.freeze();
    let _held: Vec<_> =
        std::iter::from_fn(|| device.pool().try_alloc(30_000).ok()).take(12).collect();
    block_on(near.send(to_far, 1, message.clone()))?;
    assert_eq!(near.counters().data_packets_sent, 1);
    let began = Instant::now();
    while !message.0.is_unique() {
        assert!(began.elapsed() < Duration::from_secs(20), "it never left the pool");
        std::thread::sleep(Duration::from_millis(1));
    }
    message.try_into_mut().expect("it is unique").fill(2);
    assert!(*finish(far.device(), far.recv(1))? == [1; 20_000]);
    finish(far.device(), near.flush(to_far))
}

#[test]
fn the_last_messages_of_many_runs_keep_no_more_than_their_share_of_the_pool() -> Result<()> {
    const LIMIT: usize = 64 << 20;
    let near = Device::open("shm")?.endpoint().build()?;
    let far = Device::builder().name("shm").pool_limit(LIMIT).open()?.endpoint().build()?;
    let to_far = near.peer(far.address())?;
    block_on(async {
        near.ping(to_far).await?;
        let message = near.device().pool().copy_from_slice(&[7; 16 << 10]).await?.freeze();
        let before = far.device().pool().usage().in_use;
        for tag in 0..200 {
            near.send_batch(to_far, tag, &mut vec![message.clone(); 8]).await?;
            near.flush(to_far).await?;
            for _ in 0..7 {
                far.recv(tag).await?;
            }
        }
        let kept = far.device().pool().usage().in_use.saturating_sub(before);
        assert!(kept < LIMIT / 6, "{kept} bytes");
        for tag in 0..200 {
            assert!(*far.recv(tag).await? == *message);
        }
        Ok(())
    })
}

#[test]
fn a_peer_that_sends_impossible_records_is_dropped_and_harms_no_other() -> Result<()> {
    let start = Record::First { len: 100, tag: 0 };
    for records in [
        &[Record::Next][..],
        &[Record::Run { count: 0, len: 0, tag: 0 }],
        &[Record::Run { count: 2, len: 50, tag: 0 }],
        &[Record::First { len: u32::MAX, tag: 0 }],
        &[Record::Rts { len: u32::MAX, tag: 0, id: 1, direct: true }],
        &[Record::Rts { len: 0, tag: 0, id: 1, direct: true }],
        &[start, start],
        &[start, Record::Run { count: 1, len: 0, tag: 0 }],
    ] {
        let (near, to_far, far, to_near) = pair(1)?;
        let receive = far.recv(Filter::any().source(to_near));
        near.with(|shell, _| {
            records.iter().for_each(|it| shell.peers.send_control(to_far.index, *it))
        });
        assert_eq!(block_on(receive).unwrap_err().kind(), ErrorKind::Protocol, "{records:?}");
        assert!(far.with(|shell, _| shell.peers.work(to_near.index).assembly.is_none()));
        block_on(far.ping(far.peer(far.address())?))?;
    }
    Ok(())
}

#[test]
fn records_about_transfers_that_do_not_exist_are_ignored() -> Result<()> {
    let (near, to_far, far, _) = pair(1)?;
    let request = Request { id: 1, transfer: u32::MAX, attempt: 1 };
    let address = "shm1://[fe80::1]:0/9?psn=9&mtu=512&qkey=4&reads=2".parse()?;
    near.with(|shell, _| {
        for record in [
            Record::Cts { request, len: 9, channel: 0 },
            Record::Accept { channel: 1, address },
            Record::Disconnect { channel: 1 },
            Record::Fragment { request },
            Record::Fin { id: 1, declined: false },
            Record::Pause { tag: 1, paused: false },
        ] {
            shell.peers.send_control(to_far.index, record);
        }
    });
    block_on(near.send(to_far, 0, ()))?;
    block_on(far.recv(0))?;
    assert_eq!(far.counters().junk_packets, 0);
    Ok(())
}

#[test]
fn nothing_more_is_kept_of_a_peer_that_ignores_a_pause_however_often_it_returns() -> Result<()> {
    let endpoint = Device::open("shm")?.endpoint().unexpected_limit(0).build()?;
    let peer = endpoint.peer(endpoint.address())?;
    let mut packet = Vec::new();
    Record::Run { count: 1, len: 1000, tag: 0 }.write(&mut packet);
    packet.extend([0; 1000]);
    endpoint.with(|shell, io| {
        let mut deliver = || {
            let packet = io.allocator.copy_out(&packet).unwrap();
            let in_order = shell.deliver(io, peer.index, packet, 0).is_some();
            (in_order, shell.inbox.charged)
        };
        let first_fault = (0..5000).map(|_| deliver()).find(|(in_order, _)| !in_order);
        assert_eq!(Some(deliver()), first_fault);
    });
    Ok(())
}

#[test]
fn requests_that_come_with_no_receive_do_not_pile_up_sends() -> Result<()> {
    let (near, to_far, far, _) = pair(1)?;
    let deaf = far.device().queue_pair::<Rc>().build()?;
    let (address, len) = (deaf.address(), 50_000);
    block_on(near.send_copy(to_far, 0, &vec![0; len as usize]))?;
    let queued = near.with(|shell, io| {
        let request = Request { id: shell.counters.messages_sent, transfer: 0, attempt: 1 };
        shell.on_connect(io, to_far.index, 1, address);
        for _ in 0..1000 {
            shell.on_cts(io, to_far.index, request, len, 1);
        }
        shell.channels.all[0].qp.sends.queued()
    });
    near.forget(to_far);
    assert_eq!(queued, 4 * CHANNEL_DEPTH as u64);
    Ok(())
}

#[test]
fn a_failed_datagram_queue_pair_ends_all_with_its_cause_and_keeps_what_had_arrived() -> Result<()> {
    let (near, to_far, far, to_near) = pair(1)?;
    block_on(async {
        far.send(to_near, 1, ()).await?;
        far.flush(to_near).await?;
        near.send_copy(to_far, 0, &[0; 50_000]).await?;
        let waiting = near.recv(2);
        near.with(|shell, io| {
            shell.rails.all[0].qp.fail(io, crate::Error::new(ErrorKind::DeviceFailed, "it broke"));
        });
        assert_eq!(waiting.await.unwrap_err().kind(), ErrorKind::DeviceFailed);
        assert_eq!(near.flush(to_far).await.unwrap_err().kind(), ErrorKind::DeviceFailed);
        assert_eq!(near.send(to_far, 0, ()).await.unwrap_err().kind(), ErrorKind::DeviceFailed);
        near.recv(1).await?;
        assert_eq!(near.close().await.unwrap_err().kind(), ErrorKind::DeviceFailed);
        Ok(())
    })
}

#[test]
fn a_channel_that_failed_long_before_it_is_retired_is_destroyed() -> Result<()> {
    let (near, to_far, far, to_near) = pair(1)?;
    block_on(try_join(near.send_copy(to_far, 0, &[0; 50_000]), far.recv(0)))?;
    far.with(|shell, io| shell.channels.all[0].fail(io));
    // A queue pair that stops has one more event a second later.
    std::thread::sleep(Duration::from_millis(1200));
    far.forget(to_near);
    let began = Instant::now();
    while !far.with(|shell, _| shell.channels.all.is_empty()) {
        assert!(began.elapsed() < Duration::from_secs(20), "it was never destroyed");
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

#[test]
fn the_shell_adds_little_to_an_idle_peer() {
    assert!(size_of::<PeerState>() <= 88, "{}", size_of::<PeerState>());
}
