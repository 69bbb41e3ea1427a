use crate::{
    peer::{Peer, address_of},
    socket::Socket,
};
use futures_core::Stream;
use std::{
    io,
    marker::PhantomData,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
};
use verbline::{Device, HostPort};

/// A listener in the place of a `TcpListener`: for `axum::serve`, and a `Stream` for tonic's
/// `serve_with_incoming`.
///
/// For another device or other settings, make it [from](From) a [`verbline::Listener`].
#[derive(Debug)]
pub struct Listener<Info = ()> {
    listener: verbline::Listener,
    info: PhantomData<fn() -> Info>,
}

impl Listener {
    /// Opens the default device, and listens on `address`.
    ///
    /// # Errors
    /// Those of [`Device::open_default`] and [`Device::listen`], such as `AddrInUse`.
    ///
    /// # Cancel safety
    /// Cancelling leaves nothing open.
    pub async fn bind(address: impl HostPort) -> io::Result<Self> {
        Ok(Device::open_default()?.listen(address).await?.into())
    }

    /// Has tonic put a [`Peer`] among the extensions of each request. It keeps only one value for a
    /// connection, so `Request::remote_addr` then gives `None`.
    pub fn with_peers(self) -> Listener<Peer> {
        Listener { listener: self.listener, info: PhantomData }
    }
}

impl<Info> Listener<Info> {
    /// The next connection, and the address of its peer.
    ///
    /// # Errors
    /// If the device has failed. What one peer does never shows here.
    ///
    /// # Cancel safety
    /// Cancelling loses no connection.
    pub async fn accept(&self) -> io::Result<(Socket<Info>, SocketAddr)> {
        let connection = self.listener.accept().await?;
        let address = address_of(&connection);
        Ok((Socket::new(connection), address))
    }

    /// The address that it listens on.
    ///
    /// # Errors
    /// None. It has the signature of `TcpListener`'s, so that callers need not change.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.listener.local_addr())
    }

    /// Its device, for its counters.
    pub fn device(&self) -> &Device {
        self.listener.device()
    }
}

impl From<verbline::Listener> for Listener {
    fn from(listener: verbline::Listener) -> Self {
        Self { listener, info: PhantomData }
    }
}

impl<Info> Stream for Listener<Info> {
    type Item = io::Result<Socket<Info>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Pin::new(&mut self.listener).poll_next(cx).map_ok(Socket::new).map_err(Into::into)
    }
}
