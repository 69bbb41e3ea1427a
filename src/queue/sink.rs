use super::{QueuePair, RequestOn, Transport};
use crate::{
    Error, Poller, Result,
    poller::{OperationKey, Waiting},
};
use futures_sink::Sink;
use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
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
    waiting: Waiting<Poller>,
    /// How many requests fitted when that was last asked, which spares a lock for each.
    room: usize,
    unflushed: bool,
    barrier: Option<OperationKey>,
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
        self.poller().lock().engine.note_sink(self.key());
        SendSink {
            pair: self.clone(),
            waiting: Waiting::new(self.poller().clone()),
            room: 0,
            unflushed: false,
            barrier: None,
            request: PhantomData,
        }
    }
}

impl<T: Transport, R: RequestOn<T>> Sink<R> for SendSink<T, R> {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.room == 0 {
            let key = self.pair.key();
            self.room = ready!(self.waiting.poll(cx, |core| match core.engine.failure(key) {
                Some(cause) => Some(Err(cause.clone())),
                None => Some(core.engine.send_room(key)).filter(|&room| room > 0).map(Ok),
            }))?;
        }
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn start_send(mut self: Pin<&mut Self>, request: R) -> Result<()> {
        self.room = self.room.saturating_sub(1);
        self.unflushed = true;
        let started = self.pair.poller().lock().engine.send_detached(self.pair.key(), request);
        Ok(started?)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { pair, waiting, unflushed, barrier, .. } = self.get_mut();
        if !*unflushed && barrier.is_none() {
            return Poll::Ready(Ok(()));
        }
        waiting.poll(cx, |core| {
            if std::mem::take(unflushed) {
                if let Some(outdated) = barrier.take() {
                    core.engine.abandon_send(pair.key(), outdated);
                }
                *barrier = Some(core.engine.send_batch(pair.key(), Vec::<()>::new()));
            }
            let done = barrier.take_if(|barrier| core.engine.is_sent(pair.key(), *barrier))?;
            let outcome = core.engine.take_sent::<Vec<()>>(pair.key(), done);
            Some(outcome.map(drop).map_err(Error::from))
        })
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }
}

impl<T: Transport, R> Drop for SendSink<T, R> {
    fn drop(&mut self) {
        if let Some(mut core) = self.pair.poller().lock_to_drop() {
            if let Some(barrier) = self.barrier {
                core.engine.abandon_send(self.pair.key(), barrier);
            }
            core.engine.ring_doorbell(self.pair.key());
        }
    }
}

impl<T: Transport, R> fmt::Debug for SendSink<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendSink").field(&self.pair).finish()
    }
}
