//! A UDP socket's input. One read may bring many datagrams of one sender (generic receive offload).

use crate::fabric::tcp::{length_or_errno, set_option};
use crate::{
    address::Gid,
    fabric::net::{
        message::{Control, header_of},
        sockets::SocketId,
    },
};
use rustix::net::{SocketAddrAny, addr::SocketAddrStorage, sockopt};
use std::{
    mem::MaybeUninit,
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsRawFd, BorrowedFd},
};

const LARGEST_READ: usize = 64 << 10;
/// A wish, which `net.core.rmem_max` caps.
const SOCKET_BUFFER: usize = 4 << 20;

pub(super) struct Inbox {
    pub socket: SocketId,
    /// The queue pair that it feeds.
    pub queue: usize,
    /// The address that it hears, and what a header must name: a number, or a group's tag.
    pub gid: Gid,
    pub destination: u32,
    /// How many reads the next turn may make: more while they all find something.
    pub burst: usize,
    /// The last read, of which the first `taken` bytes are dealt with.
    bytes: Vec<u8>,
    taken: usize,
    segment: usize,
    pub sender: SocketAddr,
}

impl Inbox {
    pub fn tune(socket: BorrowedFd<'_>) {
        // Datagrams arrive without either.
        let _ = sockopt::set_socket_recv_buffer_size(socket, SOCKET_BUFFER);
        let _ = set_option(socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    }

    pub fn new(socket: SocketId, queue: usize, gid: Gid, destination: u32) -> Self {
        let (bytes, sender) = (Vec::new(), (Ipv4Addr::UNSPECIFIED, 0).into());
        Self { socket, queue, gid, destination, burst: 1, bytes, taken: 0, segment: 0, sender }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.taken == self.bytes.len()
    }

    /// The next datagram of the last read, which [`Self::pop`] then passes.
    #[inline]
    pub fn front(&self) -> &[u8] {
        let rest = &self.bytes[self.taken..];
        &rest[..rest.len().min(self.segment)]
    }

    #[inline]
    pub fn pop(&mut self) {
        self.taken += self.front().len();
    }

    /// Replaces what it holds with the socket's next read. False if there is none.
    pub fn refill(&mut self, socket: BorrowedFd<'_>) -> bool {
        self.bytes.clear();
        self.bytes.reserve(LARGEST_READ);
        self.taken = 0;
        let part =
            [libc::iovec { iov_base: self.bytes.as_mut_ptr().cast(), iov_len: LARGEST_READ }];
        let (mut name, mut control) =
            (MaybeUninit::<SocketAddrStorage>::zeroed(), Control::<i32>::empty());
        let mut header = header_of(&part);
        header.msg_name = name.as_mut_ptr().cast();
        header.msg_namelen = size_of_val(&name) as _;
        header.msg_control = (&raw mut control).cast();
        header.msg_controllen = size_of_val(&control) as _;
        // SAFETY: the header's pointers are to live buffers of the lengths that it gives.
        let result = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, 0) };
        let Ok(len) = length_or_errno(result) else { return false };
        // SAFETY: the kernel wrote an address of that length.
        let sender = unsafe { SocketAddrAny::new(name, header.msg_namelen) };
        if let Ok(sender) = sender.try_into() {
            // SAFETY: the kernel wrote so many bytes.
            unsafe { self.bytes.set_len(len) };
            let merged = control.header.cmsg_type == libc::UDP_GRO && control.value > 0;
            (self.sender, self.segment) =
                (sender, if merged { control.value as usize } else { len });
        }
        true
    }

    /// Drops what has arrived. A flood cannot keep it here.
    pub fn discard(&mut self, socket: BorrowedFd<'_>) {
        const MOST_READS: usize = 1 << 14;
        (0..MOST_READS).all(|_| self.refill(socket));
        self.taken = self.bytes.len();
    }
}
