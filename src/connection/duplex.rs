use super::{
    ConnectionCounters, Path, RecvHalf, SendHalf,
    handle::{Handle, Unclaimed},
    session::Session,
};
use crate::{
    Device, Error, Failed, Result,
    fabric::CmAddresses,
    memory::{Buffer, Gather},
    poller::Waiting,
};
use futures_core::{FusedStream, Stream};
use futures_sink::Sink;
use std::{
    fmt,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
};

/// Reliable, ordered messages to and from one peer; also a `Sink` and a `Stream` of them. Get one
/// from [`Device::connect`] or [`Listener::accept`](super::Listener::accept).
///
/// Any number of tasks may send and receive at once, through a reference or an `Arc`. Messages are
/// never mixed up, and each goes to one receive. No call has a deadline: put your runtime's timeout
/// round it, which is safe as its "Cancel safety" says.
///
/// Dropping it [closes](Self::close) it in the background, and so does a normal exit of the
/// process: what was sent is delivered for as long as the peer keeps reading.
pub struct Connection {
    // Dropped in this order, so that the end of the stream is the last frame.
    pub(super) receiver: RecvHalf,
    pub(super) sender: SendHalf,
    addresses: CmAddresses,
}

impl Connection {
    pub(super) fn new(session: Unclaimed) -> Self {
        let handle = session.claim();
        let (addresses, max_send_size) = handle.with(|session, _| session.claim());
        let receiver = RecvHalf::new(handle.clone());
        Self { receiver, sender: SendHalf::new(handle, max_send_size), addresses }
    }

    #[inline]
    pub(super) fn handle(&self) -> &Handle {
        &self.sender.handle
    }

    /// Sends one buffer, or a list of them, as one message.
    ///
    /// It starts when it is first polled, waits while the connection's queue is full, and
    /// **finishes when the message is queued**: its place in the order is fixed, and it leaves with
    /// no further call. [`flush`](Self::flush) tells that it has arrived. The buffers go back to
    /// their pool once they are sent; to send one payload again, clone a
    /// [`SharedBuffer`](crate::memory::SharedBuffer).
    ///
    /// A lone message goes to the device within this call. Messages of up to 2 KiB that come in a
    /// burst are copied into one work request, which leaves when it is full or the task yields.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let header = device.pool().copy_from_slice(b"head ").await?;
    /// let body = device.pool().copy_from_slice(b"body").await?;
    /// client.send((header, body)).await?;
    /// assert_eq!(server.recv().await?.unwrap(), b"head body");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// The buffers come back in the error. With the connection unharmed: `TooLarge` above
    /// [`max_send_size`](Self::max_send_size), and `ForeignBuffer`. Otherwise `Disconnected` if the
    /// peer has closed, `Closed` after [`shutdown`](Self::shutdown), or what broke the connection.
    ///
    /// # Cancel safety
    /// A send that has not finished has sent nothing. Cancelling frees its buffers.
    #[inline]
    pub fn send<B: Gather>(
        &self,
        message: B,
    ) -> impl Future<Output = Result<(), Failed<B>>> + Send {
        self.sender.send(message)
    }

    /// Like [`send`](Self::send), for a copy of bytes that are not in the pool.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_copy(b"hello").await?;
    /// assert_eq!(server.recv().await?.unwrap(), b"hello");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`send`](Self::send), and `OutOfResources` if the system has no memory for the copy.
    ///
    /// # Cancel safety
    /// A send that has not finished has sent nothing.
    #[inline]
    pub fn send_copy(&self, bytes: &[u8]) -> impl Future<Output = Result<()>> + Send {
        self.sender.send_copy(bytes)
    }

    /// Like [`send`](Self::send) for each message of `batch` in order, under one lock. It leaves
    /// `batch` empty, to be filled again.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let mut batch = Vec::new();
    /// device.pool().alloc_batch(8, 100, &mut batch).await?;
    /// batch.iter_mut().for_each(|buffer| buffer.extend_from_slice(b"tick"));
    /// client.send_batch(&mut batch).await?;
    /// assert!(batch.is_empty() && client.counters().requests < 10);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`send`](Self::send). The message that was refused is then the first of `batch`.
    ///
    /// # Cancel safety
    /// Those that have left `batch` are sent, and the others are not.
    #[inline]
    pub fn send_batch<B: Gather>(
        &self,
        batch: &mut Vec<B>,
    ) -> impl Future<Output = Result<()>> + Send {
        self.sender.send_batch(batch)
    }

