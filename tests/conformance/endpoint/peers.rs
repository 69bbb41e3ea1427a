use super::*;
use futures::StreamExt;
use std::time::Instant;
use verbline::{
    endpoint::{Filter, PeerEvent},
    queue::Ud,
};

#[test]
fn a_ping_is_answered_by_a_peer_that_only_computes() {
    run(async {
        let pair = Pair::open()?;
        let began = Instant::now();
        let round_trip = pair.near.ping(pair.to_far).await?;
        assert!(Duration::ZERO < round_trip && round_trip <= began.elapsed());
        Ok(())
    });
}

#[test]
fn a_peer_that_is_stopped_for_a_while_gets_everything_and_nothing_twice() {
    run(async {
        let ends = Ends { near: open_device(), far: stoppable_device()? };
        let pair = Pair::on(ends, |builder| builder)?;
        turning(&pair.ends.far, pair.near.ping(pair.to_far)).await?;
        for _ in 0..3 {
            pair.send(1, 900).await?;
        }
        let before = pair.near.counters().packets_sent;
        eventually("it is probed", || pair.near.counters().packets_sent > before + 6).await;
        assert_eq!(pair.near.counters().packets_resent, 0);
        turning(&pair.ends.far, pair.flush()).await?;
        assert_eq!(pair.far.counters().messages_received, 3);
        Ok(())
    });
}

#[test]
fn a_silent_peer_fails_what_names_it_and_nothing_else() {
    run(async {
        let (device, stoppable) = (open_device(), stoppable_device()?);
        let endpoint = device.endpoint().peer_timeout(SHORT_TIMEOUT).send_backlog(1).build()?;
        let silent = stoppable.endpoint().build()?;
        let (peer, mut events) = (endpoint.peer(silent.address())?, endpoint.events());
        let (began, mut any) = (Instant::now(), endpoint.recv(0));
        let named = endpoint.recv(Filter::tag(0).source(peer));
        endpoint.send_copy(peer, 0, b"unheard").await?;
        let held_back = device.pool().copy_from_slice(b"held back").await?;
        let (send, flush, ping) = futures::join!(
            endpoint.send(peer, 0, held_back),
            endpoint.flush(peer),
            endpoint.ping(peer)
        );
        assert!(began.elapsed() >= SHORT_TIMEOUT);
        assert_eq!(assert_fails!(send, PeerLost, "peer_timeout").into_buffers(), b"held back");
        assert_fails!(flush, PeerLost);
        assert_fails!(ping, PeerLost);
        assert_fails!(named.await, PeerLost);
        assert_fails!(endpoint.recv(Filter::any().source(peer)).await, PeerLost);
        assert_eq!(events.next().await, Some(PeerEvent::Lost(peer)));
        assert!(poll_once(&mut any).is_pending());
        assert_fails!(endpoint.close().await, PeerLost);
        Ok(())
    });
}

#[test]
fn a_silent_peer_delays_no_other() {
    run(async {
        let (pair, stoppable) = (Pair::open()?, stoppable_device()?);
        let silent = stoppable.endpoint().build()?;
        let peer = pair.near.peer(silent.address())?;
        turning(&stoppable, pair.near.ping(peer)).await?;
        for len in [8, 10_000, 30_000, LARGE] {
            pair.near.send_copy(peer, 0, &pattern(0, len)).await?;
        }
        let mut flush = Box::pin(pair.near.flush(peer));
        pair.stream(&mixed_lengths(scaled(500))).await?;
        assert!(poll_once(&mut flush).is_pending());
        Ok(())
    });
}

#[test]
fn a_peer_that_is_gone_can_be_called_again() {
    run(async {
        let pair = Pair::open()?;
        let mut events = pair.near.events();
        pair.stream(&[8]).await?;
        pair.far.forget(pair.to_near);
        assert_eq!(events.next().await, Some(PeerEvent::Seen(pair.to_far)));
        assert_eq!(events.next().await, Some(PeerEvent::SaidGoodbye(pair.to_far)));
        assert_fails!(pair.near.send(pair.to_far, 0, ()).await, Disconnected);
        assert_eq!(pair.near.peer(pair.far.address())?, pair.to_far);
        pair.stream(&[8, LARGE]).await?;
        assert_eq!(events.next().await, Some(PeerEvent::Seen(pair.to_far)));
        Ok(())
    });
}

