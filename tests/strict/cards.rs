//! The library keeps within the limits of each kind of card, and finds its way on each network.

use crate::{rig::*, standin};
use futures::future::{join_all, try_join, try_join_all};
use rustix::fs::{MemfdFlags, memfd_create};
use std::{fs::File, net::Ipv4Addr, os::unix::fs::FileExt};
use verbline::{
    Device, ErrorKind, Result,
    address::PKey,
    memory::Access,
    queue::{CmListener, ConnectOptions, QueuePair, QueuePairBuilder, Rc, Uc, Ud},
};

fn datagrams(device: &Device) -> QueuePairBuilder<Ud> {
    device.queue_pair().receive_ring(LONG)
}

/// Sends a datagram, and answers it at the address that it came from.
async fn echo(client: &QueuePair<Ud>, server: &QueuePair<Ud>) -> Result<()> {
    let there = client.address_handle(&server.address()).await?;
    client.send_to(message(client.device(), 1)?, &there).await?;
    let request = server.recv().await?;
    assert_eq!(request.source().lid(), client.address().lid());
    let back = server.address_handle(request.source()).await?;
    server.send_to(request.into_buffers(), &back).await?;
    assert_eq!(client.recv().await?[..], [1; LONG]);
    Ok(())
}

#[test]
fn a_datagram_is_answered_at_its_source() {
    on(WITH_RC, async |a, b| echo(&datagrams(a).build()?, &datagrams(b).build()?).await);
}

#[test]
fn infiniband_goes_by_path_bits_and_partitions() {
    on(&["infiniband"], async |a, b| {
        let pkey = PKey::new(0x8001);
        let client = datagrams(a).pkey(pkey).path_bits(3).service_level(5).build()?;
        echo(&client, &datagrams(b).pkey(pkey).port(2).build()?).await?;
        let [pair, peer] =
            connect(a.queue_pair().pkey(pkey).path_bits(1), with_ring(b).pkey(pkey)).await?;
        exchange(&pair, &peer).await
    });
}

#[test]
fn ports_of_different_mtus_agree_on_the_smaller() {
    on(&["infiniband"], async |a, b| {
        let [pair, peer] = connect(with_ring(a), with_ring(b).port(2)).await?;
        assert_ne!(pair.address().mtu(), peer.address().mtu());
        exchange(&pair, &peer).await?;
        exchange(&peer, &pair).await
    });
}

#[test]
fn roce_picks_a_routable_gid_from_a_sparse_table() {
    on(&["roce"], async |a, b| {
        assert_eq!((a.gid_index(), b.gid_index()), (5, 8));
        let [pair, peer] = connect(a.queue_pair().hop_limit(1), with_ring(b)).await?;
        exchange(&pair, &peer).await?;
        echo(&datagrams(a).gid_index(11).build()?, &datagrams(b).gid_index(14).build()?).await
    });
}

#[test]
fn a_datagram_above_the_mtu_is_refused() {
    on(&["roce"], async |a, _| {
        let pair = datagrams(a).build()?;
        let to = pair.address_handle(&pair.address()).await?;
        let refused = pair.send_to((message(a, 1)?, message(a, 2)?), &to).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::TooLarge);
        Ok(())
    });
}

#[test]
fn every_size_around_the_inline_limit_arrives() {
    on(WITH_RC, async |a, b| {
        let [pair, peer] = connect(a.queue_pair(), with_ring(b)).await?;
        assert!(pair.inline_limit() >= 48);
        for len in 0..=130 {
            let mut buffer = message(a, len)?;
            buffer.truncate(len.into());
            pair.send(buffer).await?;
            assert_eq!(peer.recv().await?[..], vec![len; len.into()]);
        }
        Ok(())
    });
}

