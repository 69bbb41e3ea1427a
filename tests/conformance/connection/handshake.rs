//! Listening and connecting.

use super::by_hand::*;
use crate::support::*;
use futures::{AsyncReadExt, AsyncWriteExt, TryStreamExt, try_join};
use smol::net::{TcpListener, TcpStream};
use std::time::Duration;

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
        for hello in [&b"GET / HTTP/1.1"[..], b"VLCN\x02\0\x01\0\0\0\0\x01"] {
            let (mut socket, mut answer) =
                (TcpStream::connect(listener.local_addr()).await?, Vec::new());
            socket.write_all(hello).await?;
            socket.read_to_end(&mut answer).await?;
            assert!(answer.starts_with(b"VLCN\x03\x01"));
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
        let (mut after_hello, _) = Hand::greet(&ends, listener.local_addr()).await?;
        let mut within_hello = TcpStream::connect(listener.local_addr()).await?;
        within_hello.write_all(b"VLC").await?;
        let (near, far) = try_join!(ends.near.connect(listener.local_addr()), listener.accept())?;
        transfer(&near, &far, &[1]).await?;
        for silent in [&mut after_hello, &mut within_hello] {
            silent.read_to_end(&mut Vec::new()).await?;
        }
        Ok(())
    });
}

#[test]
fn ten_thousand_half_open_hellos_cost_bounded_memory_and_harm_nobody() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.connection().backlog(50).listen(ends.listen_address()).await?;
        let (address, hello) = (listener.local_addr(), hello(ends.near.fabric()));
        let (near, far) = try_join!(ends.near.connect(address), listener.accept())?;
        let (before, mut open) =
            (ends.far.pool().usage().in_use, std::collections::VecDeque::new());
        for serial in 0..scaled(10_000).max(800) {
            let mut socket = TcpStream::connect(address).await?;
            socket.write_all(&hello[..if serial % 2 == 0 { 9 } else { hello.len() }]).await?;
            open.push_back(socket);
            // Only so many are kept waiting, so the oldest has been closed or is about to be.
            if open.len() > 600 {
                _ = open.pop_front().ok_or("none is open")?.read_to_end(&mut Vec::new()).await;
            }
        }
        // A plain connection keeps one frame ready for what it sends.
        assert!(ends.far.pool().usage().in_use <= before + 8192);
        let (late, accepted) = try_join!(ends.near.connect(address), listener.accept())?;
        try_join!(transfer(&near, &far, &[1]), transfer(&late, &accepted, &[1])).map(drop)
    });
}

#[test]
fn a_listener_that_is_not_verbline_or_never_answers_gives_an_error_and_leaves_nothing() {
    run(async {
        let ends = Ends::open();
        let listener = TcpListener::bind(ends.listen_address()).await?;
        let address = listener.local_addr()?;
        for (answer, words) in [(&b"welcome"[..], "does not speak"), (b"VLCN\x04", "version 4")] {
            let answer = async {
                let (mut socket, _) = listener.accept().await?;
                socket.write_all(answer).await.map(|()| socket)
            };
            let (outcome, _socket) = futures::join!(ends.near.connect(address), answer);
            assert_fails!(outcome, Protocol, words);
        }
        let hasty = ends.near.connection().handshake_timeout(Duration::from_millis(300));
        assert_fails!(hasty.connect(address).await, TimedOut);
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
