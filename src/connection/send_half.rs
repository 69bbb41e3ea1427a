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
    pub(super) device: Device,
    place: Place,
    sink: Waiting<Poller>,
    /// What the sink's flush waits for.
    mark: Option<Mark>,
}

impl SendHalf {
    pub(super) fn new(device: Device, place: Place) -> Self {
        Self { sink: Waiting::new(device.poller().clone()), device, place, mark: None }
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

    /// See [`Connection::send`](super::Connection::send).
    #[inline]
    pub fn send<B: Gather>(
        &self,
        message: B,
    ) -> impl Future<Output = Result<(), Failed<B>>> + Send {
        let mut slot = Some(message);
        self.until(move |link, around| link.send(around, &mut slot, false))
    }

    /// See [`Connection::send_copy`](super::Connection::send_copy).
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

    /// See [`Connection::send_batch`](super::Connection::send_batch).
    #[inline]
    pub fn send_batch<B: Gather>(
        &self,
        batch: &mut Vec<B>,
    ) -> impl Future<Output = Result<()>> + Send {
        let mut alone = None;
        self.until(move |link, around| link.send_batch(around, batch, &mut alone))
    }

    /// See [`Connection::flush`](super::Connection::flush).
    pub fn flush(&self) -> impl Future<Output = Result<()>> + Send {
        let mut mark = None;
        self.until(move |link, around| link.flush(around, &mut mark))
    }

    /// See [`Connection::shutdown`](super::Connection::shutdown).
    pub fn shutdown(&self) -> impl Future<Output = Result<()>> + Send {
        let mut mark = None;
        self.until(move |link, around| link.shutdown(around, &mut mark))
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
