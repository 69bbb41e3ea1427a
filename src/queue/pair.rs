use super::{
    Connected, Transport,
    state::{Pair, QueueKey},
};
use crate::{
    Device, Error, ErrorKind, Result,
    address::QueuePairAddress,
    fabric::{Path, PortChoice},
    poller::{Io, PollerRef},
    qp::QueueSettings,
};
use std::{ffi::c_void, fmt, marker::PhantomData, ptr::NonNull, sync::Arc};

/// A send queue and a receive queue of transport `T`. See the [module](super) for an example.
///
/// Clones share the queue pair, from any task or thread. Dropping the last one destroys it and
/// cancels its requests, except that what a [`sink`](Self::sink) has taken is sent first.
///
/// The first failed request stops it. All that is outstanding, and each later call, then fails
/// with that first cause, until it is [`reset`](Self::reset).
pub struct QueuePair<T: Transport> {
    pub(super) handle: Arc<Handle>,
    transport: PhantomData<T>,
}

pub(super) struct Handle {
    pub device: Device,
    pub key: QueueKey,
    pub local: Local,
}

/// Where a queue pair's packets come from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Local {
    pub port: PortChoice,
    pub path: Path,
    /// Its first address. All but the PSN, and on some fabrics the number, outlast a reset.
    pub address: QueuePairAddress,
}

impl Handle {
    #[inline]
    pub fn poller(&self) -> &PollerRef {
        &self.device.poller().0
    }

    /// Runs `call` under the poller's lock.
    #[inline]
    pub fn with<T>(&self, call: impl FnOnce(&mut Pair, &mut Io) -> T) -> T {
        self.poller().with(|core| {
            let (pair, io) = self.key.pair(core);
            call(pair, io)
        })
    }

    /// Likewise, in a `Drop`.
    pub fn clean_up(&self, call: impl FnOnce(&mut Pair, &mut Io)) {
        self.poller().clean_up(|core| {
            let (pair, io) = self.key.pair(core);
            call(pair, io);
        });
    }

    pub fn inspect<T>(&self, read: impl FnOnce(&Pair, &Io) -> T) -> T {
        self.poller().inspect(|core| {
            let (pair, io) = self.key.pair(core);
            read(pair, io)
        })
    }

    /// Waits for a state of the queue pair.
    pub async fn watch<T>(&self, mut found: impl FnMut(&mut Pair) -> Option<T>) -> T {
        let state = self.poller().until(|core| {
            let (pair, io) = self.key.pair(core);
            io.waiters.register(&mut pair.watchers);
            found(pair)
        });
        state.await
    }
}

/// A queue pair's libibverbs objects, for what this crate does not wrap.
///
/// Using them is `unsafe`: they live only as long as the [`QueuePair`], and the poller goes on
/// using them. It does not count requests posted by hand, and drops their completions; give those
/// a `wr_id` with bits 30 and 31 set. Do not poll the completion queues, which may have no lock, or
/// post to a queue pair that is [exclusive](super::QueuePairBuilder::exclusive).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RawQueuePair {
    /// The `struct ibv_qp`.
    pub queue_pair: NonNull<c_void>,
    /// The `struct ibv_cq` of its sends.
    pub send_completions: NonNull<c_void>,
    /// The `struct ibv_cq` of its receives.
    pub receive_completions: NonNull<c_void>,
}

impl<T: Transport> QueuePair<T> {
    pub(super) fn new(
        device: Device,
        settings: QueueSettings,
        shared: Option<QueueKey>,
    ) -> Result<Self> {
        let (port, path) = (settings.spec.port, settings.spec.path);
        let (key, address) = device.poller().0.with(|core| {
            QueueKey::new_pair(core, settings, shared)
                .map(|key| (key, key.pair(core).0.qp.address()))
        })?;
        let handle = Arc::new(Handle { device, key, local: Local { port, path, address } });
        Ok(Self { handle, transport: PhantomData })
    }

