use super::{
    TcpInfo,
    options::{local_address, set_option, socket_for},
};
use crate::{
    Error, Result,
    copy::RawSlice,
    fabric::{CmAddresses, Descriptor},
};
use rustix::{
    io::Errno,
    net::{
        self, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags,
        SocketType, sockopt,
    },
};
use std::{
    io::{IoSlice, IoSliceMut},
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

/// Linux 6.15 and later. Without it, probes of a closed window grow two minutes apart.
const TCP_RTO_MAX_MS: i32 = 44;

/// A TCP socket that never blocks, and that a forked child does not inherit.
#[derive(Debug)]
pub(crate) struct Socket(pub(in crate::fabric) Descriptor);

impl Socket {
    /// A listening socket, and the address that it got.
    pub fn listen(address: SocketAddr) -> Result<(Self, SocketAddr)> {
        let open = || {
            let socket = Self(socket_for(address.ip(), SocketType::STREAM)?);
            sockopt::set_socket_reuseaddr(&socket, true)?;
            // Those that it accepts inherit these.
            socket.tune();
            net::bind(&socket, &address)?;
            net::listen(&socket, i32::MAX)?;
            let local = local_address(socket.as_fd())?;
            Ok((socket, local))
        };
        open().map_err(|cause: Errno| Error::os(format_args!("listen on {address}"), cause))
    }

    /// Leaves a caller in the kernel until it has sent something, or `patience` has passed.
    pub fn defer_accept(&self, patience: Duration) {
        let seconds = patience.as_secs().clamp(1, 3600) as i32;
        let _ = set_option(self.as_fd(), libc::SOL_TCP, libc::TCP_DEFER_ACCEPT, seconds);
    }

    pub fn accept(&self) -> Result<Self, Errno> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        Descriptor::open(|| net::accept_with(self, flags)).map(Self)
    }

    /// Starts connecting, from `source` if that is given.
    pub fn dial(peer: SocketAddr, source: Option<SocketAddr>) -> Result<Self> {
        let call = || {
            let socket = Self(socket_for(peer.ip(), SocketType::STREAM)?);
            socket.tune();
            if let Some(source) = source {
                // The port is then picked with the peer known, which allows more connections.
                let _ = set_option(socket.as_fd(), libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
                net::bind(&socket, &source)?;
            }
            match net::connect(&socket, &peer) {
                Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
                Err(cause) => Err(cause),
            }
        };
        call().map_err(|cause| Error::os(format_args!("connect to {peer}"), cause))
    }

    /// A socket works without any option that is refused.
    fn tune(&self) {
        let _ = sockopt::set_tcp_nodelay(self, true);
        let _ = set_option(self.as_fd(), libc::SOL_TCP, TCP_RTO_MAX_MS, 1000);
    }

    /// Has the kernel watch it while it is idle, which costs the process nothing, and end it within
    /// `deadline` of losing its peer. Says whether the kernel does.
    pub fn keep_alive_within(&self, deadline: Duration) -> bool {
        keep_alive_for(deadline).is_some_and(|[idle, interval, count]| {
            sockopt::set_tcp_keepidle(self, Duration::from_secs(idle))
                .and(sockopt::set_tcp_keepintvl(self, Duration::from_secs(interval)))
                .and(sockopt::set_tcp_keepcnt(self, count as u32))
                .and(sockopt::set_socket_keepalive(self, true))
                .is_ok()
        })
    }

    pub fn stop_keeping_alive(&self) {
        let _ = sockopt::set_socket_keepalive(self, false);
    }

    /// Sends the acknowledgement that the kernel may be delaying.
    pub fn acknowledge_now(&self) {
        let _ = sockopt::set_tcp_quickack(self, true);
    }

    /// A child that is about to `exec` may hold it open for a while after it is dropped.
    pub fn hang_up(&self) {
        let _ = net::shutdown(self, net::Shutdown::Write);
    }

    pub fn addresses(&self) -> CmAddresses {
        let peer = net::getpeername(self).ok().flatten().and_then(|peer| peer.try_into().ok());
        CmAddresses { local: local_address(self.as_fd()).ok(), peer }
    }

    pub fn info(&self) -> TcpInfo {
        TcpInfo::of(self.as_fd())
    }

    #[inline]
    pub fn send(&self, parts: &[IoSlice<'_>]) -> Result<usize, Errno> {
        match parts {
            // The kernel then has no list to copy.
            [only] => net::send(self, only, SendFlags::NOSIGNAL),
            _ => {
                net::sendmsg(self, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
            }
        }
    }

    /// # Safety
    /// The slices are readable.
    pub unsafe fn send_raw(&self, parts: &[RawSlice]) -> Result<usize, Errno> {
        // SAFETY: an `IoSlice` is an `iovec` too, and only the kernel follows its pointer.
        let parts = unsafe { std::slice::from_raw_parts(parts.as_ptr().cast(), parts.len()) };
        net::sendmsg(self, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
    }

    /// Fills `first`, and then `second`.
    #[inline]
    pub fn recv(&self, first: &mut [u8], second: &mut [u8]) -> Result<usize, Errno> {
        if first.is_empty() {
            return net::recv(self, second, RecvFlags::empty()).map(|(len, _)| len);
        }
        let parts = &mut [IoSliceMut::new(first), IoSliceMut::new(second)];
        let received =
            net::recvmsg(self, parts, &mut RecvAncillaryBuffer::default(), RecvFlags::empty());
        received.map(|received| received.bytes)
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The idle time, interval and count of TCP's keep-alive probes, unless its whole seconds are too
/// coarse to notice a cut within `deadline` and to ride out a quarter of that.
fn keep_alive_for(deadline: Duration) -> Option<[u64; 3]> {
    let seconds = Some(deadline.as_secs()).filter(|&seconds| seconds >= 8)?;
    let interval = (seconds / 10).max(1);
    Some([seconds * 2 / 5, interval, (seconds + 1).div_ceil(4 * interval) + 1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keep_alive_probes_end_within_the_deadline_and_outlast_a_quarter_of_it() {
        for seconds in 8..=3600 {
            let [idle, interval, count] = keep_alive_for(Duration::from_secs(seconds)).unwrap();
            // The kernel's timers may run an eighth late.
            assert!((idle + count * interval) * 9 <= seconds * 8, "{seconds}");
            assert!((count - 1) * interval * 4 > seconds, "{seconds}");
        }
    }
}
