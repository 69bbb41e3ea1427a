use std::{
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

const ESTABLISHED: u8 = 1;

/// The start of the kernel's `tcp_info`, as of Linux 4.6.
#[derive(Default)]
#[repr(C)]
pub(crate) struct TcpInfo {
    state: u8,
    _congestion: [u8; 2],
    probes: u8,
    _timers: [u32; 5],
    unacknowledged: u32,
    _losses: [u32; 4],
    data_sent_ms_ago: u32,
    _other_times: [u32; 2],
    acknowledged_ms_ago: u32,
    _counters: [u32; 21],
    pub unsent_bytes: u32,
}

impl TcpInfo {
    /// All zeros for a socket that is not TCP's.
    pub fn of(socket: BorrowedFd<'_>) -> Self {
        let (mut info, mut len) = (Self::default(), size_of::<Self>() as libc::socklen_t);
        let to = (&raw mut info).cast();
        // SAFETY: the kernel writes at most `len` bytes, and any bytes are valid.
        unsafe {
            libc::getsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, to, &mut len)
        };
        info
    }

    pub fn is_established(&self) -> bool {
        self.state == ESTABLISHED
    }

    /// Whether the peer's kernel owes an answer. A live one answers whatever its process does.
    pub fn is_unanswered(&self) -> bool {
        // It may limit its answers to probes, so one missed does not count.
        self.probes >= 2
            || (self.unacknowledged > 0 && self.data_sent_ms_ago <= self.acknowledged_ms_ago)
    }

    /// The time since the peer's kernel last acknowledged anything.
    pub fn silence(&self) -> Duration {
        Duration::from_millis(self.acknowledged_ms_ago.into())
    }

    /// Whether nothing is left to send or to be acknowledged. A reset has that effect too.
    pub fn is_drained(&self) -> bool {
        self.unacknowledged == 0 && self.unsent_bytes == 0
    }
}
