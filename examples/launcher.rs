//! A launcher that starts N processes, which ping each other, pass a barrier and do an all-to-all.
//!
//!     cargo run --example launcher [N]
//!
//! All that the launcher does is to pass addresses on, as lines of text.

use futures::future::try_join_all;
use std::{
    env,
    error::Error,
    io::{BufRead, BufReader, Write, stdin},
    process::{Command, ExitCode, Stdio},
};
use verbline::{
    Device, Endpoint,
    endpoint::{Filter, Peer},
};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const BARRIER: u64 = 1 << 32;
const BLOCK: u64 = 2 << 32;
const BLOCK_LEN: usize = 64 << 10;

fn main() -> Outcome<ExitCode> {
    if env::var_os("VERBLINE_STANDIN").is_some() {
        eprintln!("the stand-in device joins no two processes");
        return Ok(ExitCode::from(77));
    }
    match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => launch(4)?,
        [count] => launch(count.parse()?)?,
        [flag, rank] if flag == "--rank" => futures::executor::block_on(work(rank.parse()?))?,
        _ => return Err("usage: launcher [N]".into()),
    }
    Ok(ExitCode::SUCCESS)
}

fn launch(count: usize) -> Outcome {
    let (mut workers, mut addresses) = (Vec::new(), String::new());
    for rank in 0..count {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--rank", &rank.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut worker = command.spawn()?;
        let mut output = BufReader::new(worker.stdout.take().ok_or("no output")?);
        if output.read_line(&mut addresses)? == 0 {
            return Err(format!("rank {rank} gave no address").into());
        }
        workers.push((worker, output));
    }
    for (worker, _) in &mut workers {
        worker.stdin.take().ok_or("no input")?.write_all(addresses.as_bytes())?;
    }
    for (rank, (mut worker, mut output)) in workers.into_iter().enumerate() {
        std::io::copy(&mut output, &mut std::io::stdout())?;
        if !worker.wait()?.success() {
            return Err(format!("rank {rank} failed").into());
        }
    }
    Ok(())
}

async fn work(rank: usize) -> Outcome {
    let endpoint = Device::open_default()?.endpoint().identity(rank as u64).build()?;
    println!("{}", endpoint.address());
    let peers = stdin().lines().map(|line| Ok(endpoint.peer(&line?.parse()?)?));
    let peers = peers.collect::<Outcome<Vec<_>>>()?;

    let round_trips = try_join_all(peers.iter().map(|&peer| endpoint.ping(peer))).await?;
    println!("rank {rank}: round trips {round_trips:.0?}");
    barrier(&endpoint, rank, &peers).await?;
    all_to_all(&endpoint, rank, &peers).await?;
    println!("rank {rank}: has a block from each of {}", peers.len());
    Ok(endpoint.close().await?)
}

/// In each round, a rank tells one that is twice as far away that it has come this far.
async fn barrier(endpoint: &Endpoint, rank: usize, peers: &[Peer]) -> Outcome {
    let count = peers.len();
    for distance in (0..).map(|round| 1 << round).take_while(|&distance| distance < count) {
        let tag = BARRIER | distance as u64;
        endpoint.send(peers[(rank + distance) % count], tag, ()).await?;
        endpoint.recv(Filter::tag(tag).source(peers[(rank + count - distance) % count])).await?;
    }
    Ok(())
}

/// Each rank sends each a block of its own, which goes straight into the buffer posted for it.
async fn all_to_all(endpoint: &Endpoint, rank: usize, peers: &[Peer]) -> Outcome {
    let (pool, count) = (endpoint.device().pool(), peers.len());
    let filling = |from: usize, to: usize| (from * 31 + to) as u8;
    for step in 0..count {
        let (to, from) = ((rank + step) % count, (rank + count - step) % count);
        let receive = endpoint
            .recv_into(Filter::tag(BLOCK).source(peers[from]), pool.alloc(BLOCK_LEN).await?);
        let mut block = pool.alloc(BLOCK_LEN).await?;
        block.resize(BLOCK_LEN, filling(rank, to));
        endpoint.send(peers[to], BLOCK, block).await?;
        assert!(*receive.await? == [filling(from, rank); BLOCK_LEN]);
    }
    Ok(())
}
