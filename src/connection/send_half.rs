use super::{
    ConnectionCounters,
    hub::{Around, Copied, Link, Mark, Place},
    protocol::FRAME_SIZE,
};
use crate::{
    Device, Error, Failed, Poller, Result,
    memory::{Buffer, Gather},
    poller::Waiting,
};
use futures_sink::Sink;
use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

/// The sending half of a [`Connection`](super::Connection), and a `Sink` of messages.
///
/// Dropping it ends the stream after what is queued, without waiting for that.
pub struct SendHalf {
    device: Device,
    place: Place,
    max_send_size: usize,
    sink: Waiting<Poller>,
    /// What the sink's flush waits for.
    mark: Option<Mark>,
}

impl SendHalf {
    pub(super) fn new(device: Device, place: Place) -> Self {
        let sink = Waiting::new(device.poller().clone());
        let max_send_size =
            place.drive(&mut device.poller().lock(), |link, _| link.max_send_size());
        Self { device, place, max_send_size, sink, mark: None }
    }

    #[inline]
    fn until<T>(
        &self,
        mut attempt: impl FnMut(&mut Link, &mut Around<'_>) -> Option<T> + Send,
    ) -> impl Future<Output = T> + Send {
        self.device.poller().until(move |core| self.place.drive_until(core, &mut attempt))
    }

    pub(super) fn with_link<T>(&self, work: impl FnOnce(&mut Link, &mut Around<'_>) -> T) -> T {
        self.place.drive(&mut self.device.poller().lock(), work)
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
    pub async fn send<B: Gather>(&self, message: B) -> Result<(), Failed<B>> {
        let mut slot = Some(message);
        self.until(move |link, around| link.send(around, &mut slot, false)).await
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
            return self.until(|link, around| send_copy(link, around, bytes)).await;
        }
        // A long copy is made outside the poller's lock.
        if let Copied::NeedsBuffer =
            self.until(|link, around| link.pack_copy(around, bytes)).await?
        {
            self.send(self.device.pool().copy_from_slice(bytes).await?).await?;
        }
        Ok(())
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
        self.until(move |link, around| link.send_batch(around, batch, &mut alone))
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
        let mut mark = None;
        self.until(move |link, around| link.flush(around, &mut mark))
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
        let mut mark = None;
        self.until(move |link, around| link.shutdown(around, &mut mark))
    }

    /// The largest message that the peer takes.
    pub fn max_send_size(&self) -> usize {
        self.max_send_size
    }

    /// Its device, whose pool has the buffers to send.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The counters of the whole connection.
    pub fn counters(&self) -> ConnectionCounters {
        self.with_link(|link, around| link.counters(around.engine))
    }

    #[inline]
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut Link, &mut Around<'_>, &mut Option<Mark>) -> Option<T>,
    ) -> Poll<T> {
        let Self { place, sink, mark, .. } = self;
        let outcome = ready!(sink.poll(cx, |core| {
            place.drive_until(core, |link, around| attempt(link, around, mark))
        }));
        *mark = None;
        Poll::Ready(outcome)
    }

    pub(super) fn poll_send_copy(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<Result<()>> {
        self.poll(cx, |link, around, _| send_copy(link, around, bytes))
    }
}

#[inline]
fn send_copy(link: &mut Link, around: &mut Around<'_>, bytes: &[u8]) -> Option<Result<()>> {
    let buffer = match link.pack_copy(around, bytes)? {
        Ok(Copied::Packed) => return Some(Ok(())),
        Ok(Copied::NeedsBuffer) => around.engine.allocator().take(bytes.len()),
        Err(error) => Err(error),
    };
    match buffer {
        Ok(Some(mut buffer)) => {
            buffer.extend_from_slice(bytes);
            link.send(around, &mut Some(buffer), true).map(|sent| sent.map_err(Error::from))
        }
        Ok(None) => {
            around.engine.enlist_for_notice();
            None
        }
        Err(error) => Some(Err(error)),
    }
}

/// Flushing and closing are [`flush`](SendHalf::flush) and [`shutdown`](SendHalf::shutdown).
impl Sink<Buffer> for SendHalf {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(cx, |link, around, _| link.ready(around))
    }

    #[inline]
    fn start_send(mut self: Pin<&mut Self>, message: Buffer) -> Result<()> {
        self.mark = None;
        let sent = self.with_link(|link, around| link.send(around, &mut Some(message), true));
        Ok(sent.expect("a forced send does not wait")?)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(cx, Link::flush)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(cx, Link::shutdown)
    }
}

impl Drop for SendHalf {
    fn drop(&mut self) {
        self.place.release(self.device.poller(), Link::finish);
    }
}

impl fmt::Debug for SendHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendHalf").finish_non_exhaustive()
    }
}
