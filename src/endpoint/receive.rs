//! Receiving: one message, a batch, a stream, or into the caller's buffers.

use super::{
    Endpoint, Filter, Received,
    shell::{Run, Shell},
};
use crate::{
    Error, Failed, Result,
    buffers::{Buffer, Scatter},
    poller::{Io, PollerRef, Waiting},
};
use futures_core::{FusedStream, Stream};
use std::{
    fmt,
    ops::ControlFlow,
    pin::Pin,
    sync::Arc,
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
        let mut receive = Receive::new(self, filter.into());
        let filter = &receive.filter;
        self.with(|shell, io| {
            let run =
                (!shell.state.inbox.is_empty()).then(|| shell.take_ready(io, filter, 1)).flatten();
            receive.stage =
                run.map_or_else(|| Stage::Posted(shell.post(io, filter, None)), Stage::Has);
        });
        Recv(receive)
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
        let (filter, before) = (filter.into(), messages.len());
        if limit == 0 {
            return Ok(0);
        }
        let mut receive = Receive::new(self, filter);
        let Receive { waiting, stage, .. } = &mut receive;
        let mut attempt = self.attempt(|shell, io| {
            let mut next = match stage.attempt(&filter, limit, shell, io)? {
                Ok(run) => Some(run),
                Err(error) => return Some(Err(error)),
            };
            while let Some(run) = next {
                run.append_to(messages);
                let room = limit - (messages.len() - before);
                next = (room > 0).then(|| shell.take_ready(io, &filter, room)).flatten();
            }
            Some(Ok(messages.len() - before))
        });
        std::future::poll_fn(|cx| waiting.poll(cx, &mut attempt)).await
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
        let mut receive = Receive::new(self, filter.into());
        let mut own = None;
        if buffers.is_admitted_by(self.device().pool().allocator.domain()) {
            let lent = buffers.lend();
            receive.stage = Stage::Posted(self.with(|shell, io| {
                own = Some(shell.state.inbox.own.insert(lent) as u32);
                shell.post(io, &receive.filter, own)
            }));
        }
        RecvInto { receive, own, hollow: Some(buffers) }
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
        let (waiting, endpoint) = (Waiting::new(self.poller().clone()), self.clone());
        Messages { waiting, endpoint, filter: filter.into(), stage: Stage::Idle, ended: false }
    }
}

/// What a receive holds.
enum Stage {
    Idle,
    Posted(usize),
    Has(Run),
}

impl Stage {
    /// Takes up to `most` messages, or posts a receive and collects its one.
    #[inline]
    fn attempt(
        &mut self,
        filter: &Filter,
        most: usize,
        shell: &mut Shell,
        io: &mut Io,
    ) -> Option<Result<Run>> {
        if let Self::Idle = self {
            if let Some(run) = shell.take_ready(io, filter, most) {
                return Some(Ok(run));
            }
            *self = Self::Posted(shell.post(io, filter, None));
        }
        self.collect(filter, shell, io)?.map(|run| run.filter_map(|body| body)).transpose()
    }

    #[inline]
    fn collect(
        &mut self,
        filter: &Filter,
        shell: &mut Shell,
        io: &mut Io,
    ) -> Option<Result<Run<Option<Buffer>>>> {
        let Self::Posted(key) = self else { return None };
        shell.collect(io, key, filter).inspect(|_| *self = Self::Idle)
    }

    /// The next of the messages that it has.
    #[inline]
    fn next_message(&mut self) -> Option<Received> {
        match self {
            Self::Has(run) if run.count > 1 => Some(run.split_first()),
            Self::Has(_) => match std::mem::replace(self, Self::Idle) {
                Self::Has(run) => Some(run.into_message()),
                _ => None,
            },
            _ => None,
        }
    }

    #[inline]
    fn give_up(&mut self, endpoint: &Endpoint) {
        if !matches!(self, Self::Idle) {
            endpoint.clean_up(|shell, io| match std::mem::replace(self, Self::Idle) {
                Self::Posted(key) => shell.cancel(io, key),
                Self::Has(run) => shell.put_back(io, run),
                Self::Idle => {}
            });
        }
    }
}

/// One receive, which withdraws itself.
struct Receive<'a> {
    endpoint: &'a Endpoint,
    waiting: Waiting<&'a PollerRef>,
    filter: Filter,
    stage: Stage,
}

