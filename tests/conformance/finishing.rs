//! A side that has finished, and blocks outside the library, leaves its peer waiting for nothing.

use crate::support::*;
use futures::future::try_join;
use std::{sync::mpsc, thread};
use verbline::{Connection, Endpoint, Wait, queue::*};

const LARGEST: usize = 40_000;

/// The lengths that each side sends in one round. Each way to travel gets its turn to come last.
fn lengths(round: usize) -> impl Iterator<Item = usize> {
    [8, 5000, 9000, 100, LARGEST].into_iter().cycle().skip(round).take(1 + round % 6)
}

/// Runs each side's rounds on a thread of its own, which blocks after each until the other is done.
fn in_rounds<S: Sync>(sides: [S; 2], round: impl Fn(&S, &S, usize) -> Outcome + Sync) -> Outcome {
    let side = |own, other, done: mpsc::Sender<()>, other_done: mpsc::Receiver<()>| {
        for number in 0..scaled(60) {
            round(own, other, number).unwrap();
            done.send(()).unwrap();
            other_done.recv_timeout(3 * PATIENCE).expect("the other side finishes its round");
        }
    };
    let ([near, far], there, back) = (&sides, mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(|| side(far, near, back.0, there.1));
        side(near, far, there.0, back.1);
    });
    Ok(())
}

/// Sends and receives a round's messages at once. `recv` gives a message's length.
async fn exchange(
    round: usize,
    send: impl AsyncFn(&[u8]) -> Outcome,
    flush: impl Future<Output = verbline::Result<()>>,
    recv: impl AsyncFn() -> Outcome<usize>,
) -> Outcome {
    let sending = async {
        for len in lengths(round) {
            send(&[0; LARGEST][..len]).await?;
        }
        Outcome::Ok(flush.await?)
    };
    let receiving = async {
        for len in lengths(round) {
            assert_eq!(recv().await?, len);
        }
        Ok(())
    };
    try_join(sending, receiving).await.map(drop)
}

fn sleepers() -> Ends {
    Ends::with(|builder| builder.wait(Wait::Sleep))
}

#[test]
fn a_queue_pair_that_has_finished_owes_its_peer_nothing() {
    run(async {
        needs(Feature::RnrRetry);
        let ends = sleepers();
        let ring = |pair: QueuePairBuilder<Rc>| pair.receive_ring(LARGEST).receive_depth(4);
        let (near, far) = ends.link(ring, ring).await?;
        in_rounds([near, far], |own, _, round| {
            let send = async |bytes: &[u8]| {
                own.tell(own.pool().copy_from_slice(bytes).await?).await?;
                Ok(())
            };
            block_on(exchange(round, send, async { Ok(()) }, async || Ok(own.recv().await?.len())))
        })
    });
}

#[test]
fn a_connection_that_has_finished_owes_its_peer_nothing() {
    run(async {
        let ends = sleepers();
        ends.require("RC", |capabilities| capabilities.reliable_connected);
        in_rounds(ends.connections().await?.into(), |own: &Connection, _, round| {
            let pool = own.device().pool();
            let send =
                async |bytes: &[u8]| Ok(own.send(pool.copy_from_slice(bytes).await?).await?);
            let recv = async || Ok(own.recv().await?.ok_or("the stream ends early")?.len());
            block_on(exchange(round, send, async { own.flush().await }, recv))
        })
    });
}

#[test]
fn an_endpoint_that_has_finished_owes_its_peer_nothing() {
    run(async {
        needs(Feature::Datagrams);
        let ends = sleepers();
        let sides = [ends.near.endpoint().build()?, ends.far.endpoint().build()?];
        in_rounds(sides, |own: &Endpoint, other, round| {
            let peer = own.peer(other.address())?;
            let send = async |bytes: &[u8]| Ok(own.send_copy(peer, 0, bytes).await?);
            let flush = async { own.flush(peer).await };
            block_on(exchange(round, send, flush, async || Ok(own.recv(0).await?.len())))
        })
    });
}
