//! Receiving from a ring or a shared queue.

use super::{QueuePair, Received, Transport, received::unwrap_arrival, state::Pair};
use crate::{
    Error, Result,
    buffers::Buffer,
    poller::{Core, Io, PollerRef, Waiting},
};
use futures_core::{FusedStream, Stream};
use std::{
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
        self.handle.poller().until(|core| self.attempt_recv(core))
    }

    /// Like [`recv`](Self::recv), but `None` if one turn of the poller brings no message.
    ///
    /// # Errors
    /// As for [`recv`](Self::recv).
    pub fn try_recv(&self) -> Result<Option<Received<Buffer, T::Source>>> {
        let found = self.handle.poller().with(|core| {
            self.attempt_recv(core).or_else(|| {
                core.turn();
                self.attempt_recv(core)
            })
        });
        found.transpose()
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
                    0 if limit > 0 => (0, wait_for_arrival(pair, io).map(Err)),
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
    fn attempt_recv(&self, core: &mut Core) -> Option<Result<Received<Buffer, T::Source>>> {
        self.handle.key.read(
            core,
            #[inline(always)]
            |pair, io| match pair.qp.next_arrival(io) {
                Some(arrival) => {
                    (1, Some(Ok(unwrap_arrival::<T>(arrival, &self.handle.local.address))))
                }
                None => (0, wait_for_arrival(pair, io).map(Err)),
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
        let next = ready!(waiting.poll(cx, |core| pair.attempt_recv(core)));
        *ended = next.is_err();
        Poll::Ready(Some(next))
    }
}

impl<T: Transport> FusedStream for Messages<T> {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}

/// Has the future that is being polled wait for a message, unless none can come.
#[inline]
fn wait_for_arrival(pair: &mut Pair, io: &mut Io) -> Option<Error> {
    io.waiters.register(&mut pair.readers);
    pair.qp.end_of_arrivals()
}
