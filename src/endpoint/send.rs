//! Sending, flushing and pinging.

use super::{Endpoint, Peer, shell::check_len};
use crate::{Failed, Result, buffers::Gather};
use std::time::Duration;

impl Endpoint {
    /// Queues `buffers` as one message, of up to 1 GiB, and waits only if the peer's backlog is
    /// full or it has [paused](super::EndpointBuilder::unexpected_limit) the tag. The buffers are
    /// freed once the peer has it; [`flush`](Self::flush) waits for that.
    ///
    /// A lone message leaves within the call, once the peer has been greeted. Those that follow it
    /// before the poller's next turn share packets: up to 512 bytes they are copied for that. A
    /// [large](super::EndpointBuilder::eager_limit) one leaves when the peer receives it.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let header = device.pool().copy_from_slice(b"head ").await?;
    /// let body = device.pool().copy_from_slice(b"body").await?;
    /// client.send(to_server, 7, (header, body)).await?;
    /// assert_eq!(*server.recv(7).await?, b"head body");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// With the buffers, and nothing sent: `PeerLost` or `Disconnected` if the peer is gone, or has
    /// restarted with earlier messages under way; `ForeignBuffer`; `TooLarge`; `InvalidInput` for an
    /// invalid handle; `Closed`, or what stopped the endpoint.
    ///
    /// # Cancel safety
    /// If it is cancelled, nothing is sent and the buffers are freed.
    #[inline]
    pub async fn send<B: Gather>(&self, peer: Peer, tag: u64, buffers: B) -> Result<(), Failed<B>> {
        let mut slot = Some(buffers);
        self.until_sent(|shell, io| shell.send(io, (peer, tag), &mut slot)).await
    }

    /// [Sends](Self::send) a copy of `bytes`. It never waits for the pool.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send_copy(to_server, 7, b"hello").await?;
    /// assert_eq!(*server.recv(7).await?, b"hello");
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`send`](Self::send); `OutOfResources` if the system has no memory for the copy.
    ///
    /// # Cancel safety
    /// If it is cancelled, nothing is sent.
    #[inline]
    pub async fn send_copy(&self, peer: Peer, tag: u64, bytes: &[u8]) -> Result<()> {
        check_len(bytes.len())?;
        let mut buffer = self.device().pool().allocator.take_for_copy(bytes.len())?;
        buffer.extend_from_slice(bytes);
        Ok(self.send(peer, tag, buffer).await?)
    }

    /// [Sends](Self::send) each of `batch` as a message, in order, and leaves it empty. It takes the
    /// lock once, unless it has to wait for room.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// let mut batch = Vec::new();
    /// device.pool().alloc_batch(8, 100, &mut batch).await?;
    /// batch.iter_mut().for_each(|buffer| buffer.extend_from_slice(b"tick"));
    /// client.send_batch(to_server, 7, &mut batch).await?;
    /// assert!(batch.is_empty());
    /// client.flush(to_server).await?;
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`send`](Self::send). The message that failed and those after it stay in `batch`.
    ///
    /// # Cancel safety
    /// The messages that are still in `batch` are not sent, and the others are.
    #[inline]
    pub async fn send_batch<B: Gather>(
        &self,
        peer: Peer,
        tag: u64,
        batch: &mut Vec<B>,
    ) -> Result<()> {
        self.until_sent(|shell, io| shell.send_batch(io, (peer, tag), batch)).await?;
        self.device().pool().free_batch(batch);
        Ok(())
    }

    /// Waits until the peer's endpoint has every message that was queued for it so far. A large
    /// one must have met its receive for that.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// client.send(to_server, 7, ()).await?;
    /// client.flush(to_server).await?;
    /// assert_eq!(server.counters().messages_received, 1);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If the peer may lack some: `PeerLost` if it is silent or has restarted, `Disconnected` if it
    /// has closed, or what stopped the endpoint. Those that it has are the earliest.
    ///
    /// # Cancel safety
    /// Cancelling changes nothing.
    pub async fn flush(&self, peer: Peer) -> Result<()> {
        let mut point = None;
        self.until(|shell, io| shell.flush(io, peer, &mut point).transpose()).await
    }

    /// The time that a packet takes to the peer's endpoint and back. It overtakes queued messages,
    /// and the peer's program takes no part. Losses and the greeting are not counted.
    ///
    /// ```
    #[doc = include_str!("example.txt")]
    /// println!("{:?}", client.ping(to_server).await?);
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// `PeerLost` after the [time-out](super::EndpointBuilder::peer_timeout), or if it restarts;
    /// `Disconnected`; `InvalidInput` for an invalid handle; `Closed`, or what stopped the endpoint.
    ///
    /// # Cancel safety
    /// The peer is probed until it answers or is lost, whether or not this is cancelled.
    pub async fn ping(&self, peer: Peer) -> Result<Duration> {
        let before = self.with(|shell, _| shell.start_ping(peer))?;
        self.until(|shell, io| shell.ping_outcome(io, peer, &before).transpose()).await
    }
}
