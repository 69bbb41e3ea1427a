use super::{Endpoint, PeerEvent, shell::Phase};
use crate::poller::{PollerRef, Waiting};
use futures_core::{FusedStream, Stream};
use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

/// The stream of [`Endpoint::events`]. It ends when the endpoint has closed or failed.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct PeerEvents {
    waiting: Waiting<Arc<PollerRef>>,
    endpoint: Endpoint,
    cursor: u64,
    ended: bool,
}

impl Endpoint {
    /// What happens to its peers from now on. Each stream gets all, and keeps the endpoint open.
    ///
    /// A peer is found to be lost only while something is awaited from it, as an idle one is never
    /// probed. [`ping`](Self::ping) one to find out.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// use {futures::StreamExt, verbline::endpoint::PeerEvent};
    /// let mut events = client.events();
    /// client.ping(to_server).await?;
    /// server.close().await?;
    /// assert_eq!(events.next().await, Some(PeerEvent::Seen(to_server)));
    /// assert_eq!(events.next().await, Some(PeerEvent::SaidGoodbye(to_server)));
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Cancelling `next` loses no event.
    pub fn events(&self) -> PeerEvents {
        let cursor = self.with(|shell, _| shell.events.cursor());
        let waiting = Waiting::new(self.poller().clone());
        PeerEvents { waiting, endpoint: self.clone(), cursor, ended: false }
    }
}

impl Stream for PeerEvents {
    type Item = PeerEvent;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<PeerEvent>> {
        let Self { waiting, endpoint, cursor, ended } = self.get_mut();
        let attempt = endpoint.attempt(|shell, io| {
            io.waiters.register(&mut shell.events.waiters);
            let event = shell.events.next(cursor, PeerEvent::Missed);
            (event.is_some() || shell.closing.phase == Phase::Stopped).then_some(event)
        });
        let next = ready!(waiting.poll(cx, attempt));
        *ended = next.is_none();
        Poll::Ready(next)
    }
}

impl FusedStream for PeerEvents {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}
