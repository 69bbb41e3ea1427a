use super::{Connection, handle::Handle, recv_half::poll_recv};
use crate::{
    Result,
    memory::Buffer,
    poller::{PollerRef, Waiting},
};
use futures_core::{FusedStream, Stream};
use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

/// The stream of [`Connection::messages`]. It ends with the peer's stream, or after an error.
#[must_use = "streams do nothing unless polled"]
pub struct Messages<'a> {
    handle: &'a Handle,
    waiting: Waiting<&'a PollerRef>,
    ended: bool,
}

impl Connection {
    /// What [`recv`](Self::recv) gives, as a `Stream` that leaves the connection free for sending.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// use futures::TryStreamExt;
    /// client.send_copy(b"echo").await?;
    /// client.shutdown().await?;
    /// server.messages().try_for_each(async |message| Ok(server.send(message).await?)).await?;
    /// assert_eq!(client.recv().await?.unwrap(), b"echo");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Cancelling `next`, or dropping the stream, loses no message.
    pub fn messages(&self) -> Messages<'_> {
        let handle = self.handle();
        Messages { handle, waiting: Waiting::new(handle.poller()), ended: false }
    }
}

impl Stream for Messages<'_> {
    type Item = Result<Buffer>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { handle, waiting, ended } = self.get_mut();
        if *ended {
            return Poll::Ready(None);
        }
        let next = ready!(poll_recv(handle, waiting, cx)).transpose();
        *ended = !matches!(next, Some(Ok(_)));
        Poll::Ready(next)
    }
}

impl FusedStream for Messages<'_> {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}

impl fmt::Debug for Messages<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messages").finish_non_exhaustive()
    }
}
