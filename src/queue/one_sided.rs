//! WRITE, READ and atomics: operations on a peer's window that need none of its CPU.

use super::{
    Connected, Post, QueuePair, Rc, Request, RequestOn,
    request::{Extras, extras, request},
};
use crate::{
    Result,
    fabric::Verb,
    memory::{Buffer, Gather, RemoteWindow, Scatter},
    qp::{Chain, Keeper, Refusal, Staged},
};

/// An RDMA WRITE of buffers to the start of a remote window.
///
/// With [`immediate`](Self::immediate) data it also uses up one of the peer's receives, which tells
/// the peer that the bytes are there.
#[derive(Clone, Debug)]
#[must_use]
pub struct Write<B> {
    buffers: B,
    remote: RemoteWindow,
    extras: Extras,
}

impl<B: Gather> Write<B> {
    /// A WRITE of `buffers`, which must fit into `remote`.
    #[inline]
    pub fn new(buffers: B, remote: RemoteWindow) -> Self {
        Self { buffers, remote, extras: Extras::default() }
    }

    extras!(immediate);
    extras!(fence);
}

// SAFETY: the buffers own their bytes, which a WRITE only reads.
unsafe impl<B: Gather> Staged for Write<B> {
    #[inline]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        let (len, window) = (self.buffers.byte_len(), self.remote.len());
        if len as u64 > window {
            return Err(Refusal::OutOfBounds { len, window });
        }
        let verb = Verb::Write { address: self.remote.address(), key: self.remote.key() };
        chain.gather(&self.buffers, verb, self.extras.flags, self.extras.immediate)
    }

    #[inline]
    fn keep(self, keeper: &mut Keeper<'_>) {
        keeper.buffers(self.buffers);
    }
}

request!(Write: Gather);
impl<T: Connected, B: Gather> RequestOn<T> for Write<B> {}

/// An RDMA READ of all of a remote window, into buffers from their start.
#[derive(Debug)]
#[must_use]
pub struct Read<B> {
    buffers: B,
    remote: RemoteWindow,
    extras: Extras,
}

impl<B: Scatter> Read<B> {
    /// A READ of `remote`, which must fit into the capacity of `buffers`.
    /// [Slice](RemoteWindow::slice) it to read a part.
    #[inline]
    pub fn new(buffers: B, remote: RemoteWindow) -> Self {
        Self { buffers, remote, extras: Extras::default() }
    }

    extras!(fence);
}

// SAFETY: buffers that scatter are the only owners of their capacity.
unsafe impl<B: Scatter> Staged for Read<B> {
    #[inline]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        let verb = Verb::Read { address: self.remote.address(), key: self.remote.key() };
        chain.scatter(&self.buffers, self.remote.len(), verb, self.extras.flags)
    }

    #[inline]
    fn keep(self, keeper: &mut Keeper<'_>) {
        keeper.buffers(self.buffers);
    }

    #[inline]
    fn finish(&mut self) {
        self.buffers.set_filled(self.remote.len() as usize);
    }
}

request!(Read: Scatter);
impl<B: Scatter> RequestOn<Rc> for Read<B> {}

/// An atomic operation on the first 8 bytes of a remote window, whose address is a multiple of 8.
///
/// The value from before comes back in the buffer, which needs a capacity of 8, in host order.
#[derive(Debug)]
#[must_use]
pub struct Atomic {
    buffer: Buffer,
    remote: RemoteWindow,
    change: Change,
    extras: Extras,
}

#[derive(Clone, Copy, Debug)]
enum Change {
    Add(u64),
    Swap { expected: u64, new: u64 },
}

impl Atomic {
    /// Adds `value`, wrapping around.
    #[inline]
    pub fn fetch_add(buffer: Buffer, remote: RemoteWindow, value: u64) -> Self {
        Self { buffer, remote, change: Change::Add(value), extras: Extras::default() }
    }

    /// Stores `new` if it finds `expected`.
    #[inline]
    pub fn compare_swap(buffer: Buffer, remote: RemoteWindow, expected: u64, new: u64) -> Self {
        Self { buffer, remote, change: Change::Swap { expected, new }, extras: Extras::default() }
    }

    extras!(fence);
}