    /// The device that it is on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.handle.device
    }

    /// The port that it is on.
    pub fn port(&self) -> u8 {
        self.handle.local.port.number
    }

    /// What a peer needs in order to reach it. A [`reset`](Self::reset) changes it.
    pub fn address(&self) -> QueuePairAddress {
        self.handle.inspect(|pair, _| pair.qp.address())
    }

    /// The largest payload that goes inline.
    pub fn inline_limit(&self) -> usize {
        self.handle.inspect(|pair, _| pair.qp.sends.inline_limit())
    }

    /// Its libibverbs objects; `None` on a software fabric.
    pub fn raw(&self) -> Option<RawQueuePair> {
        let handles = self.handle.inspect(|pair, io| pair.qp.raw_handles(io));
        let [queue_pair, send_completions, receive_completions] = handles?;
        Some(RawQueuePair { queue_pair, send_completions, receive_completions })
    }

    /// Stops it at once, and waits until each outstanding operation has ended, with `Closed` unless
    /// it had completed. Messages that had arrived can still be read.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let receive = client.recv_into(device.pool().alloc(64).await?);
    /// client.abort().await;
    /// assert_eq!(receive.await.unwrap_err().into_buffers().capacity(), 64);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Once polled, it stops the queue pair whether or not it is cancelled.
    pub async fn abort(&self) {
        let cause = Error::new(ErrorKind::Closed, "the queue pair was closed");
        self.handle.with(|pair, io| pair.fail(io, cause));
        // Another task may reset it first.
        let has_stopped = |pair: &Pair| pair.qp.stopped().is_some() || pair.qp.failure().is_none();
        self.handle.watch(|pair| has_stopped(pair).then_some(())).await;
    }

    /// [Aborts](Self::abort) it, and frees the messages that were not read.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// client.send(()).await?;
    /// server.purge().await;
    /// assert!(server.recv().await.is_err());
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// As for [`abort`](Self::abort).
    pub async fn purge(&self) {
        self.abort().await;
        self.handle
            .poller()
            .with(|core| self.handle.key.read(core, |pair, _| (pair.discard_unread(), ())));
    }

    /// [Purges](Self::purge) it and makes it as new, with a new [`address`](Self::address).
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// client.reset().await?;
    /// let other = device.queue_pair::<Rc>().build()?;
    /// client.connect(&other.address()).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If the device has failed, or refuses.
    ///
    /// # Cancel safety
    /// Cancelling leaves it closed.
    pub async fn reset(&self) -> Result<()> {
        self.abort().await;
        // Under the lock the port is known only as it was last seen.
        self.device().seam().choose_port(self.port(), Some(self.handle.local.port.gid_index))?;
        self.handle.poller().with(|core| self.handle.key.reset(core))
    }

    /// Waits until it has stopped, and tells why: a failure, the peer's closing, or this
    /// end's. On a card, a peer's death shows only when something is sent to it.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// client.abort().await;
    /// assert_eq!(client.closed().await.kind(), verbline::ErrorKind::Closed);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn closed(&self) -> Error {
        self.handle.watch(|pair| pair.qp.stopped().cloned()).await
    }
}

impl<T: Connected> QueuePair<T> {
    /// Connects to the queue pair at `peer`, which must connect to this one's
    /// [`address`](Self::address) in turn. This does not wait for that; on a card, what is sent
    /// earlier is retried for half a second on [`Rc`](super::Rc), and lost on [`Uc`](super::Uc).
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let (left, right) = (device.queue_pair::<Rc>().build()?, device.queue_pair::<Rc>().build()?);
    /// left.connect(&right.address()).await?;
    /// right.connect(&left.address()).await?;
    /// assert_eq!(left.peer_address(), Some(right.address()));
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `InvalidAddress` if the peer is on another fabric; `InvalidInput` if this one is connected
    /// already; the device's error if it finds no path.
    ///
    /// # Cancel safety
    /// Once polled, it goes on whether or not it is cancelled.
    pub async fn connect(&self, peer: &QueuePairAddress) -> Result<()> {
        self.handle.with(|pair, io| pair.qp.connect(io, peer))?;
        self.handle.watch(|pair| pair.qp.connected()).await
    }

    /// The address that it is connected to.
    pub fn peer_address(&self) -> Option<QueuePairAddress> {
        self.handle.inspect(|pair, _| pair.qp.peer())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.poller().clean_up(|core| self.key.drop_pair(core));
    }
}

impl<T: Transport> Clone for QueuePair<T> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), transport: PhantomData }
    }
}

impl<T: Transport> fmt::Debug for QueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePair").field(&T::KIND).field(&self.address()).finish()
    }
}
