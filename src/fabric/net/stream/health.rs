//! Telling a peer that is cut off from one that only does not poll.
//!
//! The kernel of a live peer answers TCP segments, whatever its process does. `TCP_USER_TIMEOUT`
//! would also give up on a peer whose window stays closed, so the socket is asked directly.

use crate::fabric::{
    QueueSpec,
    tcp::{TcpInfo, set_traffic_class},
};
use rustix::net::{getpeername, getsockname, sockopt};
use std::{
    net::SocketAddr,
    os::fd::{AsRawFd, BorrowedFd},
    time::{Duration, Instant},
};

/// TCP may delay an acknowledgement, and a retransmission, by 200 ms each.
const SHORTEST_ACK_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a link without channels waits for a peer that does not read.
const LINGER: Duration = Duration::from_secs(60);

pub(super) struct Health {
    pub timeout: Duration,
    /// On this host, what has been sent has arrived.
    local: bool,
    pub checked: bool,
    pub ping: bool,
    unanswered_since: Option<Instant>,
    abandoned_at: Option<Instant>,
    /// A channel left with sends that may have completed without having arrived.
    pub owes_delivery: bool,
    /// The bytes that the socket has taken, and how many of them cover every completed send.
    written: u64,
    owed: u64,
}

/// Those that are still to be sent count too.
fn unacknowledged_bytes(socket: BorrowedFd<'_>) -> u32 {
    let mut bytes = 0u32;
    // SAFETY: the kernel writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes
}

impl Health {
    /// Sets up a connected socket. The link works without any option that is refused.
    pub fn tune(socket: BorrowedFd<'_>, spec: &QueueSpec) -> Self {
        let _ = sockopt::set_socket_keepalive(socket, true);
        let _ = sockopt::set_tcp_keepidle(socket, Duration::from_secs(10));
        let _ = sockopt::set_tcp_keepintvl(socket, Duration::from_secs(3));
        let _ = sockopt::set_tcp_keepcnt(socket, 5);
        set_traffic_class(socket, spec.path.traffic_class);
        let ip = |address| SocketAddr::try_from(address).ok().map(|address| address.ip());
        let own = getsockname(socket).ok().and_then(ip);
        let peer = getpeername(socket).ok().flatten().and_then(ip);
        let tries = u32::from(spec.retries.max(1)) + 1;
        Self {
            timeout: spec.ack_timeout.max(SHORTEST_ACK_TIMEOUT).saturating_mul(tries),
            local: own == peer || peer.is_some_and(|ip| ip.to_canonical().is_loopback()),
            checked: false,
            ping: false,
            unanswered_since: None,
            abandoned_at: None,
            owes_delivery: false,
            written: 0,
            owed: 0,
        }
    }

    #[inline]
    pub fn take_ping(&mut self) -> bool {
        std::mem::take(&mut self.ping)
    }

    pub fn abandon(&mut self) {
        self.abandoned_at = Some(Instant::now());
    }

    #[inline]
    pub fn is_abandoned(&self) -> bool {
        self.abandoned_at.is_some()
    }

    /// Whether the peer's kernel has all that was written.
    pub fn has_delivered(&self, socket: BorrowedFd<'_>) -> bool {
        let info = TcpInfo::of(socket);
        info.is_drained() || (self.local && info.unsent_bytes == 0)
    }

    #[inline]
    pub fn note_written(&mut self, len: usize) {
        self.written += len as u64;
    }

    /// A send has completed that the peer has not acknowledged.
    #[inline]
    pub fn owe_all_written(&mut self) {
        self.owed = self.written;
    }

    /// Whether the peer's kernel lacks some of a completed send.
    pub fn is_in_debt(&self, socket: BorrowedFd<'_>) -> bool {
        if self.owed == 0 {
            return false;
        }
        let queued = match self.local {
            true => TcpInfo::of(socket).unsent_bytes,
            false => unacknowledged_bytes(socket),
        };
        u64::from(queued) > self.written - self.owed
    }

    pub fn has_given_up(&mut self, info: &TcpInfo, now: Instant) -> bool {
        let heard = info.silence();
        let since = self.unanswered_since.filter(|&since| now - since <= heard).unwrap_or(now);
        self.unanswered_since = info.is_unanswered().then_some(since);
        self.unanswered_since.is_some_and(|since| now - since >= self.timeout)
            || self.abandoned_at.is_some_and(|since| now - since >= LINGER)
    }
}
