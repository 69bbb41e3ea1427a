use super::*;
use verbline::{endpoint::Filter, memory::BufferList};

#[test]
fn every_size_around_each_threshold_arrives_whole() {
    run(async {
        let pair = Pair::open()?;
        let edges = [512, 1024 - 40, 2048 - 40, 4096 - 40, 8192 - 74, 32 << 10];
        for len in [0, 1, 1 << 20].into_iter().chain(edges.into_iter().flat_map(|n| n - 6..n + 3)) {
            pair.send(len as u64, len).await?;
            pair.expect(len as u64, len).await?;
        }
        pair.finish().await
    });
}

#[test]
fn messages_of_all_kinds_keep_their_order() {
    run(async {
        let pair = Pair::open()?;
        pair.stream(&mixed_lengths(scaled(3000))).await?;
        pair.finish().await
    });
}

#[test]
fn a_peer_is_learnt_from_its_message_and_can_be_answered() {
    run(async {
        let ends = Ends::open();
        let (client, server) =
            (ends.near.endpoint().identity(41).build()?, ends.far.endpoint().build()?);
        let to_server = client.peer(&server.address().to_string().parse()?)?;
        client.send_copy(to_server, 1, b"question").await?;
        let question = server.recv(Filter::any()).await?;
        assert_eq!(server.identity_of(question.source()), Some(41));
        assert_eq!(server.peer(client.address())?, question.source());
        server.send_copy(question.source(), 2, b"answer").await?;
        assert_eq!(*client.recv(Filter::tag(2).source(to_server)).await?, b"answer");
        Ok(())
    });
}

#[test]
fn an_endpoint_sends_to_itself() {
    run(async {
        let endpoint = open_device().endpoint().build()?;
        let myself = endpoint.peer(endpoint.address())?;
        for len in [0, 64, 10_000, LARGE] {
            endpoint.send_copy(myself, 1, &pattern(1, len)).await?;
            let message = endpoint.recv(1).await?;
            assert!(message.source() == myself && *message == pattern(1, len));
        }
        endpoint.ping(myself).await?;
        Ok(endpoint.close().await?)
    });
}

#[test]
fn a_list_of_more_buffers_than_a_request_takes_is_one_message() {
    run(async {
        let pair = Pair::open()?;
        for part_len in [0, 3, 100, 1500, 5000] {
            let whole = pattern(7, 40 * part_len);
            let mut list = BufferList::new();
            for part in 0..40 {
                list.push(
                    pair.ends
                        .near
                        .pool()
                        .copy_from_slice(&whole[part * part_len..][..part_len])
                        .await?,
                );
            }
            pair.near.send(pair.to_far, 7, list).await?;
            pair.expect(7, whole.len()).await?;
        }
        pair.finish().await
    });
}

#[test]
fn a_lone_message_leaves_within_the_call_and_those_after_it_share_packets() {
    run(async {
        let ends = Ends { near: near_builder().hosted().open()?, far: far_builder().open()? };
        let pair = Pair::on(ends, |builder| builder)?;
        turning(&pair.ends.near, pair.near.ping(pair.to_far)).await?;
        pair.ends.near.poller().turn(64);
        let sent = || {
            (pair.near.counters().data_packets_sent, pair.ends.near.poller().counters().requests)
        };
        let before = sent();
        pair.send(1, 8).await?;
        assert_eq!(sent(), (1, before.1 + 1));
        for _ in 0..20 {
            pair.send(1, 8).await?;
        }
        assert_eq!(sent().0, 1);
        turning(&pair.ends.near, pair.flush()).await?;
        let counters = pair.near.counters();
        assert_eq!(counters.data_packets_sent - counters.packets_resent, 2);
        Ok(())
    });
}

#[test]
fn messages_for_several_peers_all_leave_in_the_next_turn() {
    run(async {
        let (device, far) = (near_builder().hosted().open()?, far_builder().open()?);
        let (near, mut peers) = (device.endpoint().build()?, Vec::new());
        for _ in 0..4 {
            let other = far.endpoint().receive_depth(16).build()?;
            let peer = near.peer(other.address())?;
            turning(&device, near.ping(peer)).await?;
            peers.push((peer, other));
        }
        device.poller().turn(64);
        for (peer, _) in &peers {
            near.send(*peer, 1, ()).await?;
        }
        device.poller().turn(1);
        let counters = near.counters();
        assert_eq!(counters.data_packets_sent - counters.packets_resent, 4);
        turning(&device, near.close()).await?;
        Ok(())
    });
}

