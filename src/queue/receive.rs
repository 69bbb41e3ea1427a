//! Receiving from a ring or a shared queue.

use super::{QueuePair, Received, Transport, received::unwrap_arrival};
use crate::{
    Result,
    buffers::Buffer,
    poller::{Core, PollerRef, Waiting},
    qp::Arrival,
};
use futures_core::{FusedStream, Stream};
use std::{
    borrow::Borrow,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

impl<T: Transport> QueuePair<T> {
    /// The next message, in the pool buffer that the device wrote into. It needs a
    /// [`receive_ring`](super::QueuePairBuilder::receive_ring) or a shared queue.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// client.send(device.pool().copy_from_slice(b"hello").await?).await?;
    /// assert_eq!(*server.recv().await?, b"hello");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// What stopped the queue pair, once all that arrived before has been read: `ReceiveTooSmall`,
    /// `Disconnected`, `PeerLost`, `Closed` and so on.
    ///
    /// # Cancel safety
    /// Cancelling loses no message.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Received<Buffer, T::Source>>> + Send + Unpin {
        let mut waiting = Waiting::new(self.handle.poller());
        std::future::poll_fn(move |cx| self.poll_recv(&mut waiting, cx))
    }

    /// Like [`recv`](Self::recv), but `None` if one turn of the poller brings no message.
    ///
    /// # Errors
    /// As for [`recv`](Self::recv).
    pub fn try_recv(&self) -> Result<Option<Received<Buffer, T::Source>>> {
        let mut slot = None;
        let outcome = self.handle.poller().with(|core| {
            self.attempt_recv(core, &mut slot).or_else(|| {
                core.turn();
                self.attempt_recv(core, &mut slot)
            })
        });
        outcome.transpose()?;
        Ok(slot.map(|arrival| unwrap_arrival::<T>(arrival, &self.handle.local.address)))
    }

    /// Waits for a message, then appends all that have arrived, up to `limit`, under one lock.
    /// Returns how many.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// client.post_batch(vec![(); 10]).await?;
    /// let mut messages = Vec::new();
    /// while messages.len() < 10 {
    ///     server.recv_batch(&mut messages, 64).await?;
    /// }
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
        messages: &mut Vec<Received<Buffer, T::Source>>,
        limit: usize,
    ) -> impl Future<Output = Result<usize>> + Send + Unpin {
        self.handle.poller().until(move |core| {
            let unwrap = |arrival| unwrap_arrival::<T>(arrival, &self.handle.local.address);
            self.handle.key.read(core, |pair, io| {
                match pair.qp.take_arrivals(io, limit, messages, unwrap) {
                    0 if limit > 0 => (0, pair.wait_for_arrival(io).map(Err)),
                    count => (count, Some(Ok(count))),
                }
            })
        })
    }

    /// The messages as a `Stream`.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// use futures::TryStreamExt;
    /// client.post_batch(vec![(); 2]).await?;
    /// let mut messages = server.messages();
    /// assert!(messages.try_next().await?.is_some());
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Cancelling `next`, or dropping the stream, loses no message.
    pub fn messages(&self) -> Messages<T> {
        Messages {
            pair: self.clone(),
            waiting: Waiting::new(self.device().poller().0.clone()),
            ended: false,
        }
    }

    #[inline(always)]
    fn poll_recv(
        &self,
        waiting: &mut Waiting<impl Borrow<PollerRef>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Received<Buffer, T::Source>>> {
        let mut slot = None;
        ready!(waiting.poll(
            cx,
            #[inline(always)]
            |core| self.attempt_recv(core, &mut slot)
        ))?;
        let arrival = slot.expect("a receive that succeeds has a message");
        Poll::Ready(Ok(unwrap_arrival::<T>(arrival, &self.handle.local.address)))
    }

    #[inline(always)]
    fn attempt_recv(&self, core: &mut Core, slot: &mut Option<Arrival>) -> Option<Result<()>> {
        self.handle.key.read(
            core,
            #[inline(always)]
            |pair, io| match pair.qp.take_arrival(io, slot) {
                true => (1, Some(Ok(()))),
                false => (0, pair.wait_for_arrival(io).map(Err)),
            },
        )
    }
}

/// A queue pair's messages, from [`QueuePair::messages`]. It ends after the error that stopped it.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct Messages<T: Transport> {
    pair: QueuePair<T>,
    waiting: Waiting<Arc<PollerRef>>,
    ended: bool,
}

impl<T: Transport> Stream for Messages<T> {
    type Item = Result<Received<Buffer, T::Source>>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { pair, waiting, ended } = self.get_mut();
        if *ended {
            return Poll::Ready(None);
        }
        let next = ready!(pair.poll_recv(waiting, cx));
        *ended = next.is_err();
        Poll::Ready(Some(next))
    }
}

impl<T: Transport> FusedStream for Messages<T> {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}
