//! Listening and connecting.

use crate::support::*;
use futures::{TryStreamExt, try_join};
use std::time::Duration;
use verbline::queue::{CmListener, ConnectOptions, Rc};

#[test]
fn connections_are_made_before_they_are_accepted() {
    run(async {
        let ends = Ends::open();
        let mut listener = ends.far.listen(ends.listen_address()).await?;
        let mut clients = Vec::new();
        for serial in 0..4usize {
            let client = ends.near.connect(listener.local_addr()).await?;
            assert_eq!(
                client.peer_addr().map(|peer| peer.port()),
                Some(listener.local_addr().port())
            );
            client.send_copy(&serial.to_le_bytes()).await?;
            clients.push(client);
        }
        let mut serials = Vec::new();
        for _ in 0..4 {
            let server = listener.try_next().await?.ok_or("the listener ends")?;
            serials.push(serial_of(&server.recv().await?.ok_or("no message")?));
        }
        serials.sort();
        assert_eq!(serials, [0, 1, 2, 3]);
        Ok(())
    });
}

#[test]
fn a_full_backlog_rejects_with_its_reason_and_a_dropped_listener_fails_those_that_wait() {
    run(async {
        let ends = Ends::open();
        let address = ends.listen_address();
        let listener = ends.far.connection().backlog(1).listen(address).await?;
        let address = listener.local_addr();
        // A handshake that the listener has not seen end makes way for the next.
        let mut waiting = ends.near.connect(address).await?;
        let refusal = loop {
            pause(20).await;
            match ends.near.connect(address).await {
                Ok(next) => waiting = next,
                refusal => break refusal,
            }
        };
        assert_fails!(refusal, Rejected, "wait to be accepted");
        drop(listener);
        assert_fails!(waiting.recv().await, PeerLost);
        assert_fails!(ends.near.connect(address).await, Rejected);
        Ok(())
    });
}

#[test]
fn a_caller_that_is_not_verbline_or_of_another_version_is_rejected_and_holds_up_nobody() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.listen(ends.listen_address()).await?;
        for hello in [&b""[..], b"GET / HTTP/1.1", b"VLCN\x01\0\x01\0\0\0\0\x01"] {
            let options = ConnectOptions::new().private_data(hello);
            let pair = ends.near.queue_pair::<Rc>().build()?;
            let refusal =
                assert_fails!(pair.connect_to(listener.local_addr(), &options).await, Rejected);
            assert!(refusal.rejection_data().is_some_and(|data| data.starts_with(b"VLCN\x02")));
        }
        let (near, far) = try_join!(ends.near.connect(listener.local_addr()), listener.accept())?;
        transfer(&near, &far, &[1]).await
    });
}

#[test]
fn a_caller_that_stays_silent_is_dropped_on_the_deadline_and_holds_up_nobody() {
    run(async {
        let (ends, timeout) = (Ends::open(), Duration::from_secs(3));
        let address = ends.listen_address();
        let listener = ends.far.connection().handshake_timeout(timeout).listen(address).await?;
        // This hello promises a first frame, which never comes.
        let options = ConnectOptions::new().private_data(*b"VLCN\x02\x01\x01\0\0\0\0\x01");
        let silent = ends.near.queue_pair::<Rc>().receive_ring(8192).build()?;
        silent.connect_to(listener.local_addr(), &options).await?;
        let (near, far) = try_join!(ends.near.connect(listener.local_addr()), listener.accept())?;
        transfer(&near, &far, &[1]).await?;
        assert_fails!(silent.recv().await, Disconnected);
        Ok(())
    });
}

#[test]
fn a_listener_that_is_not_verbline_or_never_answers_gives_an_error_and_leaves_nothing() {
    run(async {
        let ends = Ends::open();
        let listener = CmListener::<Rc>::bind(&ends.far, ends.listen_address()).await?;
        let pair = ends.far.queue_pair::<Rc>().build()?;
        let answer = async { listener.accept().await?.accept(&pair, b"welcome").await };
        let (outcome, _) = futures::join!(ends.near.connect(listener.local_addr()), answer);
        assert_fails!(outcome, Protocol, "does not speak");
        let hasty = ends.near.connection().handshake_timeout(Duration::from_millis(300));
        assert_fails!(hasty.connect(listener.local_addr()).await, TimedOut);
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn a_setting_out_of_range_is_named() {
    run(async {
        let ends = Ends::with(|builder| builder.pool_limit(1 << 20));
        let (address, settings) = (ends.listen_address(), || ends.far.connection());
        assert_fails!(settings().receive_depth(0).listen(address).await, InvalidInput, "depth");
        let cramped = far_builder().pool_limit(512 << 10).open()?;
        assert_fails!(cramped.listen(address).await, PoolExhausted, "need a pool of 1 MiB");
        assert_fails!(settings().backlog(0).listen(address).await, InvalidInput, "backlog");
        assert_fails!(
            settings().max_message_size(2 << 30).listen(address).await,
            InvalidInput,
            "message size"
        );
        assert_fails!(
            settings().peer_timeout(Duration::ZERO).connect(address).await,
            InvalidInput,
            "timeout"
        );
        assert_fails!(
            settings().handshake_timeout(Duration::MAX).connect(address).await,
            InvalidInput,
            "timeout"
        );
        Ok(())
    });
}
