use super::{handle::Handle, session::Session};
use crate::{
    Result,
    memory::Buffer,
    poller::{PollerRef, Waiting},
};
use futures_core::{FusedStream, Stream};
use std::{
    borrow::Borrow,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

/// The receiving half of a [`Connection`](super::Connection), and a `Stream` of its messages that
/// ends with the peer's stream or after an error.
///
/// Dropping it discards what is unread, and the peer's sends then fail with `Disconnected`.
pub struct RecvHalf {
    handle: Handle,
    stream: Waiting<Arc<PollerRef>>,
    ended: bool,
}

impl RecvHalf {
    pub(super) fn new(handle: Handle) -> Self {
        let stream = Waiting::new(handle.device.poller().0.clone());
        Self { handle, stream, ended: false }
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
        let mut waiting = Waiting::new(self.handle.poller());
        std::future::poll_fn(move |cx| poll_recv(&self.handle, &mut waiting, cx))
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
        self.handle.until(move |session, env| session.recv_batch(env, messages, limit))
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
        poll_recv(&self.handle, &mut self.stream, cx)
    }
}

#[inline(always)]
pub(super) fn poll_recv(
    handle: &Handle,
    waiting: &mut Waiting<impl Borrow<PollerRef>>,
    cx: &mut Context<'_>,
) -> Poll<Result<Option<Buffer>>> {
    let mut slot = None;
    poll_recv_into(handle, waiting, cx, &mut slot).map_ok(|()| slot)
}

#[inline(never)]
fn poll_recv_into(
    handle: &Handle,
    waiting: &mut Waiting<impl Borrow<PollerRef>>,
    cx: &mut Context<'_>,
    slot: &mut Option<Buffer>,
) -> Poll<Result<()>> {
    handle.poll(
        waiting,
        cx,
        #[inline(always)]
        |session, env| session.recv(env, slot),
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
        self.handle.release_half(Session::stop_reading);
    }
}

impl fmt::Debug for RecvHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvHalf").finish_non_exhaustive()
    }
}
