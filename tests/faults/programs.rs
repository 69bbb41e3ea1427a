//! Seeded ordinary programs, which would finish on TCP, finish with the smallest pool and the right
//! bytes: beside peers that stop reading, are stopped, or are killed.

use crate::support::*;
use futures::{
    FutureExt, TryFutureExt,
    future::{LocalBoxFuture, join_all, pending, try_join_all},
    try_join,
};
use std::cell::RefCell;
use verbline::{
    Connection, Device, Endpoint, Listener, Result,
    endpoint::{self, EndpointAddress, Filter},
    memory::Buffer,
};

const POOL: usize = 1 << 20;
/// The peers that come to a bad end. Each has a flow that never ends.
const VICTIMS: usize = 3;

/// One end of an ordered flow of messages.
enum Flow<'a> {
    Connection(Box<Connection>),
    Tagged(&'a Endpoint, endpoint::Peer, u64),
}

impl Flow<'_> {
    async fn send(&self, message: Buffer) -> Result<()> {
        match self {
            Self::Connection(connection) => Ok(connection.send(message).await?),
            Self::Tagged(endpoint, peer, tag) => Ok(endpoint.send(*peer, *tag, message).await?),
        }
    }

    async fn send_copy(&self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Connection(connection) => connection.send_copy(bytes).await,
            Self::Tagged(endpoint, peer, tag) => endpoint.send_copy(*peer, *tag, bytes).await,
        }
    }

    async fn recv(&self) -> Outcome<Buffer> {
        Ok(match self {
            Self::Connection(connection) => connection.recv().await?.ok_or("an early end")?,
            Self::Tagged(endpoint, peer, tag) => {
                endpoint.recv(Filter::tag(*tag).source(*peer)).await?.into_buffers()
            }
        })
    }

    /// Sends `bytes` in a buffer that the program allocates, if its pool has one so large.
    async fn send_own(&self, device: &Device, bytes: &[u8]) -> Result<()> {
        match bytes.len() <= POOL / 2 {
            true => self.send(device.pool().copy_from_slice(bytes).await?).await,
            false => self.send_copy(bytes).await,
        }
    }
}

/// A device, and its way to make flows.
struct Side {
    device: Device,
    endpoint: Option<Endpoint>,
}

impl Side {
    fn new(builder: verbline::DeviceBuilder, is_tagged: bool) -> Outcome<Self> {
        let device = builder.pool_limit(POOL).open()?;
        require(&device, !is_tagged || device.capabilities().unreliable_datagram, "datagrams");
        let endpoint = is_tagged.then(|| device.endpoint().build()).transpose()?;
        Ok(Self { device, endpoint })
    }

    fn address(&self) -> Outcome<&EndpointAddress> {
        Ok(self.endpoint.as_ref().ok_or("no endpoint")?.address())
    }

    fn tagged(&self, peer: &EndpointAddress, tag: u64) -> Outcome<Flow<'_>> {
        let own = self.endpoint.as_ref().ok_or("no endpoint")?;
        Ok(Flow::Tagged(own, own.peer(peer)?, tag))
    }

    /// Flows to the other process's endpoint, if this side has one.
    fn meet(&self, other: &mut Peer) -> Outcome<Vec<Flow<'_>>> {
        let Some(own) = &self.endpoint else { return Ok(Vec::new()) };
        other.say(own.address())?;
        let address = other.hear()?;
        (0..VICTIMS as u64).map(|tag| self.tagged(&address, tag)).collect()
    }
}

/// A server, and a client that has all its healthy flows.
struct Stage {
    server: Side,
    client: Side,
    listener: Option<Listener>,
}

impl Stage {
    async fn new(is_tagged: bool) -> Outcome<Self> {
        let (server, client) =
            (Side::new(far_builder(), is_tagged)?, Side::new(near_builder(), is_tagged)?);
        let ends = Ends { near: client.device.clone(), far: server.device.clone() };
        let listener = match is_tagged {
            true => None,
            false => Some(server.device.listen(ends.listen_address()).await?),
        };
        Ok(Self { server, client, listener })
    }

    /// The client's end and the server's.
    async fn flow(&self, tag: u64) -> Outcome<[Flow<'_>; 2]> {
        if let Some(listener) = &self.listener {
            let ends =
                try_join!(self.client.device.connect(listener.local_addr()), listener.accept())?;
            return Ok(<[_; 2]>::from(ends).map(|end| Flow::Connection(end.into())));
        }
        let Self { client, server, .. } = self;
        Ok([client.tagged(server.address()?, tag)?, server.tagged(client.address()?, tag)?])
    }
}

/// The sizes of one flow's messages, from 0 to three times the pool.
fn sizes(random: &mut fastrand::Rng) -> Vec<usize> {
    let (count, largest) = (random.usize(1..=scaled(60)), random.usize(..=POOL));
    let mut sizes = mixed_sizes(random.u64(..), count, largest);
    if random.u8(..4) == 0 {
        sizes[random.usize(..count)] = random.usize(POOL..=3 * POOL);
    }
    sizes
}

async fn produce(flow: &Flow<'_>, device: &Device, sizes: &[usize]) -> Outcome {
    for (serial, &len) in sizes.iter().enumerate() {
        let bytes = pattern(serial as u64, len);
        if serial % 2 == 0 {
            flow.send_own(device, &bytes).await?
        } else {
            flow.send_copy(&bytes).await?
        }
    }
    Ok(())
}

/// Checks the messages, of which it keeps one in `keep_each` until the program ends.
async fn consume(
    flow: &Flow<'_>,
    sizes: &[usize],
    kept: &RefCell<Vec<Buffer>>,
    keep_each: usize,
) -> Outcome {
    for (serial, &len) in sizes.iter().enumerate() {
        let message = flow.recv().await?;
        assert!(message == pattern(serial as u64, len), "message {serial}, of {len} bytes");
        kept.borrow_mut().extend((serial % keep_each == 1).then_some(message));
    }
    Ok(())
}

