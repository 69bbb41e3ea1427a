//! Messages over a `Connection`, or with a length before each over a stream of bytes.

use crate::runtime::Runtime;
use anyhow::Result;
use futures::{SinkExt, StreamExt};
use std::{net::SocketAddr, ops::Deref, pin::Pin};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::{
    bytes::{Buf, Bytes, BytesMut},
    codec::{FramedRead, FramedWrite, LengthDelimitedCodec},
    compat::{FuturesAsyncReadCompatExt, FuturesAsyncWriteCompatExt},
    either::Either,
};
use verbline::{
    Connection, Device,
    connection::{RecvHalf, SendHalf},
    memory::Buffer,
};

/// Every message begins with this much room, for its length on a bare stream.
pub const PREFIX: usize = 4;

type Reader = Pin<Box<dyn AsyncRead + Send>>;
type Writer = Pin<Box<dyn AsyncWrite + Send>>;

pub enum Sender {
    Connection(SendHalf),
    Framed(FramedWrite<Writer, LengthDelimitedCodec>),
    Bare(Writer),
}

pub enum Receiver {
    Connection(RecvHalf),
    Framed(FramedRead<Reader, LengthDelimitedCodec>),
}

pub type Link = (Sender, Receiver);

/// A message of `size` bytes, its prefix included.
pub fn message(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    bytes[..PREFIX].copy_from_slice(&((size - PREFIX) as u32).to_be_bytes());
    bytes
}

impl Sender {
    /// `Framed` is told whether another message follows at once. The others are told nothing.
    pub async fn send(&mut self, message: &[u8], has_more: bool) -> Result<()> {
        match self {
            Self::Connection(half) => half.send_copy(message).await?,
            Self::Bare(stream) => stream.write_all(message).await?,
            Self::Framed(frames) => {
                frames.feed(Bytes::copy_from_slice(&message[PREFIX..])).await?;
                if !has_more {
                    SinkExt::<Bytes>::flush(frames).await?;
                }
            }
        }
        Ok(())
    }
}

pub struct Received(Either<Buffer, BytesMut>);

impl Deref for Received {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Either::Left(buffer) => buffer,
            Either::Right(bytes) => bytes,
        }
    }
}

impl Receiver {
    pub async fn recv(&mut self) -> Option<Received> {
        Some(Received(match self {
            Self::Connection(half) => Either::Left(half.recv().await.ok()??),
            Self::Framed(frames) => Either::Right(frames.next().await?.ok()?),
        }))
    }

    /// Whether a whole message is known to be waiting.
    pub fn has_more(&self) -> bool {
        let Self::Framed(frames) = self else { return false };
        let mut unread = &frames.read_buffer()[..];
        unread.try_get_u32().is_ok_and(|len| unread.len() >= len as usize)
    }
}

#[derive(Clone)]
pub struct Network {
    /// `None` for the runtime's TCP.
    device: Option<Device>,
    is_bare: bool,
    runtime: Runtime,
}

enum Socket {
    Verbline(verbline::Listener),
    Tokio(tokio::net::TcpListener),
    Smol(smol::net::TcpListener),
}

pub struct Listener {
    network: Network,
    socket: Socket,
    pub address: SocketAddr,
}

impl Network {
    pub fn open(name: &str, is_bare: bool, runtime: Runtime) -> Result<Self> {
        let device = match name {
            "tcp" => None,
            "default" => Some(Device::open_default()?),
            name => Some(Device::open(name)?),
        };
        Ok(Self { device, is_bare, runtime })
    }

    pub async fn listen(self, at: SocketAddr) -> Result<Listener> {
        let socket = match (&self.device, self.runtime) {
            (Some(device), _) => Socket::Verbline(device.listen(at).await?),
            (None, Runtime::Tokio) => Socket::Tokio(tokio::net::TcpListener::bind(at).await?),
            (None, Runtime::Smol) => Socket::Smol(smol::net::TcpListener::bind(at).await?),
        };
        let address = match &socket {
            Socket::Verbline(listener) => listener.local_addr(),
            Socket::Tokio(listener) => listener.local_addr()?,
            Socket::Smol(listener) => listener.local_addr()?,
        };
        Ok(Listener { network: self, socket, address })
    }

    pub async fn connect(&self, to: SocketAddr) -> Result<Link> {
        match (&self.device, self.runtime) {
            (Some(device), _) => Ok(self.over_verbline(device.connect(to).await?)),
            (None, Runtime::Tokio) => self.over_tokio(tokio::net::TcpStream::connect(to).await?),
            (None, Runtime::Smol) => self.over_smol(smol::net::TcpStream::connect(to).await?),
        }
    }

    fn over_verbline(&self, connection: Connection) -> Link {
        if self.is_bare {
            let (reader, writer) = tokio::io::split(connection.into_byte_stream());
            return self.over_stream(Box::pin(reader), Box::pin(writer));
        }
        let (sender, receiver) = connection.split();
        (Sender::Connection(sender), Receiver::Connection(receiver))
    }

    fn over_tokio(&self, stream: tokio::net::TcpStream) -> Result<Link> {
        stream.set_nodelay(true)?;
        let (reader, writer) = stream.into_split();
        Ok(self.over_stream(Box::pin(reader), Box::pin(writer)))
    }

    fn over_smol(&self, stream: smol::net::TcpStream) -> Result<Link> {
        stream.set_nodelay(true)?;
        Ok(self.over_stream(Box::pin(stream.clone().compat()), Box::pin(stream.compat_write())))
    }

    fn over_stream(&self, reader: Reader, writer: Writer) -> Link {
        let mut with_prefix = LengthDelimitedCodec::builder();
        let frames = with_prefix.num_skip(0).length_adjustment(PREFIX as isize).new_read(reader);
        let sender = match self.is_bare {
            true => Sender::Bare(writer),
            false => Sender::Framed(FramedWrite::new(writer, LengthDelimitedCodec::new())),
        };
        (sender, Receiver::Framed(frames))
    }
}

impl Listener {
    pub async fn accept(&self) -> Result<Link> {
        match &self.socket {
            Socket::Verbline(listener) => Ok(self.network.over_verbline(listener.accept().await?)),
            Socket::Tokio(listener) => self.network.over_tokio(listener.accept().await?.0),
            Socket::Smol(listener) => self.network.over_smol(listener.accept().await?.0),
        }
    }
}