#[test]
fn a_restarted_peer_keeps_its_handle_and_gets_none_of_the_old_messages() {
    run(async {
        let (ends, stoppable) = (Ends::open(), stoppable_device()?);
        let (endpoint, first_life) =
            (ends.near.endpoint().build()?, stoppable.endpoint().identity(7).build()?);
        let (peer, mut events) = (endpoint.peer(first_life.address())?, endpoint.events());
        turning(&stoppable, endpoint.ping(peer)).await?;
        endpoint.send_copy(peer, 0, b"for the first life").await?;

        let second_life = ends.far.endpoint().identity(7).build()?;
        second_life.send(second_life.peer(endpoint.address())?, 1, ()).await?;
        assert_eq!(endpoint.recv(1).await?.source(), peer);
        let expected = [PeerEvent::Seen(peer), PeerEvent::Restarted(peer), PeerEvent::Seen(peer)];
        assert_eq!(events.by_ref().take(3).collect::<Vec<_>>().await, expected);
        assert_fails!(endpoint.flush(peer).await, PeerLost, "restarted");

        // Neither the old address nor the old life's packets bring that life back.
        assert_eq!(endpoint.peer(first_life.address())?, peer);
        turning(
            &stoppable,
            eventually("its ack is dropped", || endpoint.counters().foreign_packets > 0),
        )
        .await;
        endpoint.send_copy(peer, 0, b"for the second").await?;
        assert_eq!(*second_life.recv(0).await?, b"for the second");
        Ok(())
    });
}

#[test]
fn closing_delivers_what_was_sent_and_then_says_goodbye() {
    run(async {
        let (pair, lengths) = (Pair::open()?, mixed_lengths(60));
        let (mut events, waiting) = (pair.far.events(), pair.near.recv(0));
        for &len in &lengths {
            pair.send(0, len).await?;
        }
        let from_near = Filter::any().source(pair.to_near);
        let receiving = async {
            for &len in &lengths {
                assert!(*pair.far.recv(from_near).await? == pattern(0, len));
            }
            assert_fails!(pair.far.recv(from_near).await, Disconnected);
            Ok(())
        };
        try_join(pair.near.close(), receiving).await?;
        assert_fails!(waiting.await, Closed);
        assert_fails!(pair.near.send(pair.to_far, 0, ()).await, Closed);
        pair.far.close().await?;
        let expected = [PeerEvent::Seen(pair.to_near), PeerEvent::SaidGoodbye(pair.to_near)];
        assert_eq!(events.by_ref().collect::<Vec<_>>().await, expected);
        pair.ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn two_that_close_with_large_messages_for_each_other_do_not_wait_for_ever() {
    run(async {
        let pair = Pair::open()?;
        pair.send(0, LARGE).await?;
        pair.far.send_copy(pair.to_near, 0, &pattern(0, LARGE)).await?;
        let announced = |endpoint: &Endpoint| endpoint.counters().messages_received == 1;
        eventually("both are announced", || announced(&pair.near) && announced(&pair.far)).await;
        let (near, far) = futures::join!(pair.near.close(), pair.far.close());
        assert_fails!(near, Disconnected);
        assert_fails!(far, Disconnected);
        pair.ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn junk_short_and_foreign_packets_are_counted_and_dropped() {
    run(async {
        let pair = Pair::open()?;
        pair.stream(&[8]).await?;
        let (address, fabric) = (pair.far.address().to_string(), pair.ends.far.fabric());
        let (place, mtu) = address.split_once('@').and_then(|(_, it)| it.rsplit_once('/')).unwrap();
        let queue_pair =
            format!("{fabric}1://{place}?psn=0&mtu={mtu}&qkey={}&reads=0", 0x0123_4567);
        let stranger = pair.ends.near.queue_pair::<Ud>().build()?;
        let to = stranger.address_handle(&queue_pair.parse()?).await?;
        let unknown_session = [&[0xe4, 1][..], &[0; 40]].concat();
        for packet in [&[][..], &[0xe4], &unknown_session[..27], &[0xe3; 100], &unknown_session] {
            stranger.send_to(pair.ends.near.pool().copy_from_slice(packet).await?, &to).await?;
        }
        let dropped = || (pair.far.counters().junk_packets, pair.far.counters().foreign_packets);
        eventually("all are counted", || dropped() == (4, 1)).await;
        pair.stream(&[8, 5000]).await
    });
}