#[test]
fn a_small_card_names_what_it_lacks() {
    on(&["small"], async |a, b| {
        let [pair, _peer] = connect(a.queue_pair::<Rc>(), b.queue_pair()).await?;
        let window = b.pool().open_window(message(b, 0)?, Access::READ)?;
        let (mut one, mut other) = (message(a, 0)?, message(a, 0)?);
        let halves = (one.split_to(LONG / 2), other.split_to(LONG / 2));
        assert_eq!(
            pair.read(halves, window.remote()).await.unwrap_err().kind(),
            ErrorKind::TooManySegments
        );
        let four = [one, other, message(a, 0)?, message(a, 0)?];
        assert_eq!(pair.send(four).await.unwrap_err().kind(), ErrorKind::TooManySegments);
        let word = window.remote().slice(0, 8)?;
        assert_eq!(pair.fetch_add(word, 1).await.unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(a.queue_pair::<Uc>().build().unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(a.shared_receive_queue::<Rc>(64, 4).unwrap_err().kind(), ErrorKind::Unsupported);
        Ok(())
    });
}

#[test]
fn reads_keep_within_what_a_weaker_peer_serves() {
    on(&["small"], async |a, b| {
        let by_address = connect(a.queue_pair::<Rc>(), b.queue_pair()).await?;
        let managed = [a.queue_pair().build()?, b.queue_pair().build()?];
        let listener = CmListener::<Rc>::bind(b, (address(1), 0)).await?;
        let accept = async { listener.accept().await?.accept(&managed[1], &[]).await };
        try_join(managed[0].connect_to(listener.local_addr(), &ConnectOptions::new()), accept)
            .await?;
        for [one, other] in [&by_address, &managed] {
            for (reader, owner) in [(one, other.device()), (other, one.device())] {
                let window = owner.pool().open_window(message(owner, 4)?, Access::READ)?;
                let read = |buffer| reader.read(buffer, window.remote());
                let reads = try_join_all(messages(reader.device(), 20)?.into_iter().map(read));
                assert!(reads.await?.iter().all(|buffer| buffer[..] == [4; LONG]));
            }
        }
        Ok(())
    });
}

#[test]
fn a_batch_longer_than_the_queue_waits_for_polled_slots() {
    on(EVERY_CARD, async |a, b| {
        let (pair, peer) = (a.queue_pair::<Ud>().send_depth(8).build()?, datagrams(b).build()?);
        let to = pair.address_handle(&peer.address()).await?;
        let datagram = |buffer| verbline::queue::Datagram::new(buffer, &to);
        pair.post_batch(messages(a, 50)?.into_iter().map(datagram).collect()).await?;
        for byte in 0..50 {
            assert_eq!(peer.recv().await?[..], [byte; LONG]);
        }
        Ok(())
    });
}

#[test]
fn completion_queues_have_room_for_every_full_queue_pair() {
    on(&["small"], async |a, b| {
        let ring = || a.queue_pair::<Rc>().receive_ring(8);
        let pairs = try_join_all((0..8).map(|_| connect(ring(), b.queue_pair()))).await?;
        let batches: Vec<_> =
            pairs.iter().map(|[pair, _]| pair.post_batch(vec![(); 256])).collect();
        join_all(pairs.iter().map(|[pair, _]| pair.abort())).await;
        for outcome in join_all(batches).await {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Closed);
        }
        Ok(())
    });
}

#[test]
fn a_dropped_datagram_keeps_its_address_handle() {
    on(&["roce"], async |a, b| {
        let (pair, peer) = (datagrams(a).build()?, datagrams(b).build()?);
        let to = pair.address_handle(&peer.address()).await?;
        standin::hold();
        drop(pair.send_to(message(a, 1)?, &to));
        drop(to);
        // A change to the port empties the cache of handles.
        let mut events = a.events();
        standin::raise(0, crate::sys::ibv_event_type::IBV_EVENT_GID_CHANGE as u32, 1);
        futures::StreamExt::next(&mut events).await;
        standin::release();
        assert_eq!(peer.recv().await?[..], [1; LONG]);
        Ok(())
    });
}

#[test]
fn a_member_hears_itself_and_leaves_before_it_is_destroyed() {
    on(&["infiniband", "roce"], async |a, _| {
        let pair = datagrams(a).build()?;
        let membership = pair.join(Ipv4Addr::new(239, 1, 1, 1).into()).await?;
        pair.send_to(message(a, 1)?, membership.address_handle()).await?;
        assert_eq!(pair.recv().await?[..], [1; LONG]);
        Ok(())
    });
}

#[test]
fn a_group_that_could_not_be_left_is_left_when_its_queue_pair_goes() {
    on(&["roce"], async |a, _| {
        let pair = datagrams(a).build()?;
        let membership = pair.join(Ipv4Addr::new(239, 1, 1, 1).into()).await?;
        standin::fail(c"ibv_detach_mcast", 0, libc::EAGAIN);
        drop(membership);
        assert!(!standin::call_off());
        Ok(())
    });
}

#[test]
fn peers_reach_the_part_of_a_dma_buf_that_is_registered() {
    on(&["roce"], async |a, b| {
        let file = File::from(memfd_create("dma-buf", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(8192).unwrap();
        // SAFETY: the file is not mapped here.
        let registered = unsafe { b.pool().register_dmabuf(&file, 5000, LONG, Access::WRITE) }?;
        let [pair, _peer] = connect(a.queue_pair::<Rc>(), b.queue_pair()).await?;
        pair.write(message(a, 7)?, registered.remote()).await?;
        let mut bytes = [0; LONG + 2];
        file.read_exact_at(&mut bytes, 4999).unwrap();
        assert_eq!((bytes[0], &bytes[1..=LONG], bytes[LONG + 1]), (0, &[7; LONG][..], 0));
        Ok(())
    });
}