/// Passes messages on: some as they came, and some in a new buffer while it holds the old one.
async fn forward(from: &Flow<'_>, to: &Flow<'_>, device: &Device, count: usize) -> Outcome {
    for serial in 0..count {
        let message = from.recv().await?;
        if serial % 3 == 0 {
            to.send(message).await?
        } else {
            to.send_own(device, &message).await?
        }
    }
    Ok(())
}

async fn run_program(stage: &Stage, seed: u64) -> Outcome {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut flows, kept, keep_each) = (Vec::new(), &RefCell::default(), random.usize(1..8));
    for index in 0..2 * random.u64(1..=4) {
        flows.push((stage.flow(seed << 8 | index).await?, sizes(&mut random)));
    }
    let (client, server) = (&stage.client.device, &stage.server.device);
    let mut tasks: Vec<LocalBoxFuture<'_, Outcome>> = Vec::new();
    for (index, ([near, far], sizes)) in flows.iter().enumerate() {
        let [next_near, next_far] = &flows[(index + 1) % flows.len()].0;
        let (source, sink, relay) = match seed % 4 {
            0 => ((near, client), near, Some(far)),           // echo
            1 => ((near, client), next_near, Some(next_far)), // relay
            2 => ((far, server), near, None),                 // fan-out
            _ => ((near, client), far, None),                 // fan-in
        };
        tasks.push(produce(source.0, source.1, sizes).boxed_local());
        tasks.extend(relay.map(|to| forward(far, to, server, sizes.len()).boxed_local()));
        tasks.push(consume(sink, sizes, kept, keep_each).boxed_local());
    }
    try_join_all(tasks).await.map(drop).map_err(|error| format!("seed {seed}: {error}").into())
}

/// Keeps a flow busy in both directions, until it fails.
async fn flood(flow: &Flow<'_>, device: &Device) {
    let (bytes, sizes) = (pattern(0, POOL / 2), [64, 3000, 40_000, POOL / 2].into_iter().cycle());
    let send = async {
        for len in sizes {
            flow.send_own(device, &bytes[..len]).await?;
        }
        Result::<()>::Ok(())
    };
    let read = async { while flow.recv().await.is_ok() {} };
    futures::join!(send.unwrap_or_else(drop), read);
}

/// Runs the programs while the server floods `victims`.
async fn run_programs(
    stage: &Stage,
    victims: &[Flow<'_>],
    mut strike: impl FnMut() -> Outcome,
) -> Outcome {
    let floods = join_all(victims.iter().map(|flow| flood(flow, &stage.server.device)));
    let programs = async {
        pause(20).await;
        strike()?;
        for seed in 0..if is_emulated() { 4 } else { 24 } {
            run_program(stage, seed).await?;
        }
        Ok(())
    };
    smol::future::or(programs, floods.then(|_| pending())).await
}

fn beside_peers_that_do_not_read(is_tagged: bool) {
    run(async {
        let stage = Stage::new(is_tagged).await?;
        let (mut deaf, mut victims) = (Vec::new(), Vec::new());
        for tag in 0..VICTIMS as u64 {
            let [near, far] = stage.flow(!tag).await?;
            deaf.push(near);
            victims.push(far);
        }
        run_programs(&stage, &victims, || Ok(())).await?;
        drop(victims);
        // The endpoint would otherwise linger for what was never received.
        if let (Some(server), Some(client)) = (&stage.server.endpoint, &stage.client.endpoint) {
            server.forget(server.peer(client.address())?);
        }
        Ok(())
    });
}

fn beside_a_process_that(is_tagged: bool, strike: fn(&mut Peer) -> Outcome) {
    let parent = async |child: &mut Peer| {
        if standin::is_in_use() {
            skip("the stand-in card does not reach other processes");
        }
        let stage = Stage::new(is_tagged).await?;
        let mut victims = stage.server.meet(child)?;
        if let Some(listener) = &stage.listener {
            child.say(listener.local_addr())?;
            while victims.len() < VICTIMS {
                victims.push(Flow::Connection(listener.accept().await?.into()));
            }
        }
        run_programs(&stage, &victims, || strike(child)).await?;
        if let Some(Flow::Tagged(endpoint, peer, _)) = victims.first() {
            endpoint.forget(*peer);
        }
        Ok(())
    };
    in_two_processes(parent, async |parent| {
        let side = Side::new(near_builder(), is_tagged)?;
        let mut flows = side.meet(parent)?;
        let address: Option<std::net::SocketAddr> =
            (!is_tagged).then(|| parent.hear()).transpose()?;
        while let Some(address) = address.filter(|_| flows.len() < VICTIMS) {
            flows.push(Flow::Connection(side.device.connect(address).await?.into()));
        }
        join_all(flows.iter().map(|flow| flood(flow, &side.device))).await;
        Ok(())
    });
}

macro_rules! on_each_layer {
    ($($layer:ident: $is_tagged:literal),*) => {$(
        mod $layer {
            use super::*;

            #[test]
            fn finish_beside_peers_that_do_not_read() {
                beside_peers_that_do_not_read($is_tagged);
            }

            #[test]
            fn finish_beside_a_process_that_is_stopped() {
                beside_a_process_that($is_tagged, |child| child.stop());
            }

            #[test]
            fn finish_beside_a_process_that_is_killed() {
                beside_a_process_that($is_tagged, Peer::kill);
            }
        }
    )*};
}

on_each_layer!(on_connections: false, on_endpoints: true);