#[test]
fn batches_arrive_in_order_and_a_batch_receive_keeps_to_its_limit() {
    run(async {
        let (pair, count) = (Pair::with(|builder| builder.send_backlog(8192))?, scaled(5000));
        let mut batch = numbered_batch(pair.ends.near.pool(), 0..count).await?;
        pair.near.send_batch(pair.to_far, 3, &mut batch).await?;
        assert!(batch.is_empty());
        let mut messages = Vec::new();
        while messages.len() < count {
            assert!((1..=37).contains(&pair.far.recv_batch(3, &mut messages, 37).await?));
        }
        assert!(messages.drain(..).map(|message| serial_of(&message)).eq(0..count));
        assert!(pair.near.counters().data_packets_sent < count as u64 / 20);
        pair.finish().await
    });
}

#[test]
fn a_batch_of_mixed_sizes_stops_at_a_foreign_buffer() {
    run(async {
        let (pair, lengths) = (Pair::open()?, [8, 8, 5000, 9, LARGE, 8]);
        let mut batch = Vec::new();
        for len in lengths {
            batch.push(patterned(pair.ends.near.pool(), 1, len).await?);
        }
        batch.push(patterned(pair.ends.far.pool(), 1, 8).await?);
        batch.push(patterned(pair.ends.near.pool(), 1, 7).await?);
        assert_fails!(pair.near.send_batch(pair.to_far, 1, &mut batch).await, ForeignBuffer);
        assert_eq!(batch.len(), 2);
        for len in lengths {
            pair.expect(1, len).await?;
        }
        let refused = assert_fails!(pair.far.recv_into(1, batch.remove(1)).await, ForeignBuffer);
        assert_eq!(refused.into_buffers(), pattern(1, 7));
        Ok(())
    });
}

#[test]
fn order_holds_over_several_queue_pairs() {
    run(async {
        let pair = Pair::with(|builder| builder.queue_pairs(3))?;
        assert_eq!(pair.near.address().to_string().split(',').count(), 3);
        pair.stream(&mixed_lengths(scaled(2000))).await?;
        pair.finish().await
    });
}

#[test]
fn order_holds_over_several_ports() {
    run(async {
        let ends = Ends::open();
        let active =
            |port: &&verbline::info::PortInfo| port.state == verbline::info::PortState::Active;
        let ports: Vec<u8> =
            ends.near.ports()?.iter().filter(active).map(|port| port.number).collect();
        if ports.len() < 2 {
            skip("the device has one active port");
        }
        let pair = Pair::on(ends, |builder| builder.ports(ports.clone()))?;
        pair.stream(&mixed_lengths(2000)).await?;
        pair.finish().await
    });
}

#[test]
fn a_small_pool_carries_many_times_its_size_both_ways_at_once() {
    run(async {
        let pair = Pair::on(Ends::with(|builder| builder.pool_limit(6 << 20)), |builder| builder)?;
        let Pair { ends, near, far, to_far, to_near } = &pair;
        let ends = Ends { near: ends.far.clone(), far: ends.near.clone() };
        let back =
            Pair { ends, near: far.clone(), far: near.clone(), to_far: *to_near, to_near: *to_far };
        let lengths = mixed_lengths(scaled(6000));
        try_join(pair.stream(&lengths), back.stream(&lengths)).await?;
        drop(back);
        pair.finish().await
    });
}

#[test]
fn bad_settings_handles_and_addresses_are_named() {
    run(async {
        let pair = Pair::open()?;
        let builder = || pair.ends.near.endpoint();
        let cramped = near_builder().pool_limit(512 << 10).open()?;
        assert_fails!(cramped.endpoint().build(), PoolExhausted, "need a pool of 1 MiB");
        assert_fails!(builder().queue_pairs(5).build(), InvalidInput, "queue pairs");
        assert_fails!(builder().ports([]).build(), InvalidInput, "ports");
        assert_fails!(builder().eager_limit(0).build(), InvalidInput, "eager limit");
        assert_fails!(builder().peer_timeout(Duration::ZERO).build(), InvalidInput, "timeout");
        assert_fails!(pair.near.send(pair.to_near, 0, ()).await, InvalidInput, "another endpoint");
        assert_fails!(pair.near.recv(Filter::any().source(pair.to_near)).await, InvalidInput);
        let other = if pair.ends.near.name() == "shm" { "net" } else { "shm" };
        let elsewhere = format!("ep1+{other}://1.1@[::1]:0/1/1024").parse()?;
        assert_fails!(pair.near.peer(&elsewhere), InvalidAddress, "fabric");

        let mebibyte = patterned(pair.ends.near.pool(), 0, 1 << 20).await?.freeze();
        let huge: BufferList<_> = std::iter::repeat_n(mebibyte, 1025).collect();
        assert_fails!(pair.near.send(pair.to_far, 0, huge).await, TooLarge, "1 GiB");
        pair.finish().await
    });
}
