use super::{Endpoint, Peer, shell::Shell};
use crate::{Poller, poller::Waiting};
use futures_core::{FusedStream, Stream};
use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

/// Something that has happened to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerEvent {
    /// It is heard for the first time, or for the first time since any other event of it.
    Seen(Peer),
    /// It has closed or dropped its endpoint, or forgotten this one.
    SaidGoodbye(Peer),
    /// It did not answer in time, took this end for lost, or broke the protocol.
    Lost(Peer),
    /// A new endpoint has its identity. What was under way to the old one is lost.
    Restarted(Peer),
    /// The stream fell over 4,096 events behind, and so many were dropped.
    Missed(u64),
}

/// The stream of [`Endpoint::events`]. It ends when the endpoint has closed or failed.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct PeerEvents {
    waiting: Waiting<Poller>,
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
        let cursor = self.with(|shell: &mut Shell, _| shell.event_cursor());
        let waiting = Waiting::new(self.poller().clone());
        PeerEvents { waiting, endpoint: self.clone(), cursor, ended: false }
    }
}

impl Stream for PeerEvents {
    type Item = PeerEvent;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<PeerEvent>> {
        let Self { waiting, endpoint, cursor, ended } = self.get_mut();
        let attempt = endpoint.attempt(|shell, engine| shell.next_event(cursor, engine));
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
