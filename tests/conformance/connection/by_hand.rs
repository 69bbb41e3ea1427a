//! A peer that is a plain socket and queue pair, and writes its bytes by the wire specification.

use crate::support::*;
use futures::{AsyncReadExt, AsyncWriteExt, try_join};
use smol::net::TcpStream;
use std::net::SocketAddr;
use verbline::{
    Connection, Listener,
    info::FabricKind,
    queue::{ConnectOptions, Message, QueuePair, Rc},
};

pub const CTS: u32 = 0;
pub const MESSAGE: u32 = 1 << 27;
pub const PACK: u32 = 2 << 27;
pub const FRAGMENT: u32 = 3 << 27;
pub const BULK_ADDRESS: u32 = 4 << 27;
pub const FIN: u32 = 5 << 27;
pub const RETURN: u32 = 7 << 27;
pub const RESUME: u32 = 9 << 27;
pub const RTS: u32 = 1 << 31;

/// That of a caller that has only `fabric`, and takes messages of up to 16 MiB.
pub fn hello(fabric: FabricKind) -> Vec<u8> {
    [&b"VLCN\x03\0"[..], &[1 << fabric as u8, 0], &[0, 0, 0, 1], &[7; 16], &[0]].concat()
}

/// A step of the first epoch, with one credit.
pub fn step(kind: u8) -> Vec<u8> {
    [&[kind, 0, 1, 0, 0, 0][..], &[0; 24], &[1, 0, 8, 0], &[0; 4]].concat()
}

pub struct Hand {
    pub socket: TcpStream,
    /// `None` on TCP.
    pub pair: Option<QueuePair<Rc>>,
}

impl Hand {
    /// Says hello. Gives the private data with which to join, and where, unless TCP is to carry it.
    pub async fn greet(
        ends: &Ends,
        at: SocketAddr,
    ) -> Outcome<(TcpStream, Option<(Vec<u8>, SocketAddr)>)> {
        let mut socket = TcpStream::connect(at).await?;
        socket.set_nodelay(true)?;
        socket.write_all(&hello(ends.near.fabric())).await?;
        let mut answer = [0; 29];
        socket.read_exact(&mut answer).await?;
        let mut candidates = vec![0; 20 * usize::from(answer[28])];
        socket.read_exact(&mut candidates).await?;
        let join = candidates.first_chunk().map(|&[_, _, low, high]| {
            let at = SocketAddr::new(at.ip(), u16::from_le_bytes([low, high]));
            // The largest MTU's code, as a plain queue pair takes whatever the route allows.
            ([&b"VLCN\x03\x05"[..], &answer[12..28]].concat(), at)
        });
        Ok((socket, join))
    }

    /// One that `is_deaf` posts no receive after the handshake.
    pub async fn connect(
        ends: &Ends,
        listener: &Listener,
        is_deaf: bool,
    ) -> Outcome<(Self, Connection)> {
        if ends.near.fabric() != FabricKind::Net {
            // It does not write plain frames.
            needs(Feature::ConnectByAddress);
        }
        let dial = async {
            let (socket, join) = Self::greet(ends, listener.local_addr()).await?;
            let mut hand = Self { socket, pair: None };
            if let Some((private_data, at)) = join {
                let pair = ends.near.queue_pair::<Rc>().receive_depth(32);
                let pair = if is_deaf { pair } else { pair.receive_ring(8192) }.build()?;
                pair.connect_to(at, &ConnectOptions::new().private_data(private_data)).await?;
                hand.pair = Some(pair);
            }
            hand.send(ends, &[(RESUME, &step(1))]).await?;
            match (&hand.pair, is_deaf) {
                (Some(pair), true) => {
                    _ = pair.recv_into(ends.near.pool().alloc(8192).await?).await?
                }
                _ => assert_eq!(
                    hand.recv().await.map(|(bits, step)| (bits, step[0])),
                    Some((RESUME, 2))
                ),
            }
            hand.send(ends, &[(RESUME, &step(3))]).await?;
            Outcome::Ok(hand)
        };
        try_join!(dial, async { Ok(listener.accept().await?) })
    }

    /// Stops at the first frame that fails, as the other end may have closed by then.
    pub async fn send(&self, ends: &Ends, frames: &[(u32, &[u8])]) -> Outcome {
        for &(header, payload) in frames {
            let is_sent = match &self.pair {
                Some(pair) => {
                    let payload = ends.near.pool().copy_from_slice(payload).await?;
                    pair.post(Message::new(payload).immediate(header)).await.is_ok()
                }
                None => {
                    let len = payload.len() as u32;
                    let bytes = [&header.to_le_bytes()[..], &len.to_le_bytes(), payload].concat();
                    self.socket.clone().write_all(&bytes).await.is_ok()
                }
            };
            if !is_sent {
                break;
            }
        }
        Ok(())
    }

    /// The next frame's header and payload, or `None` once the other end has closed.
    pub async fn recv(&self) -> Option<(u32, Vec<u8>)> {
        if let Some(pair) = &self.pair {
            let frame = pair.recv().await.ok()?;
            return Some((frame.immediate()?, frame.to_vec()));
        }
        let (mut socket, mut header) = (self.socket.clone(), [0; 8]);
        socket.read_exact(&mut header).await.ok()?;
        let header = u64::from_le_bytes(header);
        let mut payload = vec![0; (header >> 32) as usize];
        socket.read_exact(&mut payload).await.ok()?;
        Some((header as u32, payload))
    }
}