impl<'a> Receive<'a> {
    #[inline]
    fn new(endpoint: &'a Endpoint, filter: Filter) -> Self {
        Self { endpoint, waiting: Waiting::new(&**endpoint.poller()), filter, stage: Stage::Idle }
    }
}

impl Drop for Receive<'_> {
    #[inline]
    fn drop(&mut self) {
        self.stage.give_up(self.endpoint);
    }
}

/// The future of [`Endpoint::recv`].
#[must_use = "dropping it withdraws the receive"]
pub struct Recv<'a>(Receive<'a>);

impl Future for Recv<'_> {
    type Output = Result<Received>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Receive { endpoint, waiting, filter, stage } = &mut self.get_mut().0;
        if let Some(message) = stage.next_message() {
            return Poll::Ready(Ok(message));
        }
        let attempt = endpoint.attempt(|shell, io| {
            if let Stage::Posted(key) = *stage
                && let ControlFlow::Continue(run) = shell.collect_ready(io, key)
            {
                let message = run?.into_message();
                *stage = Stage::Idle;
                return Some(Ok(message));
            }
            Some(stage.attempt(filter, 1, shell, io)?.map(Run::into_message))
        });
        waiting.poll(cx, attempt)
    }
}

/// The future of [`Endpoint::recv_into`].
#[must_use = "dropping it withdraws the receive, and gives up the buffers"]
pub struct RecvInto<'a, B: Scatter> {
    receive: Receive<'a>,
    /// The key under which the endpoint has the memory of the buffers.
    own: Option<u32>,
    /// The caller's value. While the receive is posted, the endpoint has its memory.
    hollow: Option<B>,
}

impl<B: Scatter> Drop for RecvInto<'_, B> {
    fn drop(&mut self) {
        if let Some(own) = self.own {
            let Receive { endpoint, stage, .. } = &mut self.receive;
            stage.give_up(endpoint);
            endpoint.clean_up(|shell, _| drop(shell.state.inbox.own.try_remove(own as usize)));
        }
    }
}

// The buffers are never pinned.
impl<B: Scatter> Unpin for RecvInto<'_, B> {}

impl<B: Scatter> Future for RecvInto<'_, B> {
    type Output = Result<Received<B>, Failed<B>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { receive: Receive { endpoint, waiting, filter, stage }, own, hollow } =
            self.get_mut();
        let attempt = endpoint.attempt(|shell, io| {
            let outcome = match stage {
                Stage::Idle => Err(Error::foreign_buffer()),
                _ => stage.collect(filter, shell, io)?,
            };
            Some((
                outcome,
                own.take().and_then(|own| shell.state.inbox.own.try_remove(own as usize)),
            ))
        });
        let (outcome, lent) = ready!(waiting.poll(cx, attempt));
        let mut buffers = hollow.take().expect("polled after it was ready");
        lent.into_iter().for_each(|lent| buffers.take_back(lent));
        let Run { source, tag, len: sent_len, body, .. } = match outcome {
            Ok(run) => run,
            Err(error) => return Poll::Ready(Err(Failed::new(error, buffers))),
        };
        body.into_iter().for_each(|body| buffers.copy_from(&[body]));
        let truncated = buffers.byte_len() < sent_len as usize;
        Poll::Ready(Ok(Received { buffers, source, tag, sent_len, truncated }))
    }
}

/// The stream of [`Endpoint::messages`].
#[must_use = "streams do nothing unless polled"]
pub struct Messages {
    waiting: Waiting<Arc<PollerRef>>,
    endpoint: Endpoint,
    filter: Filter,
    stage: Stage,
    ended: bool,
}

impl Stream for Messages {
    type Item = Result<Received>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { waiting, endpoint, filter, stage, ended } = self.get_mut();
        if !*ended && !matches!(stage, Stage::Has(_)) {
            let attempt = |shell: &mut _, io: &mut _| stage.attempt(filter, usize::MAX, shell, io);
            let outcome = ready!(waiting.poll(cx, endpoint.attempt(attempt)));
            *stage = Stage::Has(outcome.inspect_err(|_| *ended = true)?);
        }
        Poll::Ready(stage.next_message().map(Ok))
    }
}

impl FusedStream for Messages {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.stage.give_up(&self.endpoint);
    }
}

impl fmt::Debug for Recv<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recv").field(&self.0.filter).finish()
    }
}

impl<B: Scatter> fmt::Debug for RecvInto<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecvInto").field(&self.receive.filter).finish()
    }
}

impl fmt::Debug for Messages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Messages").field(&self.filter).finish()
    }
}
