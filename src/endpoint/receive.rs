//! Receiving: one message, a batch, a stream, or into the caller's buffers.

use super::{
    Endpoint, Filter, Received,
    shell::{Body, Run, Shell},
};
use crate::{
    Error, Failed, Result,
    buffers::Scatter,
    poller::{Io, Ticket},
};
use futures_core::{FusedStream, Stream};
use std::{
    borrow::Borrow,
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

impl Endpoint {
    /// The oldest message that `filter` takes. Of several receives that take a message, the one
    /// that was called first gets it, whichever is polled first.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_copy(to_server, 1, b"first").await?;
    /// client.send_copy(to_server, 2, b"second").await?;
    /// let second = server.recv(2).await?;
    /// let first = server.recv(verbline::endpoint::Filter::any().source(second.source())).await?;
    /// assert_eq!((first.tag(), &first[..]), (1, &b"first"[..]));
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If it names a source that has nothing more for it: `PeerLost` or `Disconnected`. `OutOfResources`
    /// if the system has no memory for a large message, which stays for the next receive.
    /// `InvalidInput` for an invalid handle; `Closed`, or what stopped the endpoint.
    ///
    /// # Cancel safety
    /// Cancelling loses nothing: a message that it had been given goes to the next receive.
    #[inline]
    pub fn recv(&self, filter: impl Into<Filter>) -> Recv<'_> {
        let filter = filter.into();
        let stage = self.with(|shell, io| Stage::start(shell, io, &filter, 1));
        Recv(Receive::new(self, filter, stage))
    }

    /// Waits for a message as [`recv`](Self::recv) does, then appends it and those that can be had
    /// at once to `messages`, up to `limit`. Gives their number.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_batch(to_server, 7, &mut vec![(); 10]).await?;
    /// let mut messages = Vec::new();
    /// while messages.len() < 10 {
    ///     server.recv_batch(7, &mut messages, 64).await?;
    /// }
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`recv`](Self::recv).
    ///
    /// # Cancel safety
    /// Cancelling loses nothing. It takes its place among the receives when it is first polled.
    #[inline]
    pub async fn recv_batch(
        &self,
        filter: impl Into<Filter>,
        messages: &mut Vec<Received>,
        limit: usize,
    ) -> Result<usize> {
        let (mut receive, before) =
            (Receive::new(self, filter.into(), Stage::Idle), messages.len());
        let mut fill = |stage: &mut Stage, filter: &Filter, shell: &mut Shell, io: &mut Io| {
            while let room @ 1.. = limit - (messages.len() - before) {
                let next = match room == limit {
                    true => {
                        stage.fill(filter, limit, shell, io)?.map(|()| stage.take()).transpose()
                    }
                    false => shell.take_ready(filter, room).map(Ok),
                };
                match next {
                    Some(Ok(run)) => run.append_to(messages),
                    Some(Err(error)) => return Some(Err(error)),
                    None => break,
                }
            }
            Some(Ok(messages.len() - before))
        };
        std::future::poll_fn(|cx| receive.poll(cx, &mut fill)).await
    }

    /// Like [`recv`](Self::recv), into `buffers`, each filled to its capacity before the next. What
    /// does not fit is cut off, and the message [says so](Received::is_truncated). A large message
    /// goes straight into them; a smaller one is copied.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_copy(to_server, 7, b"too long").await?;
    /// let message = server.recv_into(7, device.pool().alloc(3).await?).await?;
    /// assert!(*message == b"too" && message.is_truncated() && message.sent_len() == 8);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// With the buffers: `ForeignBuffer`, or as for [`recv`](Self::recv).
    ///
    /// # Cancel safety
    /// Cancelling gives up the buffers and loses no message, nor any byte of one.
    pub fn recv_into<B: Scatter>(
        &self,
        filter: impl Into<Filter>,
        mut buffers: B,
    ) -> RecvInto<'_, B> {
        let (filter, mut stage) = (filter.into(), Stage::Idle);
        if buffers.is_admitted_by(self.device().pool().allocator.domain()) {
            let own = Some(buffers.lend());
            stage = Stage::Posted(self.with(|shell, io| shell.post(io, &filter, own)));
        }
        RecvInto { receive: Receive::new(self, filter, stage), hollow: Some(buffers) }
    }

    /// All messages that `filter` takes, as a stream that receives whenever it is polled. It takes
    /// the messages of one packet together, ends after an error, and keeps the endpoint open.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// use futures::TryStreamExt;
    /// client.send_copy(to_server, 7, b"tick").await?;
    /// let mut ticks = server.messages(7);
    /// assert_eq!(*ticks.try_next().await?.unwrap(), b"tick");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Neither cancelling `next` nor dropping the stream loses a message.
    pub fn messages(&self, filter: impl Into<Filter>) -> Messages {
        Messages { receive: Receive::new(self.clone(), filter.into(), Stage::Idle), ended: false }
    }
}

/// What a receive holds.
#[derive(Debug)]
enum Stage {
    Idle,
    Posted(usize),
    Has(Run),
}

impl Stage {
    /// Takes up to `most` messages, or else posts a receive for one.
    #[inline(always)]
    fn start(shell: &mut Shell, io: &mut Io, filter: &Filter, most: usize) -> Self {
        match shell.take_ready(filter, most) {
            Some(run) => Self::Has(run),
            None => Self::Posted(shell.post(io, filter, None)),
        }
    }