    /// Waits until the transport has completed every message that was queued before: on a card and
    /// on `shm` the peer's memory holds them, while on TCP they may still be in this host's kernel,
    /// as after a socket's write. The peer's program need not have read them, unless they exceed what a
    /// connection holds for its reader.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_copy(b"commit").await?;
    /// client.flush().await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `Disconnected` if the peer closed before it had them all, or what broke the connection.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub fn flush(&self) -> impl Future<Output = Result<()>> + Send {
        self.sender.flush()
    }

    /// The next message, or `None` once the peer has ended its stream and all of it has been read.
    ///
    /// The buffer is the one that the device wrote into. Packed messages are slices of one; keeping
    /// them holds the sender back in no way.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_copy(b"only").await?;
    /// client.shutdown().await?;
    /// while let Some(message) = server.recv().await? {
    ///     assert_eq!(message, b"only");
    /// }
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// What broke the connection, such as `PeerLost` or `Protocol`, after the messages before it.
    ///
    /// # Cancel safety
    /// Cancelling loses no message.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Buffer>>> + Send + Unpin {
        self.receiver.recv()
    }

    /// Waits for a message, then appends all that have arrived, up to `limit`, under one lock.
    /// Returns how many: 0 at the end of the stream, or if `limit` is 0.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_batch(&mut vec![(); 10]).await?;
    /// client.close().await?;
    /// let (mut messages, mut total) = (Vec::new(), 0);
    /// while let count @ 1.. = server.recv_batch(&mut messages, 64).await? {
    ///     total += count;
    ///     device.pool().free_batch(&mut messages);
    /// }
    /// assert_eq!(total, 10);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`recv`](Self::recv).
    ///
    /// # Cancel safety
    /// Cancelling loses no message.
    #[inline]
    pub fn recv_batch(
        &self,
        messages: &mut Vec<Buffer>,
        limit: usize,
    ) -> impl Future<Output = Result<usize>> + Send + Unpin {
        self.receiver.recv_batch(messages, limit)
    }

    /// Ends the stream that this end sends, and waits until the peer's side has all of it. The
    /// other direction stays open.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.shutdown().await?;
    /// assert!(server.recv().await?.is_none());
    /// server.send_copy(b"bye").await?;
    /// assert_eq!(client.recv().await?.unwrap(), b"bye");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`flush`](Self::flush).
    ///
    /// # Cancel safety
    /// Once it has been polled, the stream ends whether or not it is awaited to the end.
    pub fn shutdown(&self) -> impl Future<Output = Result<()>> + Send {
        self.sender.shutdown()
    }

    /// Stops reading, and [shuts down](Self::shutdown). Unlike dropping the connection, this
    /// tells whether the peer's side got every message.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_copy(b"last words").await?;
    /// client.close().await?;
    /// assert_eq!(server.recv().await?.unwrap(), b"last words");
    /// assert!(server.recv().await?.is_none());
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`flush`](Self::flush).
    ///
    /// # Cancel safety
    /// Cancelling is the same as dropping the connection.
    pub async fn close(self) -> Result<()> {
        let (sender, receiver) = self.split();
        drop(receiver);
        sender.shutdown().await
    }

    /// Waits, without reading, until the peer has closed the connection or dropped its receiving
    /// half. A [`shutdown`](Self::shutdown) of either end does not count. What the peer sent before
    /// can still be read.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_copy(b"unread").await?;
    /// drop(client);
    /// server.closed().await?;
    /// assert_eq!(server.recv().await?.unwrap(), b"unread");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// What broke the connection instead, such as `PeerLost`.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub fn closed(&self) -> impl Future<Output = Result<()>> + Send {
        let mut waiting = Waiting::in_background(self.handle().poller());
        std::future::poll_fn(move |cx| self.handle().poll(&mut waiting, cx, Session::closed))
    }

    /// Two halves that can move to different tasks.
    #[must_use = "dropping the halves closes the connection"]
    pub fn split(self) -> (SendHalf, RecvHalf) {
        (self.sender, self.receiver)
    }

    /// The largest message that the peer takes.
    pub fn max_send_size(&self) -> usize {
        self.sender.max_send_size()
    }

    /// This end's address on the TCP connection over which the ends met.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.addresses.local
    }

    /// The peer's address on that connection.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.addresses.peer
    }

    /// What carries it now, and why nothing better does.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// println!("{}", client.path());
    /// assert_eq!(client.path().fabric, server.path().fabric);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    pub fn path(&self) -> Path {
        self.handle().with(|session, env| session.path(env))
    }

    /// Its device, whose pool has the buffers to send. That may be a sibling of the one that made it;
    /// the buffers of either will do.
    pub fn device(&self) -> &Device {
        self.sender.device()
    }

    /// What it has done so far.
    pub fn counters(&self) -> ConnectionCounters {
        self.sender.counters()
    }
}

impl Stream for Connection {
    type Item = Result<Buffer>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Pin::new(&mut self.receiver).poll_next(cx)
    }
}

impl FusedStream for Connection {
    fn is_terminated(&self) -> bool {
        self.receiver.is_terminated()
    }
}

/// Flushing and closing are [`flush`](Connection::flush) and [`shutdown`](Connection::shutdown).
impl Sink<Buffer> for Connection {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.sender).poll_ready(cx)
    }

    #[inline]
    fn start_send(mut self: Pin<&mut Self>, message: Buffer) -> Result<()> {
        Pin::new(&mut self.sender).start_send(message)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.sender).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.sender).poll_close(cx)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CmAddresses { local, peer } = self.addresses;
        f.debug_struct("Connection").field("local", &local).field("peer", &peer).finish()
    }
}
