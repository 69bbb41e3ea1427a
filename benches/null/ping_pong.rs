//! Messages between two ends in one thread, on a device that delivers them.
//!
//! Each end has a poller of its own, as two processes would. A message is in place before its
//! receive is polled, so no instruction is spent on waiting for it.

use crate::{BATCH, PAYLOAD};
use futures::future::try_join;
use std::{
    hint::black_box,
    pin::pin,
    sync::atomic::{AtomicUsize, Ordering},
    task::{Context, Poll, Waker},
};
use verbline::{
    Connection, Device, Endpoint, Result, Wait,
    endpoint::{self, Filter, Peer},
    memory::{Buffer, Gather, SharedBuffer},
    queue::{self, QueuePair, Rc},
    transfer::{Access, Pages},
};

const TAG: u64 = 1;
/// A page costs the same at any size. Larger ones would be cut into more slices than on a card, as the
/// stand-in takes so long over each.
const PAGE: usize = 256;

/// How often a future was not ready between the first message and the last.
pub static WAITS: AtomicUsize = AtomicUsize::new(0);

/// The devices of the two ends, and the length of a message.
pub struct Setup {
    devices: [Device; 2],
    /// Where the second end listens.
    address: &'static str,
    len: usize,
}

impl Setup {
    /// A card of the stand-in, opened twice.
    pub fn cards() -> Result<Self> {
        Self::open("standin1", "127.77.0.2:0", PAYLOAD.len())
    }

    /// As `verbline-perf send-lat -d shm -s 8`.
    pub fn shm() -> Result<Self> {
        Self::open("shm", "127.0.0.1:0", 8)
    }

    fn open(name: &str, address: &'static str, len: usize) -> Result<Self> {
        let open = || Device::builder().name(name).hosted().wait(Wait::Spin).open();
        Ok(Self { devices: [open()?, open()?], address, len })
    }

    /// Gives the output, and how often the future was not ready.
    fn run<T>(&self, future: impl Future<Output = Result<T>>) -> Result<(T, usize)> {
        let (mut future, mut waits) = (pin!(future), 0);
        loop {
            match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(output) => return Ok((output?, waits)),
                Poll::Pending => waits += 1,
            }
            self.devices.iter().for_each(|device| _ = device.poller().turn(BATCH));
        }
    }

    /// Makes the ends, runs `traffic` between them, and closes them.
    fn measure<E: End>(&self, traffic: impl AsyncFnOnce(&[E; 2]) -> Result<()>) -> Result<()> {
        let (ends, _) = self.run(E::connect(self))?;
        WAITS.store(self.run(traffic(&ends))?.1, Ordering::Relaxed);
        let [one, other] = ends;
        self.run(try_join(one.close(), other.close())).map(drop)
    }

    async fn payload(&self, end: usize) -> Result<SharedBuffer> {
        let mut buffer = self.devices[end].pool().alloc(self.len).await?;
        buffer.extend_from_slice(&PAYLOAD[..self.len]);
        Ok(buffer.freeze())
    }
}

/// One end of a layer that sends and receives.
pub trait End: Sized {
    /// What a batch is received as.
    type Message: Gather + std::ops::Deref<Target: AsRef<[u8]>>;

    async fn connect(setup: &Setup) -> Result<[Self; 2]>;
    async fn send(&self, message: SharedBuffer) -> Result<()>;
    async fn recv(&self) -> Result<Buffer>;
    /// Leaves `batch` empty.
    async fn send_batch(&self, batch: &mut Vec<Buffer>) -> Result<()>;
    async fn recv_batch(&self, messages: &mut Vec<Self::Message>) -> Result<usize>;
    async fn close(self) -> Result<()>;
}

/// Lone messages, to and fro. Like `verbline-perf`, each end sends clones of one buffer.
pub fn singly<E: End>(setup: Setup, count: usize) -> Result<()> {
    setup.measure(async |ends: &[E; 2]| {
        let payloads = [setup.payload(0).await?, setup.payload(1).await?];
        for from in (0..count).map(|number| number % 2) {
            ends[from].send(payloads[from].clone()).await?;
            assert_eq!(black_box(&ends[1 - from].recv().await?[..]).len(), setup.len);
        }
        Ok(())
    })
}

/// Batches, to and fro. Each message is allocated, filled, looked at and freed.
pub fn in_batches<E: End>(setup: Setup, count: usize) -> Result<()> {
    setup.measure(async |ends: &[E; 2]| {
        let (mut batch, mut messages) = (Vec::new(), Vec::new());
        for from in (0..count / BATCH).map(|number| number % 2) {
            setup.devices[from].pool().alloc_batch(PAYLOAD.len(), BATCH, &mut batch).await?;
            batch.iter_mut().for_each(|buffer| buffer.extend_from_slice(&PAYLOAD));
            ends[from].send_batch(&mut batch).await?;
            while messages.len() < BATCH {
                assert!(ends[1 - from].recv_batch(&mut messages).await? > 0, "the peer has left");
            }
            messages.iter().for_each(|message| _ = black_box((**message).as_ref()));
            setup.devices[1 - from].pool().free_batch(&mut messages);
        }
        Ok(())
    })
}

