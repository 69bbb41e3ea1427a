//! Posting to the send queue, and the futures of what was posted.

use super::{Connected, QueuePair, Request, RequestOn, Transport, pair::Handle, sends::Outcome};
use crate::{
    Error, Failed, Result,
    buffers::Gather,
    fabric::Completion,
    poller::{Core, Ticket},
    qp::Staged,
};
use std::{
    fmt,
    mem::ManuallyDrop,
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
        Post(Submitted::new(&self.handle, request))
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
        PostBatch(Submitted::new(&self.handle, batch))
    }

    /// Waits until every request that is queued now, by any task, has completed.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let under_way = client.send(device.pool().copy_from_slice(b"last words").await?);
    /// client.flush().await?;
    /// under_way.await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// The cause, if the queue pair has stopped or is not connected.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn flush(&self) -> Result<()> {
        // An empty batch ends when all before it have.
        Ok(PostBatch(Submitted::new(&self.handle, Vec::<()>::new())).await.map(drop)?)
    }

    /// [Flushes](Self::flush) it, and then [stops](Self::abort) it. A peer that was connected by IP
    /// address is told, and its calls fail with `Disconnected`.
    ///
    /// On [`Rc`](super::Rc), a send waits for the peer to post a receive, and so does this. On iWARP it also
    /// waits for the peer's card to have all that was sent.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let under_way = client.send(device.pool().copy_from_slice(b"last words").await?);
    /// client.close().await?;
    /// under_way.await?;
    /// assert_eq!(*server.recv().await?, b"last words");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If a request that it waited for has failed. It is stopped all the same. Closing one that has
    /// stopped already, or was never connected, succeeds.
    ///
    /// # Cancel safety
    /// Cancelling may leave it open.
    pub async fn close(&self) -> Result<()> {
        let (stopped, end) =
            self.handle.inspect(|pair, _| (pair.qp.failure().is_some(), pair.qp.sends.queued()));
        let flushed = if stopped { Ok(()) } else { self.flush().await };
        // Stopping resets iWARP's TCP connection, and drops what that has yet to deliver.
        let may_be_under_way = end > 0 && !self.device().capabilities().acknowledged_sends;
        if may_be_under_way && self.handle.with(|pair, io| pair.qp.confirm_delivery(io)) {
            // It fails also if the peer has read all and left.
            let _ = self.flush().await;
        }
        self.abort().await;
        // A flush also fails with nothing to wait for: if the peer has just left, or there is none.
        let has_sent_all = self.handle.inspect(|pair, _| pair.qp.sends.succeeded() >= end);
        if has_sent_all { Ok(()) } else { flushed }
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

/// Holds requests while the device uses their buffers. Dropped early, it hands them to the queue
/// pair; forgotten, it leaks them.
struct Submitted<'a, V: Staged> {
    pair: &'a Handle,
    /// `None` once they are given back. These two are dropped by hand, off the usual path.
    requests: ManuallyDrop<Option<V>>,
    state: ManuallyDrop<State>,
    ticket: Ticket,
}

// The requests are never pinned.
impl<V: Staged> Unpin for Submitted<'_, V> {}

enum State {
    /// The outcome has been given, and nothing is left to drop.
    Done,
    Succeeded,
    /// Other tasks are to run first, so that what they send shares its doorbell.
    Yielding(u64),
    /// The requests have ended when this many of the queue's have.
    Pending(u64),
    Refused(Error),
}

impl<'a, V: Staged> Submitted<'a, V> {
    #[inline(always)]
    fn new(handle: &'a Handle, requests: V) -> Self {
        // If this unwinds, the driver is destroyed before the requests are dropped.
        let state = handle.poller().with(|core| Self::submit(core, handle, &requests));
        let (requests, state) = (ManuallyDrop::new(Some(requests)), ManuallyDrop::new(state));
        Self { pair: handle, requests, state, ticket: Ticket::default() }
    }

    #[inline(always)]
    fn submit(core: &mut Core, handle: &Handle, requests: &V) -> State {
        let (pair, io) = handle.key.pair(core);
        // SAFETY: the future holds the requests until they end, or else hands them over.
        if let Err(error) = unsafe { pair.sends.post(&mut pair.qp, io, requests) } {
            return State::Refused(error);
        }
        let end = pair.qp.sends.queued();
        if pair.qp.sends.outstanding() > 0 {
            if !V::IS_BATCH && pair.sends.is_crowded() {
                return State::Yielding(end);
            }
            // Looking once costs less than taking the lock again, unless it is a system call.
            let mut completion = Completion::default();
            if io.wants_poll || !io.poll_one(&mut completion) {
                return State::Pending(end);
            } else if !pair.qp.complete_last_send(io, &completion) {
                core.dispatch(&completion);
                return State::Pending(end);
            }
        }
        pair.update(io);
        if core.spend_budget() { State::Succeeded } else { State::Yielding(end) }
    }

    #[inline(always)]
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<V, Failed<V>>> {
        let outcome = match *self.state {
            State::Succeeded => Ok(()),
            _ => ready!(self.poll_pending(cx)),
        };
        self.state = ManuallyDrop::new(State::Done);
        let requests = self.requests.take().expect("polled after it was ready");
        Poll::Ready(match outcome {
            Ok(()) => Ok(requests),
            Err((error, succeeded)) => Err(Failed::new(error, requests).after(succeeded)),
        })
    }

    #[inline(never)]
    fn poll_pending(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        let Self { pair: handle, requests, state, ticket } = self;
        let end = match std::mem::replace(&mut **state, State::Done) {
            State::Done | State::Succeeded => return Poll::Ready(Ok(())),
            State::Refused(error) => return Poll::Ready(Err((error, 0))),
            State::Yielding(end) => {
                **state = State::Pending(end);
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            State::Pending(end) => end,
        };
        **state = State::Pending(end);
        let count = requests.as_ref().map_or(0, V::count);
        handle.poller().poll_until(cx, ticket, |core| {
            let (pair, io) = handle.key.pair(core);
            pair.sends.outcome(&pair.qp, io, end, count)
        })
    }

    #[cold]
    fn cancel(&mut self) {
        let (handle, requests) = (self.pair, self.requests.take());
        let state = std::mem::replace(&mut *self.state, State::Done);
        let (State::Yielding(end) | State::Pending(end), Some(requests)) = (state, requests) else {
            return;
        };
        handle.poller().abandon(&mut self.ticket);
        handle.poller().clean_up(|core| {
            if handle.key.pair(core).0.qp.sends.room() == 0 {
                // The queue may only look full.
                core.poll_backlog();
            }
            let (pair, io) = handle.key.pair(core);
            pair.qp.abandon(end, requests);
            pair.qp.ring_doorbell(io);
            pair.update(io);
        });
    }
}

impl<V: Staged> Drop for Submitted<'_, V> {
    #[inline(always)]
    fn drop(&mut self) {
        if !matches!(*self.state, State::Done) {
            self.cancel();
        }
    }
}
