use super::{
    ConnectionCounters,
    handle::Handle,
    resources::Env,
    session::{Flush, LongCopy, Session},
    stream::SocketCall,
};
use crate::{
    Device, Error, Failed, Result,
    memory::{Buffer, Gather},
    poller::{PollerRef, Waiting},
    proto::connection::FRAME_SIZE,
};
use futures_sink::Sink;
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

/// The sending half of a [`Connection`](super::Connection), and a `Sink` of messages.
///
/// Dropping it ends the stream after what is queued, without waiting for that.
pub struct SendHalf {
    pub(super) handle: Handle,
    max_send_size: usize,
    sink: Waiting<Arc<PollerRef>>,
    /// What the sink's flush waits for.
    flush: Option<Flush>,
}

impl SendHalf {
    pub(super) fn new(handle: Handle, max_send_size: usize) -> Self {
        let sink = Waiting::new(handle.device.poller().0.clone());
        Self { handle, max_send_size, sink, flush: None }
    }

    /// As [`Connection::send`](super::Connection::send).
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let (sender, _receiver) = client.split();
    /// sender.send(sender.device().pool().copy_from_slice(b"hello").await?).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`Connection::send`](super::Connection::send).
    ///
    /// # Cancel safety
    /// A send that has not finished has sent nothing. Cancelling frees its buffers.
    #[inline]
    pub fn send<B: Gather>(
        &self,
        message: B,
    ) -> impl Future<Output = Result<(), Failed<B>>> + Send {
        let (mut slot, mut waiting) = (Some(message), Waiting::new(self.handle.poller()));
        std::future::poll_fn(
            #[inline(always)]
            move |cx| {
                let sent = ready!(self.poll_send(&mut waiting, cx, &mut slot));
                Poll::Ready(sent.map_err(|error| {
                    Failed::new(error, slot.take().expect("a refused message is left in place"))
                }))
            },
        )
    }

    #[inline(never)]
    fn poll_send(
        &self,
        waiting: &mut Waiting<&PollerRef>,
        cx: &mut Context<'_>,
        slot: &mut Option<impl Gather>,
    ) -> Poll<Result<()>> {
        self.handle.poll(
            waiting,
            cx,
            #[inline(always)]
            |session, env| session.send(env, slot, false),
        )
    }

    /// As [`Connection::send_copy`](super::Connection::send_copy).
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let (sender, _receiver) = client.split();
    /// sender.send_copy(b"hello").await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`Connection::send_copy`](super::Connection::send_copy).
    ///
    /// # Cancel safety
    /// A send that has not finished has sent nothing.
    #[inline]
    pub async fn send_copy(&self, bytes: &[u8]) -> Result<()> {
        if bytes.len() <= FRAME_SIZE {
            return self.handle.until(|session, env| session.send_copy(env, bytes)).await;
        }
        let to = self.handle.until(|session, env| session.admit_copy(env, bytes.len())).await?;
        self.copy_long(to, bytes)
    }

    fn copy_long(&self, to: LongCopy, bytes: &[u8]) -> Result<()> {
        let allocator = &self.device().pool().allocator;
        let LongCopy::IntoSocket(mut writer) = to else {
            let mut copy = allocator.take_spare_or_overflow(bytes.len())?;
            copy.extend_from_slice(bytes);
            return self.send_now(copy);
        };
        writer.write_from(bytes, allocator);
        self.handle.finish_call(SocketCall::Write(writer));
        Ok(())
    }

    /// Sends a message for which there was room a moment ago.
    #[inline]
    fn send_now(&self, message: Buffer) -> Result<()> {
        let sent = self.handle.with(|session, env| session.send(env, &mut Some(message), true));
        sent.expect("a forced send does not wait")
    }

    /// As [`Connection::send_batch`](super::Connection::send_batch).
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let (sender, _receiver) = client.split();
    /// let tick = device.pool().copy_from_slice(b"tick").await?.freeze();
    /// sender.send_batch(&mut vec![tick; 10]).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`Connection::send_batch`](super::Connection::send_batch).
    ///
    /// # Cancel safety
    /// Those that have left `batch` are sent, and the others are not.
    #[inline]
    pub fn send_batch<B: Gather>(
        &self,
        batch: &mut Vec<B>,
    ) -> impl Future<Output = Result<()>> + Send {
        let mut alone = None;
        self.handle.until(move |session, env| session.send_batch(env, batch, &mut alone))
    }

    /// As [`Connection::flush`](super::Connection::flush).
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let (sender, _receiver) = client.split();
    /// sender.send_copy(b"commit").await?;
    /// sender.flush().await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`Connection::flush`](super::Connection::flush).
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub fn flush(&self) -> impl Future<Output = Result<()>> + Send {
        let mut flush = None;
        self.handle.until(move |session, env| session.flush(env, &mut flush))
    }

    /// As [`Connection::shutdown`](super::Connection::shutdown).
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let (sender, _receiver) = client.split();
    /// sender.shutdown().await?;
    /// assert!(server.recv().await?.is_none());
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`Connection::shutdown`](super::Connection::shutdown).
    ///
    /// # Cancel safety
    /// Once it has been polled, the stream ends whether or not it is awaited to the end.
    pub fn shutdown(&self) -> impl Future<Output = Result<()>> + Send {
        let mut flush = None;
        self.handle.until(move |session, env| session.shutdown(env, &mut flush))
    }

    /// The largest message that the peer takes.
    pub fn max_send_size(&self) -> usize {
        self.max_send_size
    }

    /// Its device, whose pool has the buffers to send.
    pub fn device(&self) -> &Device {
        &self.handle.device
    }

    /// The counters of the whole connection.
    pub fn counters(&self) -> ConnectionCounters {
        self.handle.with(|session, _| session.counters())
    }

    #[inline]
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut Session, &mut Env<'_>, &mut Option<Flush>) -> Option<T>,
    ) -> Poll<T> {
        let Self { handle, sink, flush, .. } = self;
        let outcome = ready!(handle.poll(sink, cx, |session, env| {
            session.renew(flush);
            attempt(session, env, flush)
        }));
        *flush = None;
        Poll::Ready(outcome)
    }

    pub(super) fn poll_send_copy(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<Result<()>> {
        if bytes.len() <= FRAME_SIZE {
            return self.poll(cx, |session, env, _| session.send_copy(env, bytes));
        }
        let to = ready!(self.poll(cx, |session, env, _| session.admit_copy(env, bytes.len())))?;
        Poll::Ready(self.copy_long(to, bytes))
    }
}

/// Flushing and closing are [`flush`](SendHalf::flush) and [`shutdown`](SendHalf::shutdown).
impl Sink<Buffer> for SendHalf {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(cx, |session, env, _| session.ready(env))
    }

    #[inline]
    fn start_send(self: Pin<&mut Self>, message: Buffer) -> Result<()> {
        self.send_now(message)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(cx, Session::flush)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(cx, Session::shutdown)
    }
}

impl Drop for SendHalf {
    fn drop(&mut self) {
        self.handle.release_half(Session::finish);
    }
}

impl fmt::Debug for SendHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendHalf").finish_non_exhaustive()
    }
}
