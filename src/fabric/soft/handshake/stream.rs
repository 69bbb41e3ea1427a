use super::frame::{FRAME_LEN, Frame};
use crate::{
    Error, ErrorKind, Result,
    fabric::{Descriptor, Interest, Selector},
    info::FabricKind,
};
use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags, recv, send},
};
use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

/// A non-blocking socket that the selector watches until its handshake ends.
pub(super) struct HandshakeStream {
    watch: Watch,
    token: u64,
    received: Vec<u8>,
}

struct Watch {
    /// `None` once it is handed on.
    socket: Option<Descriptor>,
    selector: Arc<Selector>,
}

impl HandshakeStream {
    pub fn new(socket: Descriptor, selector: &Arc<Selector>, token: u64) -> Result<Self> {
        selector.add(&socket, token, Interest::IN)?;
        let watch = Watch { socket: Some(socket), selector: selector.clone() };
        Ok(Self { watch, token, received: Vec::new() })
    }

    pub fn wait_for(&self, interest: Interest) {
        // Changing the interest of a descriptor that is in the set takes no memory.
        let _ = self.watch.selector.modify(self, self.token, interest);
    }

    /// Sends a frame, which a fresh socket always has room for. False while it is connecting.
    pub fn send_frame(&self, frame: &Frame, fabric: FabricKind) -> Result<bool> {
        match send(self, &frame.encode(fabric), SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Ok(FRAME_LEN) => Ok(true),
            Ok(_) => Err(Error::os("reach the peer", Errno::NOBUFS)),
            Err(Errno::AGAIN | Errno::INTR) => Ok(false),
            Err(cause) => Err(Error::os("reach the peer", cause)),
        }
    }

    /// The peer's frame, once it is whole. Nothing beyond it is read.
    pub fn recv_frame(&mut self, fabric: FabricKind) -> Result<Option<Frame>> {
        let mut space = [0; FRAME_LEN];
        match recv(&*self, &mut space[self.received.len()..], RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(Error::new(ErrorKind::PeerLost, "the peer hung up unasked")),
            Ok((len, _)) => self.received.extend_from_slice(&space[..len]),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(cause) => return Err(Error::os("reach the peer", cause)),
        }
        Frame::decode(&self.received, fabric).map_err(|fault| {
            Error::new(ErrorKind::Protocol, format!("cannot connect to the peer: {fault}"))
        })
    }

    pub fn into_socket(mut self) -> Descriptor {
        self.watch.selector.remove(&self);
        self.watch.socket.take().expect("a stream has its socket")
    }
}

impl AsFd for HandshakeStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watch.socket.as_ref().expect("a stream has its socket").as_fd()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(socket) = &self.socket {
            self.selector.remove(socket);
        }
    }
}
