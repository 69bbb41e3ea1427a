//! Posting to the send queue, and the futures of what was posted.

use super::{Connected, QueuePair, Request, RequestOn, Transport};
use crate::{
    Failed, Poller, Result,
    memory::{Gather, Ticket},
    poller::{Engine, OperationKey, QueueKey},
};
use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, ready},
};

impl<T: Transport> QueuePair<T> {
    /// Queues any [`Request`] that the transport has. The future gives its buffers back.
    ///
    /// A request on an idle queue goes to the device within this call. One that finds others under
    /// way goes out with its neighbours, under one doorbell, when a future is next polled. A full
    /// queue holds it until there is room.
    ///
    /// On [`Rc`](super::Rc), success means that the peer's device has it. On the other transports it
    /// means only that it has left.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let first = client.post(Message::new(()).immediate(1));
    /// let second = client.post(Message::new(()).immediate(2));
    /// futures::try_join!(second, first)?;
    /// assert_eq!(server.recv().await?.immediate(), Some(1));
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// With nothing sent and the queue pair unharmed: `ForeignBuffer`, `TooManySegments`,
    /// `TooLarge`, `OutOfBounds`, `Misaligned`, `NotConnected`. Otherwise what stopped the queue
    /// pair, such as `PeerLost` or `RemoteAccess`.
    ///
    /// # Cancel safety
    /// A request that the device has, goes on, and its buffers are freed when it ends. One that
    /// still waits for room is withdrawn. Either way it is sent whole or not at all. To
    /// send without keeping futures, use a [`sink`](Self::sink).
    #[inline(always)]
    pub fn post<R: RequestOn<T>>(&self, request: R) -> Post<'_, R> {
        Post(Submitted::new(
            self,
            #[inline(always)]
            |engine, queue| engine.send(queue, request),
        ))
    }

    /// Queues all of `batch`, in order, under one lock and with one wake-up. The future gives the
    /// `Vec` back, to be reused. A batch may be longer than the queue is deep.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let mut batch = Vec::new();
    /// device.pool().alloc_batch(8, 16, &mut batch).await?;
    /// batch.iter_mut().for_each(|buffer| buffer.extend_from_slice(b"tick"));
    /// let batch = client.post_batch(batch).await?;
    /// assert_eq!(batch.len(), 16);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`post`](Self::post). If one request is refused, none is sent. After a later failure,
    /// [`Failed::completed`] tells how many had succeeded.
    ///
    /// # Cancel safety
    /// As for [`post`](Self::post), with the batch as one request.
    #[inline(always)]
    pub fn post_batch<R: RequestOn<T>>(&self, batch: Vec<R>) -> PostBatch<'_, R> {
        PostBatch(Submitted::new(self, |engine, queue| engine.send_batch(queue, batch)))
    }

    /// Ends when all that is queued before it has.
    pub(super) fn barrier(&self) -> PostBatch<'_, ()> {
        PostBatch(Submitted::new(self, |engine, queue| engine.send_batch(queue, Vec::<()>::new())))
    }
}

impl<T: Connected> QueuePair<T> {
    /// Sends `buffers` as one message, with no copy. It starts at the call and **finishes when the
    /// device has completed it**, giving the buffers back. To pipeline, keep several futures.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let header = device.pool().copy_from_slice(b"head ").await?;
    /// let body = device.pool().copy_from_slice(b"body").await?;
    /// let (header, body) = client.send((header, body)).await?;
    /// assert_eq!(*server.recv().await?, b"head body");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`post`](Self::post).
    ///
    /// # Cancel safety
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub fn send<B: Gather>(&self, buffers: B) -> Post<'_, B> {
        self.post(buffers)
    }
}

/// The future of one request; see [`QueuePair::post`].
#[must_use = "dropping it withdraws a request that still waits for room, and loses the outcome"]
pub struct Post<'a, R: Request>(Submitted<'a, R>);

/// The future of a batch; see [`QueuePair::post_batch`].
#[must_use = "dropping it withdraws a batch that still waits for room, and loses the outcome"]
pub struct PostBatch<'a, R: Request>(Submitted<'a, Vec<R>>);

impl<R: Request> Future for Post<'_, R> {
    type Output = Result<R::Buffers, Failed<R::Buffers>>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match ready!(self.0.poll(cx)) {
            Ok(mut request) => {
                request.finish();
                Ok(request.into_buffers())
            }
            Err(failed) => Err(failed.map(R::into_buffers)),
        })
    }
}

impl<R: Request> Future for PostBatch<'_, R> {
    type Output = Result<Vec<R>, Failed<Vec<R>>>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let finish = |mut batch: Vec<R>, count| {
            batch.iter_mut().take(count).for_each(|request| request.finish());
            batch
        };
        Poll::Ready(match ready!(self.0.poll(cx)) {
            Ok(batch) => Ok(finish(batch, usize::MAX)),
            Err(failed) => {
                let completed = failed.completed();
                Err(failed.map(|batch| finish(batch, completed)))
            }
        })
    }
}

impl<R: Request> fmt::Debug for Post<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Post").finish_non_exhaustive()
    }
}

impl<R: Request> fmt::Debug for PostBatch<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostBatch").finish_non_exhaustive()
    }
}

/// An operation whose `V` is with the poller.
struct Submitted<'a, V> {
    poller: &'a Poller,
    queue: QueueKey,
    operation: OperationKey,
    ticket: Ticket,
    phase: Phase,
    value: PhantomData<fn() -> V>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Not polled yet, and alone on its queue.
    FreshLone,
    Fresh,
    Polled,
    Ended,
}

impl<'a, V: 'static> Submitted<'a, V> {
    #[inline(always)]
    fn new<T: Transport>(
        pair: &'a QueuePair<T>,
        start: impl FnOnce(&mut Engine, QueueKey) -> OperationKey,
    ) -> Self {
        let (poller, queue) = (pair.poller(), pair.key());
        let operation = start(&mut poller.lock().engine, queue);
        let phase = if operation == OperationKey::LONE { Phase::FreshLone } else { Phase::Fresh };
        Self { poller, queue, operation, ticket: Ticket::default(), phase, value: PhantomData }
    }

    #[inline(always)]
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<V, Failed<V>>> {
        assert!(self.phase != Phase::Ended, "polled after it was ready");
        let mut core = self.poller.lock();
        if self.phase == Phase::FreshLone
            && let Some(outcome) = core.turn_for_lone(self.queue)
        {
            self.phase = Phase::Ended;
            return Poll::Ready(outcome);
        }
        let first = std::mem::replace(&mut self.phase, Phase::Polled) == Phase::Fresh;
        let (queue, operation) = (self.queue, self.operation);
        let mut core = ready!(core.poll_sent(cx, &mut self.ticket, (queue, operation), first));
        self.phase = Phase::Ended;
        Poll::Ready(core.engine.take_sent(queue, operation))
    }
}

impl<V> Drop for Submitted<'_, V> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn abandon(poller: &Poller, ticket: &mut Ticket, queue: QueueKey, operation: OperationKey) {
            poller.abandon(ticket);
            if let Some(mut core) = poller.lock_to_drop() {
                core.engine.abandon_send(queue, operation);
            }
        }
        if self.phase != Phase::Ended {
            abandon(self.poller, &mut self.ticket, self.queue, self.operation);
        }
    }
}
