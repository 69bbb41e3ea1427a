//! Crowds on default settings under tokio: many sending tasks, many idle connections, and a healthy
//! client beside stopped ones. `VERBLINE_DEVICE` chooses the device.
//!
//! `cargo bench --bench scale` runs all three; name `senders`, `idle` or `stopped` for one.

use rustix::{
    process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit},
    time::{ClockId, clock_gettime},
};
use std::{
    error::Error,
    net::SocketAddr,
    process::{Child, Command},
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{task::JoinSet, time::sleep};
use verbline::{Connection, Device, Listener};

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// Ratios are the median of so many pairs, run in turn.
const PAIRS: usize = 5;

#[derive(Clone, Copy)]
struct Size {
    /// Of tasks and of idle connections. A hundredth of it is the number of stopped clients.
    crowd: usize,
    time: Duration,
}

#[tokio::main]
async fn main() -> Outcome {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
    let mut arguments: Vec<_> = std::env::args().skip(1).collect();
    // Under `cargo test`, it is enough that each one runs.
    let size = match arguments.extract_if(.., |argument| argument == "--bench").count() {
        0 => Size { crowd: 100, time: Duration::from_millis(10) },
        _ => Size { crowd: 10_000, time: Duration::from_secs(1) },
    };
    if let [role, address, count] = &arguments[..]
        && role == "clients"
    {
        return clients(address.parse()?, count.parse()?).await;
    }
    let is_wanted = |name: &str| arguments.iter().all(|it| it.starts_with('-') || it == name);
    if is_wanted("senders") {
        senders(size).await?;
    }
    if is_wanted("idle") {
        idle(size).await?;
    }
    if is_wanted("stopped") {
        stopped(size).await?;
    }
    Ok(())
}

/// A second process with connections that read all that comes. It is killed on drop.
struct Clients(Child);

impl Clients {
    async fn accept(
        listener: &Listener,
        count: usize,
        mut serve: impl FnMut(Connection),
    ) -> Outcome<Self> {
        let arguments = ["clients".into(), listener.local_addr().to_string(), count.to_string()];
        let clients = Self(Command::new(std::env::current_exe()?).args(arguments).spawn()?);
        for _ in 0..count {
            serve(listener.accept().await?);
        }
        Ok(clients)
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

async fn clients(address: SocketAddr, count: usize) -> Outcome {
    let (device, mut readers) = (Device::open_default()?, JoinSet::new());
    for _ in 0..count {
        let connection = device.connect(address).await?;
        connection.send_copy(b"hello").await?;
        readers.spawn(async move { while let Ok(Some(_)) = connection.recv().await {} });
    }
    readers.join_all().await;
    Ok(())
}

async fn pair(listener: &Listener) -> Outcome<(Connection, Connection)> {
    let device = Device::open_default()?;
    Ok(tokio::try_join!(device.connect(listener.local_addr()), listener.accept())?)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Tasks share one connection to a reader that is slower than they are.
async fn senders(Size { crowd, time }: Size) -> Outcome {
    let (sender, reader) = pair(&Device::open_default()?.listen("127.0.0.1:0").await?).await?;
    tokio::spawn(async move {
        while let Ok(Some(_)) = reader.recv().await {
            tokio::task::yield_now().await;
        }
    });
    let sender = Arc::new(sender);
    let rate = async |count| {
        let mut tasks = JoinSet::new();
        for sender in std::iter::repeat_n(sender.clone(), count) {
            tasks.spawn(async move { while sender.send_copy(&[1; 4096]).await.is_ok() {} });
        }
        sleep(time / 3).await;
        let (start, before) = (Instant::now(), sender.counters().messages_sent);
        sleep(time).await;
        let rate =
            (sender.counters().messages_sent - before) as f64 / start.elapsed().as_secs_f64();
        tasks.shutdown().await;
        rate
    };
    let mut ratios = Vec::new();
    for _ in 0..PAIRS {
        ratios.push(rate(crowd).await / rate(10).await);
    }
    println!("{crowd} sending tasks: {:.2} times the rate of 10", median(ratios));
    Ok(())
}

/// The private and the shared memory of this process that is resident.
fn resident_bytes() -> Outcome<[usize; 2]> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let bytes = |name| -> Outcome<usize> {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).ok_or(name)?;
        Ok(line.trim().trim_end_matches(" kB").parse::<usize>()? << 10)
    };
    Ok([bytes("RssAnon:")?, bytes("RssShmem:")?])
}

/// Each connection has had one message, and has a task that waits for the next.
async fn idle(Size { crowd, time }: Size) -> Outcome {
    let device = Device::open_default()?;
    let (listener, before) = (device.listen("127.0.0.1:0").await?, resident_bytes()?);
    let mut readers = JoinSet::new();
    let read = |connection: Connection| {
        readers.spawn(async move { while let Ok(Some(_)) = connection.recv().await {} });
    };
    let _clients = Clients::accept(&listener, crowd, read).await?;
    sleep(4 * time).await;
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (start, cpu_before) = (Instant::now(), cpu()?);
    sleep(10 * time).await;
    let percent = 100.0 * (cpu()? - cpu_before).div_duration_f64(start.elapsed());
    assert!(readers.try_join_next().is_none(), "an idle connection has ended");
    let after = resident_bytes()?;
    let [private, shared] = [0, 1].map(|kind| after[kind].saturating_sub(before[kind]) / crowd);
    println!(
        "{crowd} idle connections: {percent:.2}% of a core; each has {private} bytes of private \
         memory and {shared} of shared. That includes up to {} of the pool",
        device.pool().usage().in_use / crowd
    );
    Ok(())
}

/// A server with a card's usual pool echoes for one client, and has replies of 512 KiB for others
/// whose process is stopped.
async fn stopped(Size { crowd, time }: Size) -> Outcome {
    let latency = async |stopped: usize| {
        let device = Device::builder().pool_limit(6 << 20).open()?;
        let (listener, mut tasks) = (device.listen("127.0.0.1:0").await?, JoinSet::new());
        let mut connections = Vec::new();
        let clients = Clients::accept(&listener, stopped, |it| connections.push(it)).await?;
        for connection in connections {
            tasks.spawn(async move {
                while let Ok(mut reply) = connection.device().pool().alloc(512 << 10).await {
                    reply.resize(512 << 10, 7);
                    if connection.send(reply).await.is_err() {
                        break;
                    }
                }
            });
        }
        sleep(time / 10).await;
        kill_process(Pid::from_child(&clients.0), Signal::STOP)?;
        sleep(time).await;

        let (client, server) = pair(&listener).await?;
        tasks.spawn(async move {
            while let Ok(Some(request)) = server.recv().await
                && let Ok(reply) = server.device().pool().copy_from_slice(&request).await
                && server.send(reply).await.is_ok()
            {}
        });
        let (mut trips, end) = (Vec::new(), Instant::now() + time / 2);
        while trips.is_empty() || Instant::now() < end {
            let start = Instant::now();
            client.send_copy(&[1; 64]).await?;
            client.recv().await?;
            trips.push(start.elapsed().as_secs_f64() * 1e6);
        }
        Outcome::Ok(median(trips))
    };
    let (count, mut ratios, mut alone) = (crowd / 100, Vec::new(), Vec::new());
    for _ in 0..PAIRS {
        let usual = latency(0).await?;
        ratios.push(latency(count).await? / usual);
        alone.push(usual);
    }
    let (ratio, usual) = (median(ratios), median(alone));
    println!(
        "beside {count} stopped clients: {ratio:.2} times the usual round trip of {usual:.1} µs"
    );
    Ok(())
}
