use super::{Connected, Transport};
use crate::{
    Device, Error, ErrorKind, Poller, Result,
    address::QueuePairAddress,
    fabric::{Path, PortChoice},
    poller::{Core, QueueKey, QueueSettings},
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
    pub port: PortChoice,
    pub path: Path,
    /// Its first address. All but the PSN, and on some fabrics the number, outlast a reset.
    pub local: QueuePairAddress,
}

/// A queue pair's libibverbs objects, for what this crate does not wrap.
///
/// Using them is `unsafe`: they live only as long as the [`QueuePair`], and the poller goes on
/// using them. It does not count requests posted by hand, and drops their completions; give those
/// a `wr_id` with bits 30 and 31 set.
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
    pub(super) fn new(device: Device, settings: QueueSettings) -> Result<Self> {
        let (port, path) = (settings.spec.port, settings.spec.path);
        let mut core = device.poller().lock();
        let key = core.engine.create_queue(settings)?;
        let local = core.engine.address(key);
        drop(core);
        Ok(Self {
            handle: Arc::new(Handle { device, key, port, path, local }),
            transport: PhantomData,
        })
    }

    /// The device that it is on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.handle.device
    }

    /// The port that it is on.
    pub fn port(&self) -> u8 {
        self.handle.port.number
    }

    /// What a peer needs in order to reach it. A [`reset`](Self::reset) changes it.
    pub fn address(&self) -> QueuePairAddress {
        self.poller().inspect(|core| core.engine.address(self.key()))
    }

    /// The largest payload that goes inline.
    pub fn inline_limit(&self) -> usize {
        self.poller().inspect(|core| core.engine.inline_limit(self.key()))
    }

    /// Its libibverbs objects; `None` on a software fabric.
    pub fn raw(&self) -> Option<RawQueuePair> {
        let handles = self.poller().inspect(|core| core.engine.raw_handles(self.key()));
        let [queue_pair, send_completions, receive_completions] = handles?;
        Some(RawQueuePair { queue_pair, send_completions, receive_completions })
    }

    /// Waits until every request that is queued now, by any task, has completed.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let under_way = client.send(device.pool().copy_from_slice(b"last words").await?);
    /// client.flush().await?;
    /// under_way.await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// The cause, if the queue pair has stopped or is not connected.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn flush(&self) -> Result<()> {
        Ok(self.barrier().await.map(drop)?)
    }

    /// [Flushes](Self::flush) it, and then [stops](Self::abort) it. A peer that was connected by IP
    /// address is told, and its calls fail with `Disconnected`.
    ///
    /// On [`Rc`](super::Rc), a send waits for the peer to post a receive, and so does this.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let under_way = client.send(device.pool().copy_from_slice(b"last words").await?);
    /// client.close().await?;
    /// under_way.await?;
    /// assert_eq!(*server.recv().await?, b"last words");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If a request that it waited for has failed. It is stopped all the same. Closing one that has
    /// stopped already, or was never connected, succeeds.
    ///
    /// # Cancel safety
    /// Cancelling may leave it open.
    pub async fn close(&self) -> Result<()> {
        let look = || {
            self.poller().inspect(|Core { engine, .. }| {
                (engine.failure(self.key()).is_some(), engine.sends_failed(self.key()))
            })
        };
        let (stopped, failed_before) = look();
        let flushed = if stopped { Ok(()) } else { self.flush().await };
        self.abort().await;
        // A flush also fails with nothing to wait for: if the peer has just left, or there is none.
        if look().1 == failed_before { Ok(()) } else { flushed }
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
        self.poller().lock().engine.fail(self.key(), cause);
        self.poller().until(|core| core.engine.has_stopped(self.key()).then_some(())).await;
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
        self.poller().lock().engine.discard_unread(self.key());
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
        self.poller().lock().engine.reset(self.key())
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
        self.poller().until(|core| core.engine.stopped(self.key())).await
    }

    #[inline]
    pub(crate) fn poller(&self) -> &Poller {
        self.handle.device.poller()
    }

    #[inline]
    pub(crate) fn key(&self) -> QueueKey {
        self.handle.key
    }
}

impl<T: Connected> QueuePair<T> {
    /// Connects to the queue pair at `peer`, which must connect to this one's
    /// [`address`](Self::address) in turn. This does not wait for that; on a card, what is sent
    /// earlier is retried for half a second on [`Rc`](super::Rc), and lost on [`Uc`](super::Uc).
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let device = verbline::Device::open_default()?;
    /// # use verbline::queue::*;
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
        self.poller().lock().engine.connect(self.key(), peer)?;
        self.poller().until(|core| core.engine.connected(self.key())).await
    }

    /// The address that it is connected to.
    pub fn peer_address(&self) -> Option<QueuePairAddress> {
        self.poller().inspect(|core| core.engine.peer(self.key()))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(mut core) = self.device.poller().lock_to_drop() {
            core.drop_queue(self.key);
        }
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