// SAFETY: the buffer is the only owner of its capacity.
unsafe impl Staged for Atomic {
    #[inline]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        let (address, key) = (self.remote.address(), self.remote.key());
        if !chain.has_atomics() {
            return Err(Refusal::NoAtomics);
        } else if self.remote.len() < 8 {
            return Err(Refusal::OutOfBounds { len: 8, window: self.remote.len() });
        } else if !address.get().is_multiple_of(8) {
            return Err(Refusal::Misaligned(address));
        }
        let verb = match self.change {
            Change::Add(add) => Verb::FetchAdd { address, key, add },
            Change::Swap { expected, new } => Verb::CompareSwap { address, key, expected, new },
        };
        chain.scatter(&self.buffer, 8, verb, self.extras.flags)
    }

    #[inline]
    fn keep(self, keeper: &mut Keeper<'_>) {
        keeper.buffers(self.buffer);
    }

    #[inline]
    fn finish(&mut self) {
        self.buffer.set_received(8);
    }
}

impl Request for Atomic {
    type Buffers = Buffer;

    #[inline]
    fn into_buffers(self) -> Buffer {
        self.buffer
    }
}

impl RequestOn<Rc> for Atomic {}

impl<T: Connected> QueuePair<T> {
    /// Writes `buffers` to the start of `remote`. See [`Write`].
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    #[doc = include_str!("example_window.txt")]
    /// let news = device.pool().copy_from_slice(b"news").await?;
    /// client.write(news, remote.slice(8, 4)?).await?;
    /// assert_eq!(&window.revoke().await?[8..12], b"news");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`post`](Self::post). `RemoteAccess` stops the queue pair.
    ///
    /// # Cancel safety
    /// As for [`post`](Self::post).
    #[inline]
    pub fn write<B: Gather>(&self, buffers: B, remote: RemoteWindow) -> Post<'_, Write<B>> {
        self.post(Write::new(buffers, remote))
    }
}

impl QueuePair<Rc> {
    /// Reads all of `remote` into `buffers`. See [`Read`].
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    #[doc = include_str!("example_window.txt")]
    /// window.write(8, b"news")?;
    /// let buffer = client.read(device.pool().alloc(4).await?, remote.slice(8, 4)?).await?;
    /// assert_eq!(buffer, b"news");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`post`](Self::post), and `ReceiveTooSmall`. `RemoteAccess` stops the queue pair.
    ///
    /// # Cancel safety
    /// As for [`post`](Self::post).
    #[inline]
    pub fn read<B: Scatter>(&self, buffers: B, remote: RemoteWindow) -> Post<'_, Read<B>> {
        self.post(Read::new(buffers, remote))
    }

    /// Adds `value` to the word at the start of `remote`, and gives what was there before. To
    /// pipeline or batch them, post an [`Atomic`].
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    #[doc = include_str!("example_window.txt")]
    /// assert_eq!(client.fetch_add(remote, 5).await?, 0);
    /// assert_eq!(client.compare_swap(remote, 5, 9).await?, 5);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`post`](Self::post), and `Unsupported`. `RemoteAccess` stops the queue pair.
    ///
    /// # Cancel safety
    /// If it is cancelled, the addition may or may not take place.
    pub async fn fetch_add(&self, remote: RemoteWindow, value: u64) -> Result<u64> {
        self.atomic(|buffer| Atomic::fetch_add(buffer, remote, value)).await
    }

    /// Stores `new` in the word at the start of `remote` if that is `expected`, and gives what was
    /// there before.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    #[doc = include_str!("example_window.txt")]
    /// let took_the_lock = client.compare_swap(remote, 0, 1).await? == 0;
    /// assert!(took_the_lock);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`fetch_add`](Self::fetch_add).
    ///
    /// # Cancel safety
    /// If it is cancelled, the swap may or may not take place.
    pub async fn compare_swap(&self, remote: RemoteWindow, expected: u64, new: u64) -> Result<u64> {
        self.atomic(|buffer| Atomic::compare_swap(buffer, remote, expected, new)).await
    }

    async fn atomic(&self, make: impl FnOnce(Buffer) -> Atomic) -> Result<u64> {
        let mut before = self.post(make(self.device().pool().alloc(8).await?)).await?;
        Ok(bytes::Buf::get_u64_ne(&mut before))
    }
}
