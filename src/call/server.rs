use super::{
    control::Control,
    ready::ReadyQueue,
    request::{BoxError, Request},
    responder::{Limits, respond},
};
use crate::{Connection, Listener, Result, memory::Gather, reactor::runtime};
use futures_core::{Stream, future::BoxFuture};
use slab::Slab;
use std::{
    fmt,
    future::{pending, poll_fn},
    num::NonZeroU16,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker},
};
use tower_service::Service;

const DEFAULT_WINDOW: NonZeroU16 = NonZeroU16::new(256).unwrap();

type Respond =
    dyn Fn(Connection, Arc<Control>, Limits) -> BoxFuture<'static, Result<()>> + Send + Sync;

/// Answers the calls of [`Client`](super::Client)s with an async handler.
///
/// A handler is dropped when its caller drops the call, its deadline passes or its connection ends.
/// If it fails or panics, that caller gets an error and the other calls go on.
///
/// The handlers of one connection take turns in one task, so give long computations to your runtime's
/// `spawn_blocking`. Clones share the handler, the [bound](Self::max_calls) and the
/// [draining](Self::drain).
#[derive(Clone)]
pub struct Server {
    respond: Arc<Respond>,
    control: Arc<Control>,
    limits: Limits,
}

impl Server {
    /// A server whose `handler` makes the reply to each request: one buffer, a list of them or `()`.
    pub fn new<H, F, B>(handler: H) -> Self
    where
        H: Fn(Request) -> F + Send + Sync + 'static,
        F: Future<Output = Result<B, BoxError>> + Send + 'static,
        B: Gather,
    {
        let handler = Arc::new(handler);
        Self {
            respond: Arc::new(move |connection, control, limits| {
                Box::pin(respond(connection, handler.clone(), control, limits))
            }),
            control: Arc::default(),
            limits: Limits { window: DEFAULT_WINDOW, handlers: None },
        }
    }

    /// A server whose handler waits until a clone of a `tower::Service` is ready, and calls that.
    pub fn from_service<S>(service: S) -> Self
    where
        S: Service<Request, Response: Gather, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        Self::new(move |request| {
            let mut service = service.clone();
            async move {
                poll_fn(|cx| service.poll_ready(cx).map_err(Into::into)).await?;
                service.call(request).await.map_err(Into::into)
            }
        })
    }

    /// The most calls that one client may have unanswered, from 1 to 65,535; 256 unless set. Its
    /// further calls wait at its own end.
    #[must_use]
    pub fn max_calls_per_connection(mut self, calls: usize) -> Self {
        let calls = u16::try_from(calls).unwrap_or(u16::MAX);
        self.limits.window = NonZeroU16::new(calls).unwrap_or(NonZeroU16::MIN);
        self
    }

    /// The most handlers that run at once on all connections together, from 1. Further requests
    /// wait, and the connections take turns. Unless it is set, only each connection has a bound.
    #[must_use]
    pub fn max_calls(mut self, calls: usize) -> Self {
        self.limits.handlers = Some(calls.max(1));
        self
    }

    /// Serves all who connect to `listener`, until it has [drained](Self::drain).
    ///
    /// Inside tokio each connection gets a task. Elsewhere they all share this future; to use more
    /// threads there, spawn [`serve_connection`](Self::serve_connection) for each.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let serving = smol::spawn(echo.serve(listener));
    /// Client::new(device.connect(address).await?).call(0, ()).await?;
    /// echo.drain();
    /// serving.await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If the device has failed. What one client does is only logged.
    ///
    /// # Cancel safety
    /// Cancelling drops all handlers and closes all connections.
    pub fn serve(&self, listener: Listener) -> impl Future<Output = Result<()>> + Send + use<> {
        self.serve_with_shutdown(listener, pending())
    }

    /// Like [`serve`](Self::serve), and begins to [drain](Self::drain) when `signal` is ready.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let (stop, stopped) = futures::channel::oneshot::channel::<()>();
    /// let serving = smol::spawn(echo.serve_with_shutdown(listener, async { _ = stopped.await }));
    /// drop(stop);
    /// serving.await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`serve`](Self::serve).
    ///
    /// # Cancel safety
    /// As for [`serve`](Self::serve).
    pub fn serve_with_shutdown<S: Future<Output = ()>>(
        &self,
        listener: Listener,
        signal: S,
    ) -> impl Future<Output = Result<()>> + use<S> {
        let server = self.clone();
        async move {
            let (mut listener, mut signal) = (Some(listener), pin!(signal));
            let mut connections = Connections::default();
            let member = server.control.join(connections.ready.waker(0), None);
            poll_fn(|cx| {
                if !member.is_draining() && signal.as_mut().poll(cx).is_ready() {
                    server.drain();
                }
                if member.is_draining() {
                    listener = None;
                }
                while let Some(listener) = &mut listener
                    && let Poll::Ready(Some(connection)) = Pin::new(listener).poll_next(cx)?
                {
                    connections.add(runtime::spread(server.serve_logged(connection)));
                }
                connections.poll(cx);
                let is_done = connections.serving.is_empty() && member.is_draining();
                if is_done { Poll::Ready(Ok(())) } else { Poll::Pending }
            })
            .await
        }
    }

    /// Serves one connection, until its client has gone or it has [drained](Self::drain).
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let client = Client::new(device.connect(address).await?);
    /// let serving = smol::spawn(echo.serve_connection(listener.accept().await?));
    /// client.call(0, ()).await?;
    /// drop(client);
    /// serving.await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// What broke the connection, such as `PeerLost` or `Protocol`.
    ///
    /// # Cancel safety
    /// Cancelling drops its handlers and closes it.
    pub fn serve_connection(
        &self,
        connection: Connection,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        (self.respond)(connection, self.control.clone(), self.limits)
    }

    /// Stops accepting connections and starting calls, for good. Each `serve` then finishes the calls
    /// that it has, delivers their replies, and ends. Later calls fail with `Rejected` or
    /// `Disconnected`.
    ///
    /// To bound the time that this takes, drop the future of `serve` when it is up.
    pub fn drain(&self) {
        self.control.drain();
    }

    fn serve_logged(&self, connection: Connection) -> BoxFuture<'static, ()> {
        let (peer, serving) = (connection.peer_addr(), self.serve_connection(connection));
        Box::pin(async move {
            if let Err(cause) = serving.await {
                crate::log::info!(?peer, %cause, "stopped serving a client");
            }
        })
    }
}

/// The connections of one listener. Key 0 of the ready queue is the signal to drain.
#[derive(Default)]
struct Connections {
    serving: Slab<(BoxFuture<'static, ()>, Waker)>,
    ready: Arc<ReadyQueue>,
    keys: Vec<usize>,
}

impl Connections {
    fn add(&mut self, connection: BoxFuture<'static, ()>) {
        let waker = self.ready.waker(1 + self.serving.vacant_key());
        waker.wake_by_ref();
        self.serving.insert((connection, waker));
    }

    fn poll(&mut self, cx: &mut Context<'_>) {
        self.ready.take(&mut self.keys);
        let mut goes_on = false;
        for key in self.keys.drain(..) {
            // The signal may have come since the caller looked.
            goes_on |= key == 0;
            if let Some(key) = key.checked_sub(1)
                && let Some((connection, waker)) = self.serving.get_mut(key)
                && connection.as_mut().poll(&mut Context::from_waker(waker)).is_ready()
            {
                drop(self.serving.remove(key));
            }
        }
        if goes_on || !self.ready.park(cx.waker()) {
            runtime::yield_now(cx);
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("limits", &self.limits).finish_non_exhaustive()
    }
}
