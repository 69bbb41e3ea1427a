//! What the compared programs share: an echo server in a child process, and tasks that call it over one
//! connection. Both run on tokio's default runtime.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use std::{
    env,
    io::{BufRead, BufReader, Read},
    net::SocketAddr,
    process::{self, Command, Stdio},
    time::{Duration, Instant},
};
use verbline::Device;

const SERVER: &str = "SERVICES_SERVER";
const WARM_UP: Duration = Duration::from_millis(100);

#[derive(Clone, Parser)]
pub struct Options {
    /// tcp, default, or the name of a device
    #[arg(long, default_value = "tcp")]
    over: String,
    #[arg(long, default_value = "127.0.0.1:0")]
    pub address: SocketAddr,
    #[arg(long, default_value_t = 64)]
    pub size: usize,
    #[arg(long, default_value_t = 1)]
    callers: usize,
    #[arg(long, default_value_t = 500)]
    milliseconds: u64,
}

impl Options {
    /// `None` stands for tokio's TCP.
    pub fn device(&self) -> Result<Option<Device>> {
        Ok(match &*self.over {
            "tcp" => None,
            "default" => Some(Device::open_default()?),
            name => Some(Device::open(name)?),
        })
    }
}

/// Makes one call, and gives the length of the reply.
pub trait Caller: Clone + Send + 'static {
    fn call(&mut self) -> impl Future<Output = Result<usize>> + Send;
}

/// In the child, `listen` spawns a server and gives its address. The parent then prints one JSON object.
pub fn main<C: Caller>(
    listen: impl AsyncFnOnce(&Options) -> Result<SocketAddr>,
    connect: impl AsyncFnOnce(&Options, SocketAddr) -> Result<C>,
) -> Result<()> {
    let (options, runtime) = (Options::parse(), tokio::runtime::Runtime::new()?);
    if env::var_os(SERVER).is_some() {
        println!("{}", runtime.block_on(listen(&options))?);
        // The parent's end closes this pipe, however it comes.
        std::io::stdin().read_to_end(&mut Vec::new())?;
        process::exit(0);
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(SERVER, "1");
    let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(server.stdout.take().context("the server has no output")?);
    let address = output.lines().next().context("the server has failed")??.parse()?;
    let outcome = runtime.block_on(async {
        let caller = connect(&options, address).await?;
        rate(&options, &caller, WARM_UP).await?;
        rate(&options, &caller, Duration::from_millis(options.milliseconds)).await
    });
    server.kill().and_then(|()| server.wait())?;
    println!("{{\"msg_rate_mpps\": {}}}", outcome? / 1e6);
    Ok(())
}

/// The calls a second.
async fn rate(options: &Options, caller: &impl Caller, length: Duration) -> Result<f64> {
    let (start, size) = (Instant::now(), options.size);
    let tasks = (0..options.callers).map(|_| {
        let (mut caller, mut calls) = (caller.clone(), 0u64);
        tokio::spawn(async move {
            while start.elapsed() < length {
                ensure!(caller.call().await? == size, "a reply has the wrong length");
                calls += 1;
            }
            Ok(calls)
        })
    });
    let counts = futures::future::try_join_all(tasks.collect::<Vec<_>>()).await?;
    Ok(counts.into_iter().sum::<Result<u64>>()? as f64 / start.elapsed().as_secs_f64())
}
