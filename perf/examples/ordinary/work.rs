//! The kinds of traffic, and the server that answers them.

use crate::{
    link::{Link, Network, PREFIX, message},
    runtime::Runtime,
};
use anyhow::{Context, Result};
use futures::future::try_join_all;
use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::{Notify, mpsc};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Work {
    /// One request at a time
    PingPong,
    /// Likewise, with a sleep of a millisecond after each
    Paced,
    /// Likewise, and the server computes for 20 µs
    Think,
    /// Messages one way
    Stream,
    /// Likewise, of mixed sizes from 16 B to 256 KiB
    Mixed,
    /// 16 requests under way on one task
    Pipeline,
    /// 64 tasks that call over one connection
    Calls,
    /// Ping-pong on 100 connections
    FanIn,
    /// Likewise, and the server computes for 200 µs
    Compute,
    /// Connecting
    Connect,
}

impl Work {
    pub fn connections(self) -> usize {
        if matches!(self, Self::FanIn | Self::Compute) { 100 } else { 1 }
    }
}

/// The places in a message of whether it wants a reply, of the microseconds to compute, and of its caller.
const WANTS_REPLY: usize = PREFIX;
const MICROSECONDS: usize = PREFIX + 1;
const CALLER: usize = PREFIX + 2;

fn request(size: usize, microseconds: u8) -> Vec<u8> {
    let mut request = message(size);
    (request[WANTS_REPLY], request[MICROSECONDS]) = (1, microseconds);
    request
}

pub async fn serve((mut sender, mut receiver): Link) -> Result<()> {
    while let Some(request) = receiver.recv().await {
        if let microseconds @ 1.. = request[MICROSECONDS] {
            let end = Instant::now() + Duration::from_micros(microseconds.into());
            while Instant::now() < end {}
        }
        if request[WANTS_REPLY] == 1 {
            sender.send(&request, receiver.has_more()).await?;
        }
    }
    Ok(())
}

#[derive(Default)]
pub struct Tally {
    pub messages: u64,
    pub times: Vec<Duration>,
}

#[derive(Clone)]
pub struct Client {
    pub runtime: Runtime,
    pub network: Network,
    pub address: SocketAddr,
    pub end: Instant,
    pub size: usize,
}

const LOST: &str = "the server is gone";

impl Client {
    pub async fn run(&self, work: Work, links: Vec<Link>) -> Result<Tally> {
        let on_one = |link| {
            let client = self.clone();
            async move {
                match work {
                    Work::PingPong | Work::FanIn => client.ping_pong(link, 0, false).await,
                    Work::Paced => client.ping_pong(link, 0, true).await,
                    Work::Think => client.ping_pong(link, 20, false).await,
                    Work::Compute => client.ping_pong(link, 200, false).await,
                    Work::Stream => {
                        client
                            .stream(link, vec![client.size; ((64 << 10) / client.size).max(1)])
                            .await
                    }
                    Work::Mixed => client.stream(link, mixed_sizes()).await,
                    Work::Pipeline => client.pipeline(link).await,
                    Work::Calls => client.calls(link).await,
                    Work::Connect => client.connect().await,
                }
            }
        };
        self.sum(links.into_iter().map(on_one)).await
    }

    async fn sum(
        &self,
        tasks: impl Iterator<Item: Future<Output = Result<Tally>> + Send + 'static>,
    ) -> Result<Tally> {
        let tallies =
            try_join_all(tasks.map(|task| self.runtime.spawn(task)).collect::<Vec<_>>()).await?;
        let messages = tallies.iter().map(|tally| tally.messages).sum();
        Ok(Tally { messages, times: tallies.into_iter().flat_map(|tally| tally.times).collect() })
    }

    /// The time now, unless the run is over.
    fn begin(&self) -> Option<Instant> {
        Some(Instant::now()).filter(|&now| now < self.end)
    }

    async fn ping_pong(
        &self,
        (mut sender, mut receiver): Link,
        microseconds: u8,
        is_paced: bool,
    ) -> Result<Tally> {
        let (request, mut tally) = (request(self.size, microseconds), Tally::default());
        while let Some(start) = self.begin() {
            sender.send(&request, false).await?;
            receiver.recv().await.context(LOST)?;
            tally.count(start);
            if is_paced {
                self.runtime.pause().await;
            }
        }
        Ok(tally)
    }

    async fn stream(&self, (mut sender, mut receiver): Link, sizes: Vec<usize>) -> Result<Tally> {
        let (messages, mut tally) =
            (sizes.into_iter().map(message).collect::<Vec<_>>(), Tally::default());
        while self.begin().is_some() {
            for message in &messages {
                sender.send(message, true).await?;
            }
            tally.messages += messages.len() as u64;
        }
        sender.send(&request(64, 0), false).await?;
        receiver.recv().await.context(LOST).map(|_| tally)
    }

    async fn pipeline(&self, (mut sender, mut receiver): Link) -> Result<Tally> {
        let (request, mut tally) = (request(self.size, 0), Tally::default());
        for left in (0..16).rev() {
            sender.send(&request, left > 0).await?;
        }
        while tally.messages % 16 > 0 || self.begin().is_some() {
            receiver.recv().await.context(LOST)?;
            sender.send(&request, receiver.has_more()).await?;
            tally.messages += 1;
        }
        Ok(tally)
    }

    /// One task writes the callers' requests, and another wakes each for its reply.
    async fn calls(&self, (mut sender, mut receiver): Link) -> Result<Tally> {
        let replies: Arc<[Notify]> = (0..64).map(|_| Notify::new()).collect();
        let ((queue, mut queued), mut request) = (mpsc::unbounded_channel(), request(self.size, 0));
        self.runtime.detach(async move {
            while let Some(caller) = queued.recv().await {
                request[CALLER] = caller;
                sender.send(&request, !queued.is_empty()).await?;
            }
            anyhow::Ok(())
        });
        let to_wake = replies.clone();
        self.runtime.detach(async move {
            while let Some(reply) = receiver.recv().await {
                to_wake[usize::from(reply[CALLER])].notify_one();
            }
        });
        let caller = |number: u8| {
            let (client, queue, replies) = (self.clone(), queue.clone(), replies.clone());
            async move {
                let mut tally = Tally::default();
                while let Some(start) = client.begin() {
                    queue.send(number)?;
                    replies[usize::from(number)].notified().await;
                    tally.count(start);
                }
                Ok(tally)
            }
        };
        self.sum((0..64).map(caller)).await
    }

    async fn connect(&self) -> Result<Tally> {
        let mut tally = Tally::default();
        // More would leave too many ports waiting for their reuse.
        while let Some(start) = self.begin().filter(|_| tally.messages < 2000) {
            let (mut sender, mut receiver) = self.network.connect(self.address).await?;
            tally.times.push(start.elapsed());
            tally.messages += 1;
            sender.send(&request(64, 0), false).await?;
            receiver.recv().await.context(LOST)?;
        }
        Ok(tally)
    }
}

impl Tally {
    fn count(&mut self, start: Instant) {
        if self.messages.is_multiple_of(8) {
            self.times.push(start.elapsed());
        }
        self.messages += 1;
    }
}

/// Each doubling of the size is about two thirds as common.
fn mixed_sizes() -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut size = || {
        let doublings = (0..13).take_while(|_| random.u8(..3) > 0).count();
        random.usize(16 << doublings..32 << doublings)
    };
    (0..1000).map(|_| size()).collect()
}
