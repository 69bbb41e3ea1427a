use super::{key::SessionKey, session::Session};
use crate::{
    Device, Result,
    memory::Buffer,
    poller::{PollerRef, Waiting},
};
use futures_core::{FusedStream, Stream};
use std::{
    borrow::Borrow,
    fmt,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

/// The receiving half of a [`Connection`](super::Connection), and a `Stream` of its messages that
/// ends with the peer's stream or after an error.
///
/// Dropping it discards what is unread, and the peer's sends then fail with `Disconnected`.
pub struct RecvHalf {
    pub(super) key: SessionKey,
    device: Device,
    stream: Waiting<Arc<PollerRef>>,
    ended: bool,
    /// A hint that the next message is amid a pack, from where it takes a shorter way.
    is_amid_pack: AtomicBool,
}

impl RecvHalf {
    pub(super) fn new(device: Device, key: SessionKey) -> Self {
        let stream = Waiting::new(device.poller().0.clone());
        Self { key, stream, device, ended: false, is_amid_pack: false.into() }
    }

    /// As [`Connection::recv`](super::Connection::recv).
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let (_sender, receiver) = server.split();
    /// client.send_copy(b"hello").await?;
    /// assert_eq!(receiver.recv().await?.unwrap(), b"hello");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`Connection::recv`](super::Connection::recv).
    ///
    /// # Cancel safety
    /// Cancelling loses no message.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Buffer>>> + Send + Unpin {
        let mut waiting = Waiting::new(&*self.device.poller().0);
        std::future::poll_fn(
            #[inline(always)]
            move |cx| poll_recv(self.key, (&self.device, &mut waiting), &self.is_amid_pack, cx),
        )
    }

    /// As [`Connection::recv_batch`](super::Connection::recv_batch).
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let (_sender, receiver) = server.split();
    /// client.send_copy(b"hello").await?;
    /// let mut messages = Vec::new();
    /// assert_eq!(receiver.recv_batch(&mut messages, 64).await?, 1);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`Connection::recv_batch`](super::Connection::recv_batch).
    ///
    /// # Cancel safety
    /// Cancelling loses no message.
    #[inline]
    pub fn recv_batch(
        &self,
        messages: &mut Vec<Buffer>,
        limit: usize,
    ) -> impl Future<Output = Result<usize>> + Send + Unpin {
        self.key.until(&self.device, move |session, env| session.recv_batch(env, messages, limit))
    }

    /// See [`Waiting::set_yielding`].
    pub(super) fn set_yielding(&mut self) {
        self.stream.set_yielding(true);
    }

    /// Whether the task of `cx` is still waiting for a message, so that to look for one is in vain.
    pub(super) fn is_parked(&self, cx: &Context<'_>) -> bool {
        self.stream.is_parked(cx)
    }

    #[inline]
    pub(super) fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Buffer>>> {
        poll_recv(self.key, (&self.device, &mut self.stream), &self.is_amid_pack, cx)
    }
}

#[inline(always)]
fn poll_recv(
    key: SessionKey,
    (device, waiting): (&Device, &mut Waiting<impl Borrow<PollerRef>>),
    is_amid_pack: &AtomicBool,
    cx: &mut Context<'_>,
) -> Poll<Result<Option<Buffer>>> {
    if is_amid_pack.load(Relaxed)
        && let Some(message) = key.try_now(waiting, Session::recv_packed)
    {
        return Poll::Ready(Ok(Some(message)));
    }
    key.poll(
        (device, waiting),
        cx,
        #[inline(always)]
        |session, env| {
            let outcome = session.recv(env);
            is_amid_pack.store(session.is_amid_pack(), Relaxed);
            outcome
        },
    )
}

impl Stream for RecvHalf {
    type Item = Result<Buffer>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let next = ready!(self.poll_recv(cx)).transpose();
        self.ended = !matches!(next, Some(Ok(_)));
        Poll::Ready(next)
    }
}

impl FusedStream for RecvHalf {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}

impl Drop for RecvHalf {
    fn drop(&mut self) {
        self.key.release(self.device.poller(), Session::stop_reading);
    }
}

impl fmt::Debug for RecvHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvHalf").finish_non_exhaustive()
    }
}
