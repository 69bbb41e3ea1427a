//! Peers that keep to the wire specification, and peers that do not.

use super::by_hand::*;
use crate::support::*;
use futures::try_join;
use verbline::{
    ErrorKind,
    info::FabricKind,
    queue::{ConnectOptions, Rc},
};

const PATH_TIMES_OUT: &str =
    "under emulation the path can time out first, and a peer by hand cannot rejoin";

fn require_queue_pairs(ends: &Ends) {
    if ends.near.fabric() == FabricKind::Net {
        skip("on TCP a connection has no queue pair");
    }
}

#[test]
fn frames_written_by_the_specification_are_understood() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.listen(ends.listen_address()).await?;
        let (hand, connection) = Hand::connect(&ends, &listener, false).await?;
        let pack = b"\x02\0\x02\0abcd\0\0\x01\0";
        hand.send(&ends, &[(MESSAGE, b"one"), (PACK, pack), (FIN, b"")]).await?;
        for expected in ["one", "ab", "cd", ""] {
            assert_eq!(connection.recv().await?.ok_or("too few")?, expected);
        }
        assert!(connection.recv().await?.is_none());
        connection.send_copy(b"reply").await?;
        let (bits, payload) = hand.recv().await.ok_or("no reply")?;
        assert!(matches!((bits >> 27, &payload[..]), (1, b"reply") | (2, b"\x05\0\x01\0reply")));
        Ok(())
    });
}

#[test]
fn a_malformed_frame_closes_its_connection_alone() {
    type Frame<'a> = (u32, &'a [u8]);
    let cases: [(&str, &[Frame]); 14] = [
        ("unknown kind", &[(15 << 27, b"")]),
        ("not due", &[(RESUME, &step(2))]),
        ("cut short", &[(PACK, b"\x09\0\x01\0abc")]),
        ("out of range", &[(PACK, b"\x01\0\0\0")]),
        ("above the agreed limit", &[(MESSAGE, &[0; 5001])]),
        ("above the agreed limit", &[(RTS | 0x3fff_ffff, b"")]),
        ("fragment of no message", &[(FRAGMENT, b"x")]),
        ("bulk address", &[(BULK_ADDRESS, b"nonsense")]),
        ("not announced", &[(CTS | 1, b"")]),
        ("with a payload", &[(FIN, b"x")]),
        ("too many credits", &[(CTS | 2000 << 16, b"")]),
        ("did not have", &[(RETURN | 999, b"")]),
        ("inside a message", &[(RTS | 99, b""), (FIN, b"")]),
        ("without a credit", &[(MESSAGE, &b"x"[..]); 17]),
    ];
    run(async {
        let ends = Ends::open();
        let address = ends.listen_address();
        let listener =
            ends.far.connection().max_message_size(5000).receive_depth(2).listen(address).await?;
        let (near, far) = try_join!(ends.near.connect(listener.local_addr()), listener.accept())?;
        for (words, frames) in cases {
            let (hand, connection) = Hand::connect(&ends, &listener, false).await?;
            hand.send(&ends, frames).await?;
            while hand.recv().await.is_some() {}
            let error = loop {
                if let Err(error) = connection.recv().await {
                    break error;
                }
            };
            assert!(
                error.kind() == ErrorKind::Protocol && error.to_string().contains(words),
                "{words}: {error}"
            );
            transfer(&near, &far, &[10]).await?;
        }
        drop((near, far));
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn random_frames_never_panic_or_leak() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.listen(ends.listen_address()).await?;
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..scaled(150) {
            let (hand, connection) = Hand::connect(&ends, &listener, false).await?;
            for _ in 0..6 {
                let header = random.u32(..12) << 27 | [0, 0, 0, 1, RTS | 9000][random.usize(..5)];
                let payload: Vec<u8> =
                    (0..[0, 0, 0, 6, 32][random.usize(..5)]).map(|_| random.u8(..3)).collect();
                hand.send(&ends, &[(header, &payload)]).await?;
            }
            drop(hand);
            while let Ok(Some(_)) = connection.recv().await {}
        }
        ends.all_buffers_return().await;
        Ok(())
    });
}

#[test]
fn a_peer_that_grants_credits_and_takes_no_frame_is_cut_off() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.listen(ends.listen_address()).await?;
        require_queue_pairs(&ends);
        if is_emulated() {
            skip(PATH_TIMES_OUT);
        }
        let (deaf, connection) = Hand::connect(&ends, &listener, true).await?;
        let message = ends.far.pool().copy_from_slice(&[7; 3000]).await?.freeze();
        let flood = async {
            for _ in 0..6 {
                deaf.send(&ends, &[(CTS | 1000 << 16, b"")]).await.unwrap();
                for _ in 0..1000 {
                    connection.send(message.clone()).await?;
                }
            }
            verbline::Result::<()>::Ok(())
        };
        assert_fails!(flood.await, Protocol, "frames that it does not take");
        Ok(())
    });
}

#[test]
fn frames_on_a_path_that_was_not_proposed_end_the_handshake() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.listen(ends.listen_address()).await?;
        require_queue_pairs(&ends);
        needs(Feature::ConnectByAddress);
        let (socket, join) = Hand::greet(&ends, listener.local_addr()).await?;
        let (private_data, at) = join.ok_or("nothing is offered")?;
        let join = async |private_data: Vec<u8>| {
            let pair = ends.near.queue_pair::<Rc>().build()?;
            pair.connect_to(at, &ConnectOptions::new().private_data(private_data))
                .await
                .map(|_| pair)
        };
        let mut guessed = private_data.clone();
        guessed[20] ^= 1;
        assert_fails!(join(guessed).await, Rejected);
        let hand = Hand { socket, pair: Some(join(private_data).await?) };
        hand.send(&ends, &[(MESSAGE, b"early")]).await?;
        assert_eq!(hand.socket.peek(&mut [0]).await?, 0);
        Ok(())
    });
}

#[test]
fn a_peer_that_sends_cts_and_takes_no_large_message_is_cut_off() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.listen(ends.listen_address()).await?;
        let (hand, connection) = Hand::connect(&ends, &listener, false).await?;
        require_queue_pairs(&ends);
        let message = ends.far.pool().copy_from_slice(&[7; 20_000]).await?.freeze();
        let flood = async {
            let mut sent = Ok(());
            for _ in 0..200 {
                sent = sent.and(connection.send(message.clone()).await.map_err(Into::into));
            }
            verbline::Result::and(sent, connection.flush().await)
        };
        let answer = async {
            while let Some((bits, frame)) = hand.recv().await {
                let answer = match bits {
                    RTS.. => (CTS | 1 << 16 | 1, &[][..]),
                    // The bulk queue pair is pointed at itself, where no receive is posted.
                    _ if bits >> 27 == BULK_ADDRESS >> 27 => (BULK_ADDRESS, &frame[..]),
                    _ => continue,
                };
                hand.send(&ends, &[answer]).await.unwrap();
            }
            std::future::pending().await
        };
        let outcome = smol::future::or(flood, answer).await;
        if is_emulated() && outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::PeerLost) {
            skip(PATH_TIMES_OUT);
        }
        assert_fails!(outcome, Protocol, "that it does not take");
        Ok(())
    });
}
