use super::*;
use futures::future::try_join_all;
use verbline::endpoint::Filter;

/// Endpoints with small rings, on the two devices in turn.
fn crowd(
    ends: &Ends,
    count: usize,
    set: impl Fn(EndpointBuilder) -> EndpointBuilder,
) -> Outcome<Vec<Endpoint>> {
    let devices = [&ends.near, &ends.far].into_iter().cycle().take(count);
    let build = |(rank, device): (usize, &Device)| {
        set(device.endpoint().identity(rank as u64).receive_depth(16)).build()
    };
    Ok(devices.enumerate().map(build).collect::<Result<_, _>>()?)
}

#[test]
fn all_send_large_messages_to_all_through_one_data_queue_pair_each() {
    run(async {
        let (ends, len) = (Ends::open(), 5000);
        let all = crowd(&ends, 5, |builder| builder.data_queue_pairs(1).eager_limit(1024))?;
        let exchange = async |endpoint: &Endpoint| {
            let peers: Vec<_> =
                all.iter().map(|other| endpoint.peer(other.address())).collect::<Result<_, _>>()?;
            for round in 0..3 {
                for &peer in &peers {
                    let seed = endpoint.address().identity() * 10 + round;
                    endpoint.send_copy(peer, 0, &pattern(seed, len)).await?;
                }
            }
            let receives =
                (0..3).flat_map(|_| &peers).map(|&peer| endpoint.recv(Filter::tag(0).source(peer)));
            for (place, message) in try_join_all(receives).await?.into_iter().enumerate() {
                assert!(*message == pattern((place % 5 * 10 + place / 5) as u64, len));
            }
            Outcome::Ok(())
        };
        try_join_all(all.iter().map(exchange)).await?;
        try_join_all(all.iter().map(Endpoint::close)).await?;
        drop(all);
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn many_senders_share_a_small_ring_and_each_keeps_its_order() {
    run(async {
        let (ends, count) = (Ends::open(), scaled(200));
        let senders = crowd(&ends, 12, |builder| builder.send_backlog(8192))?;
        let receiver = ends.far.endpoint().receive_depth(32).build()?;
        let send = async |sender: &Endpoint| {
            let peer = sender.peer(receiver.address())?;
            for serial in 0..count {
                sender.send_copy(peer, serial as u64, &[0; 900]).await?;
            }
            sender.flush(peer).await
        };
        let receiving = async {
            let mut next = [0; 12];
            for _ in 0..12 * count {
                let message = receiver.recv(Filter::any()).await?;
                let next =
                    &mut next[receiver.identity_of(message.source()).expect("a peer") as usize];
                assert_eq!(message.tag(), std::mem::replace(next, *next + 1));
            }
            Ok(())
        };
        Ok(try_join(try_join_all(senders.iter().map(send)), receiving).await.map(drop)?)
    });
}

#[test]
fn a_full_table_refuses_newcomers_until_a_peer_is_gone() {
    run(async {
        let ends = Ends::open();
        let (server, clients) =
            (ends.far.endpoint().max_peers(2).build()?, crowd(&ends, 3, |builder| builder)?);
        let mut handles = Vec::new();
        for client in &clients {
            client.send(client.peer(server.address())?, 0, ()).await?;
            if handles.len() < 2 {
                handles.push(server.recv(0).await?.source());
            }
        }
        eventually("the third is refused", || server.counters().refused_packets > 0).await;
        assert_fails!(server.peer(clients[2].address()), OutOfResources, "max_peers");
        server.forget(handles[0]);
        assert_eq!(server.identity_of(server.recv(0).await?.source()), Some(2));
        assert_fails!(server.send(handles[0], 0, ()).await, InvalidInput, "handle");
        assert_eq!((server.identity_of(handles[1]), server.counters().peers), (Some(1), 2));
        Ok(())
    });
}

#[test]
fn threads_share_an_endpoint() {
    run(async {
        let (pair, count) = (Pair::open()?, scaled(1000));
        let Pair { near, far, to_far, .. } = &pair;
        std::thread::scope(|scope| {
            for tag in 0..3 {
                scope.spawn(move || {
                    for serial in 0..count {
                        block_on(near.send_copy(*to_far, tag, &serial.to_le_bytes())).unwrap();
                    }
                });
                scope.spawn(move || {
                    (0..count).for_each(|serial| {
                        assert_eq!(serial_of(&block_on(far.recv(tag)).unwrap()), serial)
                    });
                });
            }
        });
        pair.finish().await
    });
}

#[test]
fn peers_beyond_the_data_queue_pairs_are_served_in_pieces_at_once() {
    run(async {
        let ends = Ends::open();
        let receiver = ends.far.endpoint().data_queue_pairs(2).build()?;
        let senders = crowd(&ends, 6, |builder| builder)?;
        for sender in &senders {
            sender.send_copy(sender.peer(receiver.address())?, 0, &pattern(0, 33 << 10)).await?;
        }
        eventually("all are announced", || receiver.counters().messages_received == 6).await;
        let peers = senders.iter().map(|sender| receiver.peer(sender.address()).unwrap());
        try_join_all(peers.map(|peer| receiver.recv(Filter::any().source(peer)))).await?;
        assert!(receiver.counters().large_in_pieces >= 4);
        Ok(())
    });
}

#[test]
fn a_free_place_in_the_backlog_wakes_few_of_the_waiting_senders() {
    run(async {
        let ends = Ends::with(|builder| builder.wait(verbline::Wait::Sleep));
        let (pair, count) = (Pair::on(ends, |builder| builder.send_backlog(4096))?, 500);
        let (pair, polls) = (&pair, &std::cell::Cell::new(0));
        let payload = patterned(pair.ends.near.pool(), 1, 1000).await?.freeze();
        let send = |_| {
            let mut send = Box::pin(pair.near.send(pair.to_far, 1, payload.clone()));
            std::future::poll_fn(move |cx| {
                polls.set(polls.get() + 1);
                send.as_mut().poll(cx)
            })
        };
        let mut sends: futures::stream::FuturesUnordered<_> = (0..count).map(send).collect();
        while let Some(sent) = futures::StreamExt::next(&mut sends).await {
            sent?;
        }
        assert!(polls.get() < 30 * count, "{} polls", polls.get());
        pair.flush().await
    });
}
