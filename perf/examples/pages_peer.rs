//! The yardsticks for `transfer-bw`: a local `memcpy` of the same scattered pages, and one TCP stream of
//! as many bytes on loopback, from one long buffer into another, each end on a core of its own.
//! With `tcp-spin` the ends never sleep.
//!
//! `cargo run --release -p verbline-perf --example pages_peer -- memcpy|tcp|tcp-spin SIZE PAGES ROUNDS` prints one
//! JSON object.

mod support;

use anyhow::{Context, Result, bail};
use std::{
    hint::black_box,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    ops::Range,
    time::{Duration, Instant},
};
use support::pin_to_core;

const USAGE: &str = "usage: pages_peer memcpy|tcp|tcp-spin SIZE PAGES ROUNDS";

fn main() -> Result<()> {
    let number = |index| std::env::args().nth(index).and_then(|it| it.parse().ok()).context(USAGE);
    let (size, pages, rounds): (usize, usize, usize) = (number(2)?, number(3)?, number(4)?);
    let way = std::env::args().nth(1).unwrap_or_default();
    let time = match &*way {
        "memcpy" => copy(size, pages, rounds)?,
        "tcp" | "tcp-spin" => stream(size * pages, rounds, way == "tcp-spin")?,
        _ => bail!(USAGE),
    };
    let rate = (pages * rounds) as f64 / time.as_secs_f64();
    let result = serde_json::json!({
        "test": way,
        "size": size,
        "iterations": pages * rounds,
        "msg_rate_mpps": rate / 1e6,
        "bw_mib_s": rate * size as f64 / f64::from(1 << 20),
    });
    println!("{result}");
    Ok(())
}

/// The time of `rounds`, after a tenth as many that warm up.
fn timed(rounds: usize, mut round: impl FnMut() -> Result<()>) -> Result<Duration> {
    (0..rounds.div_ceil(10)).try_for_each(|_| round())?;
    let start = Instant::now();
    (0..rounds).try_for_each(|_| round()).map(|()| start.elapsed())
}

fn copy(size: usize, pages: usize, rounds: usize) -> Result<Duration> {
    let [sources, targets] = [1, 2].map(|seed| {
        let mut places = Vec::from_iter(0..2 * pages);
        fastrand::Rng::with_seed(seed).shuffle(&mut places);
        places
    });
    let [from, mut to] = [1u8, 2].map(|byte| vec![byte; 2 * pages * size]);
    pin_to_core(0)?;
    timed(rounds, || {
        for (source, target) in sources.iter().zip(&targets).take(pages) {
            to[target * size..][..size].copy_from_slice(&from[source * size..][..size]);
        }
        black_box(&mut to);
        Ok(())
    })
}

/// Has `call` move all of `len` bytes, a part at a time.
fn move_all(len: usize, mut call: impl FnMut(Range<usize>) -> io::Result<usize>) -> Result<()> {
    const PART: usize = 256 << 10;
    let mut done = 0;
    while done < len {
        match call(done..len.min(done + PART)) {
            Ok(0) => bail!("the other end hung up"),
            Ok(moved) => done += moved,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// As with a transfer, a round ends when its sender hears that all has arrived.
fn stream(len: usize, rounds: usize, spins: bool) -> Result<Duration> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (mut near, mut far) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    for socket in [&near, &far] {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(spins)?;
    }
    let receiver = std::thread::spawn(move || {
        pin_to_core(0)?;
        let mut to = vec![2; len];
        timed(rounds, || {
            move_all(len, |part| far.read(&mut to[part]))?;
            move_all(1, |_| far.write(&[1]))
        })
    });
    pin_to_core(1)?;
    let from = vec![1; len];
    let time = timed(rounds, || {
        move_all(len, |part| near.write(&from[part]))?;
        move_all(1, |_| near.read(&mut [0]))
    });
    drop(near);
    receiver.join().expect("the receiver panicked").and(time)
}
