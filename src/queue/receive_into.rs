//! Receiving into the caller's own buffers.
//!
//! A posted receive cannot be taken back. When its future is dropped it stays as an orphan, and the
//! next caller gets a copy of its message, so cancelling loses nothing.

use super::{
    QueuePair, Received, Transport,
    state::Pair,
    transport::{is_datagram, sealed::Source},
};
use crate::{
    Error, ErrorKind, Failed, Result,
    buffers::{Buffer, Scatter},
    fabric::GRH_LEN,
    poller::{Io, PollerRef, Waiting},
    qp::{Envelope, Landed, ReceiveId},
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
    pub fn recv_into<B: Scatter>(&self, mut buffers: B) -> RecvInto<'_, T, B> {
        let state = self.handle.with(|pair, io| State::start::<T>(pair, io, &mut buffers));
        let waiting = Waiting::new(self.handle.poller());
        RecvInto { pair: self, waiting, state, buffers: Some(buffers) }
    }
}

/// The future of [`QueuePair::recv_into`].
#[must_use = "dropping it gives up the buffers"]
pub struct RecvInto<'a, T: Transport, B: Scatter> {
    pair: &'a QueuePair<T>,
    waiting: Waiting<&'a PollerRef>,
    state: State,
    /// While they are posted, the queue pair has their memory. `None` once they are given back.
    buffers: Option<B>,
}

// The buffers are never pinned.
impl<T: Transport, B: Scatter> Unpin for RecvInto<'_, T, B> {}

enum State {
    /// The pool has no buffer for the GRH yet.
    Unposted,
    Posted(ReceiveId),
    /// It waits for an orphan's message instead of posting its own buffers.
    Adopted(ReceiveId),
    Refused(Error),
}

impl State {
    fn start<T: Transport>(pair: &mut Pair, io: &mut Io, buffers: &mut impl Scatter) -> Self {
        while let Some(orphan) = pair.orphans.pop_front() {
            match pair.qp.lists.peek(orphan) {
                Some(Err(_)) => drop(pair.qp.lists.take(orphan)),
                _ => return Self::Adopted(orphan),
            }
        }
        let wants_grh = is_datagram::<T>() && pair.qp.failure().is_none();
        let grh = match wants_grh.then(|| io.allocator.take(GRH_LEN)) {
            None => None,
            Some(Ok(None)) => return Self::Unposted,
            Some(Ok(grh)) => grh,
            Some(Err(error)) => return Self::Refused(error),
        };
        pair.qp.receive_into(io, grh, buffers.lend()).map_or_else(
            |failed| {
                let (error, lent) = failed.into_parts();
                buffers.take_back(lent);
                Self::Refused(error)
            },
            Self::Posted,
        )
    }

    /// The GRH and the envelope of the message, once that is in `buffers`.
    fn attempt<T: Transport>(
        &mut self,
        pair: &mut Pair,
        io: &mut Io,
        buffers: &mut impl Scatter,
    ) -> Option<Result<(Option<Buffer>, Envelope)>> {
        if let Self::Unposted = self {
            *self = Self::start::<T>(pair, io, buffers);
        }
        let id = match self {
            Self::Unposted => {
                io.register_for_wakeup();
                io.waiters.register(&mut pair.watchers);
                return None;
            }
            Self::Posted(id) | Self::Adopted(id) => *id,
            Self::Refused(error) => return Some(Err(error.clone())),
        };
        io.waiters.register_for(&mut pair.receivers, id.serial);
        let (len, capacity) = (pair.qp.lists.peek(id)?.unwrap_or(0), buffers.byte_capacity());
        let is_adopted = matches!(self, Self::Adopted(_));
        if is_adopted && len > capacity {
            add_orphan(pair, id);
            let message = format!(
                "a message of {len} bytes, left by a cancelled receive, does not fit into \
                 buffers with room for {capacity}. It stays for the next receive"
            );
            return Some(Err(Error::new(ErrorKind::ReceiveTooSmall, message)));
        }
        let Landed { grh, buffers: landed, outcome } = pair.qp.lists.take(id)?;
        if !is_adopted {
            buffers.take_back(landed);
        } else if outcome.is_ok() {
            buffers.copy_from(&landed);
        }
        Some(outcome.map(|envelope| (grh, envelope)))
    }
}

fn add_orphan(pair: &mut Pair, id: ReceiveId) {
    if let Some(Err(_)) = pair.qp.lists.peek(id) {
        return drop(pair.qp.lists.take(id));
    }
    pair.orphans.insert(pair.orphans.partition_point(|&other| other < id), id);
}

impl<T: Transport, B: Scatter> Future for RecvInto<'_, T, B> {
    type Output = Result<Received<B, T::Source>, Failed<B>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { pair: QueuePair { handle, .. }, waiting, state, buffers: slot } = self.get_mut();
        let buffers = slot.as_mut().expect("polled after it was ready");
        let outcome = ready!(waiting.poll(cx, |core| {
            let (pair, io) = handle.key.pair(core);
            state.attempt::<T>(pair, io, buffers)
        }));
        let buffers = slot.take().expect("they were there above");
        Poll::Ready(match outcome {
            Ok((grh, envelope)) => {
                let grh = grh.as_deref().unwrap_or_default();
                let source = Source::of(grh, &envelope, &handle.local.address);
                Ok(Received::new(buffers, envelope, source))
            }
            Err(error) => Err(Failed::new(error, buffers)),
        })
    }
}

impl<T: Transport, B: Scatter> Drop for RecvInto<'_, T, B> {
    fn drop(&mut self) {
        if let (Some(_), &State::Posted(id) | &State::Adopted(id)) = (&self.buffers, &self.state) {
            self.pair.handle.clean_up(|pair, _| {
                if !pair.qp.lists.withdraw(id) {
                    add_orphan(pair, id);
                }
            });
        }
    }
}

impl<T: Transport, B: Scatter> fmt::Debug for RecvInto<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvInto").finish_non_exhaustive()
    }
}