    /// Starts one that is idle, and is ready once it has messages. They stay here, as each layer that
    /// returned them would copy them.
    #[inline(always)]
    fn fill(
        &mut self,
        filter: &Filter,
        most: usize,
        shell: &mut Shell,
        io: &mut Io,
    ) -> Option<Result<()>> {
        if matches!(self, Self::Idle) {
            self.restart(shell, io, filter, most);
        }
        let Self::Posted(key) = *self else { return Some(Ok(())) };
        let outcome = shell.collect(io, key, drop)?;
        *self = Self::Idle;
        Some(outcome.map(|run| *self = Self::Has(run)))
    }

    #[inline(never)]
    fn restart(&mut self, shell: &mut Shell, io: &mut Io, filter: &Filter, most: usize) {
        *self = Self::start(shell, io, filter, most);
    }

    #[cold]
    fn give_back(&mut self, endpoint: &Endpoint) {
        endpoint.clean_up(|shell, io| match *self {
            Self::Posted(key) => shell.cancel(io, key),
            _ => self.take().into_iter().for_each(|run| shell.restore(io, run)),
        });
    }

    /// The messages that it has.
    #[inline]
    fn take(&mut self) -> Option<Run> {
        matches!(self, Self::Has(_)).then_some(())?;
        if let Self::Has(run) = std::mem::replace(self, Self::Idle) { Some(run) } else { None }
    }
}

/// One receive after another. Dropped, it gives back what it has not handed out.
#[derive(Debug)]
struct Receive<E: Borrow<Endpoint>> {
    endpoint: E,
    ticket: Ticket,
    filter: Filter,
    stage: Stage,
}

impl<E: Borrow<Endpoint>> Receive<E> {
    #[inline]
    fn new(endpoint: E, filter: Filter, stage: Stage) -> Self {
        Self { endpoint, ticket: Ticket::default(), filter, stage }
    }

    #[inline(always)]
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut Stage, &Filter, &mut Shell, &mut Io) -> Option<T>,
    ) -> Poll<T> {
        let endpoint = self.endpoint.borrow();
        let attempt =
            endpoint.attempt(|shell, io| attempt(&mut self.stage, &self.filter, shell, io));
        endpoint.poller().poll_until(cx, &mut self.ticket, attempt)
    }

    /// The next message. It takes up to `most` under one lock.
    #[inline]
    fn poll_next(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<Result<Received>> {
        loop {
            if !matches!(self.stage, Stage::Has(_)) {
                ready!(
                    self.poll(cx, |stage, filter, shell, io| stage.fill(filter, most, shell, io))
                )?;
            }
            if let Stage::Has(run @ Run { count: 2.., .. }) = &mut self.stage
                && let Some(message) = run.split_front(1).and_then(Run::into_message)
            {
                return Poll::Ready(Ok(message));
            }
            if let Some(message) = self.stage.take().and_then(Run::into_message) {
                return Poll::Ready(Ok(message));
            }
        }
    }
}

impl<E: Borrow<Endpoint>> Drop for Receive<E> {
    #[inline(always)]
    fn drop(&mut self) {
        let endpoint = self.endpoint.borrow();
        endpoint.poller().abandon(&mut self.ticket);
        if !matches!(self.stage, Stage::Idle) {
            self.stage.give_back(endpoint);
        }
    }
}

/// The future of [`Endpoint::recv`].
#[derive(Debug)]
#[must_use = "dropping it withdraws the receive"]
pub struct Recv<'a>(Receive<&'a Endpoint>);

impl Future for Recv<'_> {
    type Output = Result<Received>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_next(cx, 1)
    }
}

/// The future of [`Endpoint::recv_into`].
#[must_use = "dropping it withdraws the receive, and gives up the buffers"]
pub struct RecvInto<'a, B: Scatter> {
    receive: Receive<&'a Endpoint>,
    /// The caller's value. While the receive is posted, the endpoint has its memory.
    hollow: Option<B>,
}

// The buffers are never pinned.
impl<B: Scatter> Unpin for RecvInto<'_, B> {}

impl<B: Scatter> Future for RecvInto<'_, B> {
    type Output = Result<Received<B>, Failed<B>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (Self { receive, hollow }, mut lent) = (self.get_mut(), None);
        let outcome = ready!(receive.poll(cx, |stage, _, shell, io| match *stage {
            Stage::Posted(key) => shell.collect(io, key, |own| lent = Some(own)),
            _ => Some(Err(Error::foreign_buffer())),
        }));
        receive.stage = Stage::Idle;
        let mut buffers = hollow.take().expect("polled after it was ready");
        lent.into_iter().for_each(|lent| buffers.take_back(lent));
        let Run { source, tag, len: sent_len, body, .. } = match outcome {
            Ok(run) => run,
            Err(error) => return Poll::Ready(Err(Failed::new(error, buffers))),
        };
        if let Body::Bytes(bytes) = body {
            buffers.copy_from(&[bytes]);
        }
        let truncated = buffers.byte_len() < sent_len as usize;
        Poll::Ready(Ok(Received { buffers, source, tag, sent_len, truncated }))
    }
}

impl<B: Scatter> fmt::Debug for RecvInto<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvInto").field(&self.receive).finish()
    }
}

/// The stream of [`Endpoint::messages`].
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct Messages {
    receive: Receive<Endpoint>,
    ended: bool,
}

impl Stream for Messages {
    type Item = Result<Received>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let next = ready!(self.receive.poll_next(cx, usize::MAX));
        self.ended = next.is_err();
        Poll::Ready(Some(next))
    }
}

impl FusedStream for Messages {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}