/// Transfers of 2,048 pages, none of which touches the next. Unless the list `is_prepared`, each makes it anew.
pub fn pages(setup: Setup, count: usize, is_prepared: bool) -> Result<()> {
    const PAGES: usize = 2048;
    let list = || Pages::numbered(PAGE, 0..PAGES, (0..PAGES).rev());
    setup.measure(async |[near, far]: &[Connection; 2]| {
        let [ours, theirs] = [near, far].map(|end| end.device().register(vec![0; PAGE * PAGES]));
        let (lease, prepared) = (far.lend(&theirs, .., Access::WRITE).await?, list()?);
        while near.rails().iter().all(|rail| rail.bytes == 0) {
            near.write(&lease.ticket(), &ours, &prepared).await?;
        }
        for _ in 0..count / PAGES {
            let pages = if is_prepared { prepared.clone() } else { list()? };
            near.write(&lease.ticket(), &ours, &pages).await?;
        }
        Ok(())
    })
}

impl End for QueuePair<Rc> {
    type Message = queue::Received<Buffer, <Rc as queue::Transport>::Source>;

    async fn connect(setup: &Setup) -> Result<[Self; 2]> {
        let build = |end: usize| setup.devices[end].queue_pair().receive_ring(setup.len).build();
        let ends: [Self; 2] = [build(0)?, build(1)?];
        try_join(ends[0].connect(&ends[1].address()), ends[1].connect(&ends[0].address())).await?;
        Ok(ends)
    }

    async fn send(&self, message: SharedBuffer) -> Result<()> {
        Ok(self.send(message).await.map(drop)?)
    }

    async fn recv(&self) -> Result<Buffer> {
        Ok(self.recv().await?.into_buffers())
    }

    async fn send_batch(&self, batch: &mut Vec<Buffer>) -> Result<()> {
        *batch = self.post_batch(std::mem::take(batch)).await?;
        self.device().pool().free_batch(batch);
        Ok(())
    }

    async fn recv_batch(&self, messages: &mut Vec<Self::Message>) -> Result<usize> {
        self.recv_batch(messages, BATCH).await
    }

    async fn close(self) -> Result<()> {
        Ok(())
    }
}

impl End for Connection {
    type Message = Buffer;

    async fn connect(setup: &Setup) -> Result<[Self; 2]> {
        let [client, server] = &setup.devices;
        let listener = server.listen(setup.address).await?;
        Ok(try_join(client.connect(listener.local_addr()), listener.accept()).await?.into())
    }

    async fn send(&self, message: SharedBuffer) -> Result<()> {
        Ok(self.send(message).await?)
    }

    async fn recv(&self) -> Result<Buffer> {
        Ok(self.recv().await?.expect("the peer has left"))
    }

    async fn send_batch(&self, batch: &mut Vec<Buffer>) -> Result<()> {
        self.send_batch(batch).await
    }

    async fn recv_batch(&self, messages: &mut Vec<Buffer>) -> Result<usize> {
        self.recv_batch(messages, BATCH).await
    }

    async fn close(self) -> Result<()> {
        self.close().await
    }
}

/// An endpoint and its one peer.
pub struct Tagged {
    endpoint: Endpoint,
    peer: Peer,
}

impl End for Tagged {
    type Message = endpoint::Received;

    async fn connect(setup: &Setup) -> Result<[Self; 2]> {
        let build = |end: usize| setup.devices[end].endpoint().build();
        let (one, other) = (build(0)?, build(1)?);
        let peers = (one.peer(other.address())?, other.peer(one.address())?);
        Ok([Self { endpoint: one, peer: peers.0 }, Self { endpoint: other, peer: peers.1 }])
    }

    async fn send(&self, message: SharedBuffer) -> Result<()> {
        Ok(self.endpoint.send(self.peer, TAG, message).await?)
    }

    async fn recv(&self) -> Result<Buffer> {
        Ok(self.endpoint.recv(Filter::tag(TAG).source(self.peer)).await?.into_buffers())
    }

    async fn send_batch(&self, batch: &mut Vec<Buffer>) -> Result<()> {
        self.endpoint.send_batch(self.peer, TAG, batch).await
    }

    async fn recv_batch(&self, messages: &mut Vec<Self::Message>) -> Result<usize> {
        self.endpoint.recv_batch(Filter::tag(TAG).source(self.peer), messages, BATCH).await
    }

    async fn close(self) -> Result<()> {
        self.endpoint.close().await
    }
}
