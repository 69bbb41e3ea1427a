//! Receiving into the caller's own buffers.

use super::{
    QueuePair, Received, Transport,
    transport::{is_datagram, sealed::Source},
};
use crate::{
    Failed, Poller, Result,
    fabric::GRH_LEN,
    memory::Scatter,
    poller::{Engine, Landed, OperationKey, QueueKey, Waiting},
};
use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

impl<T: Transport> QueuePair<T> {
    /// Posts `buffers` for the next message that no earlier call has claimed. The device fills each
    /// to its capacity before the next. The queue pair must have no ring and no shared queue.
    ///
    /// ```
    #[doc = include_str!("example_pair.txt")]
    /// let pool = device.pool();
    /// let receive = client.recv_into((pool.alloc(4).await?, pool.alloc(4096).await?));
    /// server.send(pool.copy_from_slice(b"headbody").await?).await?;
    /// let (header, body) = receive.await?.into_buffers();
    /// assert!(header == b"head" && body == b"body");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `ForeignBuffer` or `TooManySegments`, with the queue pair unharmed. Otherwise what stopped
    /// it, such as `ReceiveTooSmall` for a message above the buffers' capacity.
    ///
    /// # Cancel safety
    /// Cancelling loses no message. The buffers stay posted, and what lands in them is copied into
    /// those of the next call.
    pub fn recv_into<B: Scatter>(&self, buffers: B) -> RecvInto<'_, T, B> {
        let state = State::start::<T>(&mut self.poller().lock().engine, self.key(), buffers);
        RecvInto { pair: self, waiting: Waiting::new(self.poller()), state }
    }
}

/// The future of [`QueuePair::recv_into`].
#[must_use = "dropping it gives up the buffers"]
pub struct RecvInto<'a, T: Transport, B: Scatter> {
    pair: &'a QueuePair<T>,
    waiting: Waiting<&'a Poller>,
    state: State<B>,
}

// The buffers are never pinned.
impl<T: Transport, B: Scatter> Unpin for RecvInto<'_, T, B> {}

enum State<B> {
    /// The pool has no room for a datagram's GRH yet.
    Unposted(B),
    Posted(OperationKey),
    /// It waits for a cancelled receive's message instead.
    Adopted(OperationKey, B),
    Refused(Failed<B>),
    Finished,
}

impl<B: Scatter> State<B> {
    fn start<T: Transport>(engine: &mut Engine, queue: QueueKey, buffers: B) -> Self {
        if let Some(orphan) = engine.adopt_orphan(queue) {
            return Self::Adopted(orphan, buffers);
        }
        let wants_grh = is_datagram::<T>() && engine.failure(queue).is_none();
        let grh = match wants_grh.then(|| engine.allocator().take(GRH_LEN)) {
            None => None,
            Some(Ok(None)) => return Self::Unposted(buffers),
            Some(Ok(grh)) => grh,
            Some(Err(error)) => return Self::Refused(Failed::new(error, buffers)),
        };
        engine.receive_into(queue, grh, buffers).map_or_else(Self::Refused, Self::Posted)
    }

    fn attempt<T: Transport>(
        &mut self,
        engine: &mut Engine,
        queue: QueueKey,
    ) -> Option<Result<Landed<B>, Failed<B>>> {
        let mut state = std::mem::replace(self, Self::Finished);
        if let Self::Unposted(buffers) = state {
            state = Self::start::<T>(engine, queue, buffers);
        }
        *self = match state {
            Self::Unposted(_) => {
                engine.enlist_for_notice();
                engine.stopped(queue);
                state
            }
            Self::Posted(operation) => match engine.take_received(operation) {
                None => state,
                outcome => return outcome,
            },
            Self::Adopted(orphan, mut buffers) => match engine.copy_orphan(orphan, &mut buffers) {
                None => Self::Adopted(orphan, buffers),
                Some(Ok(Landed { grh, envelope, .. })) => {
                    return Some(Ok(Landed { grh, buffers, envelope }));
                }
                Some(Err(error)) => return Some(Err(Failed::new(error, buffers))),
            },
            Self::Refused(failed) => return Some(Err(failed)),
            Self::Finished => state,
        };
        None
    }
}

impl<T: Transport, B: Scatter> Future for RecvInto<'_, T, B> {
    type Output = Result<Received<B, T::Source>, Failed<B>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { pair, waiting, state } = self.get_mut();
        assert!(!matches!(state, State::Finished), "polled after it was ready");
        let landed =
            ready!(waiting.poll(cx, |core| state.attempt::<T>(&mut core.engine, pair.key())));
        Poll::Ready(landed.map(|Landed { grh, buffers, envelope }| {
            let source =
                Source::of(grh.as_deref().unwrap_or_default(), &envelope, &pair.handle.local);
            Received::new(buffers, envelope, source)
        }))
    }
}

impl<T: Transport, B: Scatter> Drop for RecvInto<'_, T, B> {
    fn drop(&mut self) {
        if let State::Posted(operation) | State::Adopted(operation, _) = self.state
            && let Some(mut core) = self.pair.poller().lock_to_drop()
        {
            match self.state {
                State::Posted(_) => core.engine.abandon_receive::<B>(operation),
                _ => core.engine.return_orphan(operation),
            }
        }
    }
}

impl<T: Transport, B: Scatter> fmt::Debug for RecvInto<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvInto").finish_non_exhaustive()
    }
}
