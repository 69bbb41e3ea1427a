use super::{QueuePair, RequestOn, Transport};
use crate::{
    Error, Result,
    poller::{PollerRef, Waiting},
};
use futures_sink::Sink;
use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

/// A `Sink` of requests, from [`QueuePair::sink`]. It keeps the send queue full, and frees each
/// request's buffers when that ends, also on failure.
///
/// Flushing waits until all that was fed has completed. Closing flushes, and leaves the queue pair
/// open. What it has taken is also sent if the queue pair is dropped or the process exits, unless
/// the peer takes nothing for 10 s.
#[must_use = "sinks do nothing unless polled"]
pub struct SendSink<T: Transport, R> {
    pair: QueuePair<T>,
    waiting: Waiting<Arc<PollerRef>>,
    /// How many requests fitted when that was last asked, which spares a lock for each.
    room: usize,
    /// The end of the last request that no flush has seen end.
    unflushed: Option<u64>,
    request: PhantomData<fn(R)>,
}

impl<T: Transport> QueuePair<T> {
    /// A `Sink` that pipelines requests of one type.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// use futures::SinkExt;
    /// let mut sink = client.sink();
    /// for _ in 0..100 {
    ///     sink.feed(device.pool().copy_from_slice(b"tick").await?).await?;
    /// }
    /// sink.flush().await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// What the sink has taken is sent, whether or not a flush is cancelled.
    pub fn sink<R: RequestOn<T>>(&self) -> SendSink<T, R> {
        self.handle.with(|pair, _| pair.has_sink = true);
        SendSink {
            pair: self.clone(),
            waiting: Waiting::new(self.device().poller().0.clone()),
            room: 0,
            unflushed: None,
            request: PhantomData,
        }
    }
}

impl<T: Transport, R: RequestOn<T>> Sink<R> for SendSink<T, R> {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.room == 0 {
            let key = self.pair.handle.key;
            self.room = ready!(self.waiting.poll(cx, |core| {
                let (pair, io) = key.pair(core);
                io.waiters.register(&mut pair.sends.room_waiters);
                let room = pair.qp.live_id().map(|_| pair.qp.sends.room());
                Some(room).filter(|room| !matches!(room, Ok(0)))
            }))?;
        }
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn start_send(mut self: Pin<&mut Self>, request: R) -> Result<()> {
        self.room = self.room.saturating_sub(1);
        let end = self.pair.handle.with(|pair, io| {
            pair.qp.send(io, request)?;
            pair.update(io);
            Ok::<_, crate::Failed<R>>(pair.qp.sends.queued())
        });
        self.unflushed = Some(end?);
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { pair, waiting, unflushed, .. } = self.get_mut();
        let (key, Some(end)) = (pair.handle.key, *unflushed) else { return Poll::Ready(Ok(())) };
        let outcome = ready!(waiting.poll(cx, |core| {
            let (pair, io) = key.pair(core);
            pair.sends.outcome(&pair.qp, io, end, 0)
        }));
        *unflushed = None;
        Poll::Ready(outcome.map_err(|(error, _)| error))
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }
}

impl<T: Transport, R> Drop for SendSink<T, R> {
    fn drop(&mut self) {
        self.pair.handle.clean_up(|pair, io| {
            pair.qp.ring_doorbell(io);
            pair.update(io);
        });
    }
}

impl<T: Transport, R> fmt::Debug for SendSink<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendSink").field(&self.pair).finish()
    }
}
