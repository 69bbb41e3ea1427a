use super::Connection;
use crate::memory::Buffer;
use bytes::Buf;
use futures_io::{AsyncBufRead, AsyncRead, AsyncWrite};
use futures_sink::Sink;
use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

/// The most bytes of one write, so that the reader can begin while the writer goes on.
const LONGEST_WRITE: usize = 256 << 10;

/// A slice of this length is not joined with others, as TCP may take it with no copy.
const WRITTEN_ALONE: usize = 64 << 10;

/// A [`Connection`] as a stream of bytes: `AsyncRead`, `AsyncBufRead` and `AsyncWrite` of
/// futures-io, and with the feature `tokio` also tokio's.
///
/// A write is copied into the pool and becomes one message; `AsyncBufRead` reads in place. As on a
/// socket, flushing starts the bytes on their way and waits for nothing, and closing is
/// [`shutdown`](Connection::shutdown).
///
/// ```
#[doc = include_str!("example.txt")]
/// use futures::{AsyncBufReadExt, AsyncWriteExt};
/// let (mut client, mut server) = (client.into_byte_stream(), server.into_byte_stream());
/// client.write_all(b"one\ntwo\n").await?;
/// let mut line = String::new();
/// server.read_line(&mut line).await?;
/// assert_eq!(line, "one\n");
/// # Ok::<(), std::io::Error>(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "dropping it closes the connection"]
pub struct ByteStream {
    connection: Connection,
    /// What is left of the message that is being read.
    unread: Option<Buffer>,
    longest_write: usize,
    is_multiplexed: bool,
}

impl Connection {
    /// The connection as a stream of bytes, for codecs and protocols that want a socket.
    pub fn into_byte_stream(self) -> ByteStream {
        ByteStream::new(self)
    }
}

impl ByteStream {
    fn new(connection: Connection) -> Self {
        let most = LONGEST_WRITE.min(connection.device().pool().allocator.limit() / 16);
        let longest_write = connection.max_send_size().clamp(1, most);
        Self { connection, unread: None, longest_write, is_multiplexed: false }
    }

    /// Suits it to a task that reads and writes for other tasks, as that of an HTTP connection does.
    ///
    /// A read that has to wait then lets those tasks run before it spins. A flush does nothing, so
    /// that the writes of a burst leave together, when the task yields.
    pub fn multiplexed(mut self) -> Self {
        self.connection.receiver.set_yielding();
        Self { is_multiplexed: true, ..self }
    }

    /// Writes the front of `slices` as one message.
    fn poll_write_slices(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let slices = &slices[slices.iter().take_while(|slice| slice.is_empty()).count()..];
        let short = slices.iter().take_while(|slice| slice.len() < WRITTEN_ALONE);
        let len = short.map(|slice| slice.len()).sum::<usize>().min(self.longest_write);
        let first = slices.first().map_or(&[][..], |slice| slice);
        if len <= first.len() {
            return Pin::new(self).poll_write(cx, first);
        }
        let sender = &mut self.connection.sender;
        ready!(Pin::new(&mut *sender).poll_ready(cx))?;
        let mut message = sender.device().pool().allocator.take_for_copy(len)?;
        slices.iter().for_each(|slice| _ = io::Write::write(&mut message, slice));
        Pin::new(sender).start_send(message)?;
        Poll::Ready(Ok(len))
    }

    /// The connection, for its addresses and counters.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        // Such a task is polled whenever another has something for it to write.
        if this.is_multiplexed && this.connection.receiver.is_parked(cx) {
            return Poll::Pending;
        }
        while this.unread.is_none() {
            let Some(message) = ready!(this.connection.receiver.poll_recv(cx))? else { break };
            this.unread = Some(message).filter(|message| !message.is_empty());
        }
        Poll::Ready(Ok(this.unread.as_deref().unwrap_or_default()))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.unread.take_if(|unread| {
            unread.advance(count.min(unread.len()));
            unread.is_empty()
        });
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if buffer.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let count = io::Read::read(&mut ready!(self.as_mut().poll_fill_buf(cx))?, buffer)?;
        self.consume(count);
        Poll::Ready(Ok(count))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let bytes = &bytes[..bytes.len().min(self.longest_write)];
        if !bytes.is_empty() {
            ready!(self.connection.sender.poll_send_copy(cx, bytes))?;
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_write_slices(cx, slices)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_multiplexed {
            self.connection.handle().with(|session, env| session.push(env));
        }
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_close(cx).map_err(Into::into)
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        AsyncBufRead::poll_fill_buf(self, cx)
    }

    fn consume(self: Pin<&mut Self>, count: usize) {
        AsyncBufRead::consume(self, count);
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if buffer.remaining() > 0 {
            let unread = ready!(AsyncBufRead::poll_fill_buf(self.as_mut(), cx))?;
            let count = unread.len().min(buffer.remaining());
            buffer.put_slice(&unread[..count]);
            AsyncBufRead::consume(self, count);
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(feature = "tokio")]
impl tokio::io::AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        AsyncWrite::poll_write(self, cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        AsyncWrite::poll_write_vectored(self, cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        AsyncWrite::poll_flush(self, cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        AsyncWrite::poll_close(self, cx)
    }
}
