//! What `axum::serve` asks of a listener.

use crate::{listener::Listener, peer::Peer, socket::Socket};
use axum::{extract::connect_info::Connected, serve};
use std::{io, net::SocketAddr, time::Duration};

/// axum has no way to hear that accepting has failed, so it is tried again after this time.
const PAUSE: Duration = Duration::from_secs(1);

impl serve::Listener for Listener {
    type Io = Socket;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Socket, SocketAddr) {
        loop {
            match Self::accept(self).await {
                Ok(accepted) => return accepted,
                Err(error) => tracing::error!(%error, "cannot accept connections"),
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Self::local_addr(self)
    }
}

impl Connected<serve::IncomingStream<'_, Listener>> for Peer {
    fn connect_info(stream: serve::IncomingStream<'_, Listener>) -> Self {
        stream.io().peer()
    }
}
