//! A peer that is a plain queue pair, and writes its frames by the wire specification.

use crate::support::*;
use futures::try_join;
use verbline::{
    Connection, ErrorKind, Listener,
    queue::{CmListener, ConnectOptions, Message, QueuePair, Rc},
};

const CTS: u32 = 0;
const MESSAGE: u32 = 1 << 27;
const PACK: u32 = 2 << 27;
const FRAGMENT: u32 = 3 << 27;
const BULK_ADDRESS: u32 = 4 << 27;
const FIN: u32 = 5 << 27;
const RETURN: u32 = 7 << 27;
const RTS: u32 = 1 << 31;
const HELLO: [u8; 12] = *b"VLCN\x02\0\x01\0\0\0\0\x01";

async fn by_hand(ends: &Ends, listener: &Listener) -> Outcome<(QueuePair<Rc>, Connection)> {
    let pair = ends.near.queue_pair::<Rc>().receive_ring(8192).receive_depth(32).build()?;
    let options = ConnectOptions::new().private_data(HELLO);
    let (_, connection) =
        try_join!(pair.connect_to(listener.local_addr(), &options), listener.accept())?;
    Ok((pair, connection))
}

/// Stops at the first frame that fails, as the other end may have closed by then.
async fn send_frames(ends: &Ends, pair: &QueuePair<Rc>, frames: &[(u32, &[u8])]) -> Outcome {
    for &(header, payload) in frames {
        let payload = ends.near.pool().copy_from_slice(payload).await?;
        if pair.post(Message::new(payload).immediate(header)).await.is_err() {
            break;
        }
    }
    Ok(())
}

#[test]
fn frames_written_by_the_specification_are_understood() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.listen(ends.listen_address()).await?;
        let (pair, connection) = by_hand(&ends, &listener).await?;
        let pack = b"\x02\0\x02\0abcd\0\0\x01\0";
        send_frames(&ends, &pair, &[(MESSAGE, b"one"), (PACK, pack), (FIN, b"")]).await?;
        for expected in ["one", "ab", "cd", ""] {
            assert_eq!(connection.recv().await?.ok_or("too few")?, expected);
        }
        assert!(connection.recv().await?.is_none());
        connection.send_copy(b"reply").await?;
        let reply = pair.recv().await?;
        assert_eq!(
            (&reply[..], reply.immediate().map(|bits| bits >> 27)),
            (&b"reply"[..], Some(1))
        );
        Ok(())
    });
}

#[test]
fn a_malformed_frame_closes_its_connection_alone() {
    type Frame<'a> = (u32, &'a [u8]);
    let cases: [(&str, &[Frame]); 13] = [
        ("unknown kind", &[(9 << 27, b"")]),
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
        ("without a credit", &[(MESSAGE, &b"x"[..]); 3]),
    ];
    run(async {
        let ends = Ends::open();
        let address = ends.listen_address();
        let listener =
            ends.far.connection().max_message_size(5000).receive_depth(2).listen(address).await?;
        let (near, far) = try_join!(ends.near.connect(listener.local_addr()), listener.accept())?;
        for (words, frames) in cases {
            let (pair, connection) = by_hand(&ends, &listener).await?;
            send_frames(&ends, &pair, frames).await?;
            pair.closed().await;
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
            let (pair, connection) = by_hand(&ends, &listener).await?;
            for _ in 0..6 {
                let header =
                    random.u32(..9).min(7) << 27 | [0, 0, 0, 1, RTS | 9000][random.usize(..5)];
                let payload: Vec<u8> =
                    (0..[0, 0, 0, 6, 32][random.usize(..5)]).map(|_| random.u8(..3)).collect();
                send_frames(&ends, &pair, &[(header, &payload)]).await?;
            }
            drop(pair);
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
        let deaf = ends.near.queue_pair::<Rc>().build()?;
        let options = ConnectOptions::new().private_data(HELLO);
        let (_, connection) =
            try_join!(deaf.connect_to(listener.local_addr(), &options), listener.accept())?;
        let message = ends.far.pool().copy_from_slice(&[7; 3000]).await?.freeze();
        let flood = async {
            for _ in 0..6 {
                send_frames(&ends, &deaf, &[(CTS | 1000 << 16, b"")]).await.unwrap();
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
fn a_peer_that_floods_a_connect_that_nobody_polls_is_cut_off() {
    run(async {
        let ends = Ends::open();
        ends.require("shared receive queues", |has| has.shared_receive_queues);
        let listener = CmListener::<Rc>::bind(&ends.far, ends.listen_address()).await?;
        let mut connecting = std::pin::pin!(ends.near.connect(listener.local_addr()));
        let unanswered = async { panic!("it ended: {:?}", connecting.as_mut().await) };
        let request = smol::future::or(listener.accept(), unanswered).await?;
        let pair = ends.far.queue_pair::<Rc>().build()?;
        request.accept(&pair, &HELLO).await?;
        let (payload, mut sent) = (ends.far.pool().copy_from_slice(b"x").await?.freeze(), 0);
        while pair.post(Message::new(payload.clone()).immediate(MESSAGE)).await.is_ok() {
            sent += 1;
            assert!(sent < 20_000, "the frames pile up");
        }
        let read_all = async {
            let connection = connecting.await?;
            while connection.recv().await?.is_some() {}
            Ok::<_, verbline::Error>(())
        };
        assert_fails!(read_all.await, Protocol, "without a credit");
        Ok(())
    });
}

#[test]
fn a_peer_that_sends_cts_and_takes_no_large_message_is_cut_off() {
    run(async {
        let ends = Ends::open();
        let listener = ends.far.listen(ends.listen_address()).await?;
        let (pair, connection) = by_hand(&ends, &listener).await?;
        let message = ends.far.pool().copy_from_slice(&[7; 20_000]).await?.freeze();
        let flood = async {
            let mut sent = Ok(());
            for _ in 0..200 {
                sent = sent.and(connection.send(message.clone()).await.map_err(Into::into));
            }
            verbline::Result::and(sent, connection.flush().await)
        };
        let answer = async {
            while let Ok(frame) = pair.recv().await {
                let answer = match frame.immediate() {
                    Some(RTS..) => (CTS | 1 << 16 | 1, &[][..]),
                    // The bulk queue pair is pointed at itself, where no receive is posted.
                    Some(bits) if bits >> 27 == BULK_ADDRESS >> 27 => (BULK_ADDRESS, &frame[..]),
                    _ => continue,
                };
                send_frames(&ends, &pair, &[answer]).await.unwrap();
            }
            std::future::pending().await
        };
        assert_fails!(smol::future::or(flood, answer).await, Protocol, "that it does not take");
        Ok(())
    });
}
