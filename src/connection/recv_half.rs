use super::hub::{Link, Place};
use crate::{
    Poller, Result,
    memory::Buffer,
    poller::{Core, Waiting},
};
use futures_core::{FusedStream, Stream};
use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

/// The receiving half of a [`Connection`](super::Connection), and a `Stream` of its messages that
/// ends with the peer's stream or after an error.
///
/// Dropping it discards what is unread, and the peer's sends then fail with `Disconnected`.
pub struct RecvHalf {
    pub(super) place: Place,
    stream: Waiting<Poller>,
    ended: bool,
}

#[inline]
pub(super) fn attempt_recv(place: Place, core: &mut Core) -> Option<Result<Option<Buffer>>> {
    place.drive_until(core, |link, around| link.recv(around))
}

impl RecvHalf {
    pub(super) fn new(poller: Poller, place: Place) -> Self {
        Self { place, stream: Waiting::new(poller), ended: false }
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
        self.stream.poller.until(|core| attempt_recv(self.place, core))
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
        self.stream.poller.until(move |core| {
            self.place.drive_until(core, |link, around| link.recv_batch(around, messages, limit))
        })
    }

    #[inline]
    pub(super) fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Buffer>>> {
        self.stream.poll(cx, |core| attempt_recv(self.place, core))
    }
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
        self.place.release(&self.stream.poller, Link::stop_reading);
    }
}

impl fmt::Debug for RecvHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvHalf").finish_non_exhaustive()
    }
}
