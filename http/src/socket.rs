use crate::peer::Peer;
use hyper_util::client::legacy::connect::{Connected, Connection as HyperConnection};
use std::{
    io::{self, IoSlice},
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll},
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use verbline::{Connection, connection::ByteStream};

/// A connection in the place of a `TcpStream`.
///
/// `Info` says what tonic's handlers learn of it: with `()` the addresses, as on TCP, and with
/// [`Peer`] that.
#[derive(Debug)]
pub struct Socket<Info = ()> {
    stream: ByteStream,
    info: PhantomData<fn() -> Info>,
}

impl<Info> Socket<Info> {
    pub(crate) fn new(connection: Connection) -> Self {
        Self { stream: connection.into_byte_stream().multiplexed(), info: PhantomData }
    }

    /// The other end, and what carries the connection now.
    pub fn peer(&self) -> Peer {
        Peer::of(self.connection())
    }

    /// The connection, for its counters.
    pub fn connection(&self) -> &Connection {
        self.stream.connection()
    }
}

impl From<Connection> for Socket {
    fn from(connection: Connection) -> Self {
        Self::new(connection)
    }
}

impl<Info> AsyncRead for Socket<Info> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<Info> AsyncWrite for Socket<Info> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl HyperConnection for Socket {
    fn connected(&self) -> Connected {
        Connected::new().extra(self.peer())
    }
}
