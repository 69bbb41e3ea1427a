//! The two ways to learn which of many sockets have input, and to write to several at once.
//!
//! Neither leaves the kernel holding posted memory when a call returns. So a queue pair can be
//! stopped, or a window revoked, without waiting for a cancellation.

mod buffers;
mod epoll;
mod uring;

use super::{message::Message, sockets::SocketId};
use crate::{Result, fabric::Selector};
use rustix::io::Errno;
use std::{io, os::fd::BorrowedFd};

/// What a watch may deliver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery {
    /// Only [`Notice::Readable`], so that the reader chooses where the bytes land.
    Readiness,
    /// The bytes themselves, if the engine can.
    Bytes,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct WatchId(usize);

#[derive(Debug)]
pub(super) enum Notice<'a> {
    /// Repeated for as long as there is something to read.
    Readable,
    Bytes(&'a [u8]),
    /// The stream ended, cleanly or not. The watch is still to be forgotten.
    Ended(Option<Errno>),
    /// A watch that was being released has delivered its last bytes, and is gone.
    Released,
}

pub(super) trait Engine: Send {
    /// Watches a socket, which stays open until the watch is gone.
    fn watch(
        &mut self,
        fd: BorrowedFd<'_>,
        socket: SocketId,
        delivery: Delivery,
    ) -> Result<WatchId>;

    /// Ends a watch without losing bytes. Unless this returns true, [`Notice::Released`] follows.
    fn release(&mut self, fd: BorrowedFd<'_>, watch: WatchId) -> bool;

    /// Ends a watch, released or not, with no further notice.
    fn forget(&mut self, fd: BorrowedFd<'_>, watch: WatchId);

    /// Gathers a bounded number of notices. Returns whether more can be gathered at once.
    fn gather(&mut self) -> bool;

    /// The next of the gathered notices.
    fn next(&mut self) -> Option<(SocketId, Notice<'_>)>;

    /// Hands the kernel what was put off. Returns whether notices wait that would wake nobody.
    fn settle(&mut self) -> bool {
        false
    }

    /// Writes what each socket takes without waiting, and sets each message's outcome.
    ///
    /// # Safety
    /// As for [`Message::send`].
    unsafe fn send(&mut self, messages: &mut [Message]) {
        // SAFETY: the caller's promise.
        messages.iter_mut().for_each(|message| unsafe { message.send() });
    }
}

/// Which engine a device uses.
#[derive(Debug)]
pub(super) enum Choice {
    Uring,
    Epoll { reason: String },
}

impl Choice {
    pub fn probe() -> Self {
        if std::env::var_os("VERBLINE_IO_URING").is_some_and(|value| value == "0") {
            return Self::Epoll { reason: "VERBLINE_IO_URING=0 turns io_uring off".into() };
        }
        let Err(cause) = uring::Uring::probe() else { return Self::Uring };
        let reason = match (cause.raw_os_error(), cause.kind()) {
            (Some(libc::EPERM | libc::EACCES), _) => {
                "io_uring is forbidden here, by seccomp or kernel.io_uring_disabled".into()
            }
            (Some(libc::ENOSYS), _) => "the kernel or its sandbox has no io_uring".into(),
            (Some(libc::EINVAL), _) | (_, io::ErrorKind::Unsupported) => {
                "this kernel's io_uring lacks features of Linux 6.0".into()
            }
            _ => format!("io_uring failed: {cause}"),
        };
        Self::Epoll { reason }
    }

    pub fn description(&self) -> String {
        match self {
            Self::Uring => "TCP and UDP through io_uring".into(),
            Self::Epoll { reason } => format!("TCP and UDP through epoll and async-io: {reason}"),
        }
    }

    /// Starts an engine that makes `selector` readable, under `token`, when it has notices.
    pub fn start(&self, selector: &Selector, token: u64) -> Result<Box<dyn Engine>> {
        if let Self::Uring = self {
            match uring::Uring::new() {
                Ok(ring) => return ring.wake_through(selector, token),
                // Rings count against the locked-memory limit, so a later one can be refused.
                Err(cause) => crate::log::warn!(%cause, "no io_uring for this poller: using epoll"),
            }
        }
        Ok(Box::new(epoll::Epoll::new(selector, token)?))
    }
}
