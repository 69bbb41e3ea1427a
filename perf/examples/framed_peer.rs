//! The yardstick for `conn-bw -d net`: tokio's `Framed` with `LengthDelimitedCodec` on loopback,
//! fed in batches through 64 KiB buffers, each end on a core of its own.
//!
//! `cargo run --release -p verbline-perf --example framed_peer -- [SIZE] [MESSAGES]` prints one JSON
//! object. As in `verbline-perf`, the clock stops when the last message has been received.

mod support;

use anyhow::{Context, Result, ensure};
use futures::{SinkExt, StreamExt};
use std::{
    net::{TcpListener, TcpStream},
    thread,
    time::Instant,
};
use tokio_util::{
    bytes::Bytes,
    codec::{Framed, LengthDelimitedCodec},
};

const BUFFER: usize = 64 << 10;

type Frames = Framed<tokio::net::TcpStream, LengthDelimitedCodec>;

fn main() -> Result<()> {
    let argument = |index, default| {
        let parsed = std::env::args().nth(index).map_or(Ok(default), |text| text.parse());
        parsed.context("usage: framed_peer [SIZE] [MESSAGES]")
    };
    let (size, count): (usize, usize) = (argument(1, 64)?, argument(2, 1_000_000)?);
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (near, far) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);

    let receiver = thread::spawn(move || {
        on_core(0, far, async |frames| {
            for _ in 0..count {
                let message = frames.next().await.context("the sender hung up")??;
                ensure!(message.len() == size, "a message of {} bytes", message.len());
            }
            Ok(Instant::now())
        })
    });
    let start = on_core(1, near, async |frames| {
        // Static, so that a clone costs no atomic operation.
        let payload = Bytes::from_static(vec![7; size].leak());
        let start = Instant::now();
        for _ in 0..count {
            frames.feed(payload.clone()).await?;
        }
        SinkExt::<Bytes>::flush(frames).await?;
        Ok(start)
    })?;
    let seconds = (receiver.join().expect("the receiver panicked")? - start).as_secs_f64();

    let rate = count as f64 / seconds;
    let result = serde_json::json!({
        "test": "tokio-framed",
        "size": size,
        "iterations": count,
        "msg_rate_mpps": rate / 1e6,
        "bw_mib_s": rate * size as f64 / f64::from(1 << 20),
    });
    println!("{result}");
    Ok(())
}

/// Runs `work` on a runtime of its own, pinned to the allowed CPU at `index` if there is one.
fn on_core(
    index: usize,
    socket: TcpStream,
    work: impl AsyncFnOnce(&mut Frames) -> Result<Instant>,
) -> Result<Instant> {
    support::pin_to_core(index)?;
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let socket = tokio::net::TcpStream::from_std(socket)?;
        let mut frames = Framed::with_capacity(socket, LengthDelimitedCodec::new(), BUFFER);
        frames.set_backpressure_boundary(BUFFER);
        work(&mut frames).await
    })
}
