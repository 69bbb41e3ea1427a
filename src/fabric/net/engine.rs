//! The two ways to write to several sockets: one call each, or one io_uring submission for all.
//!
//! The kernel interrupts a thread's blocking calls to finish a request that the thread left in a
//! ring, and again when a ring that it has used is closed. So a ring takes only sends that complete
//! inside the call, and belongs to its thread, not to a driver.

use super::message::{Message, SEND_FLAGS};
use crate::sync::Process;
use io_uring::{IoUring, opcode, types::Fd};
use rustix::io::Errno;
use std::{cell::RefCell, io};

const ENTRIES: usize = 128;

#[derive(Debug)]
pub(super) enum Engine {
    Uring,
    Plain { reason: String },
}

impl Engine {
    pub fn probe() -> Self {
        if std::env::var_os("VERBLINE_IO_URING").is_some_and(|value| value == "0") {
            return Self::Plain { reason: "VERBLINE_IO_URING=0 turns io_uring off".into() };
        }
        // The bad descriptor is refused after the rights and the flags are checked, and leaves no
        // ring to close.
        let Err(cause) = builder().setup_attach_wq(-1).build(1) else { return Self::Uring };
        let reason = match cause.raw_os_error() {
            Some(libc::ENXIO | libc::EBADF) => return Self::Uring,
            Some(libc::EPERM | libc::EACCES) => {
                "io_uring is forbidden here, by seccomp or kernel.io_uring_disabled".into()
            }
            Some(libc::ENOSYS) => "the kernel or its sandbox has no io_uring".into(),
            Some(libc::EINVAL) => "this kernel's io_uring lacks features of Linux 5.18".into(),
            _ => format!("io_uring failed: {cause}"),
        };
        Self::Plain { reason }
    }

    pub fn description(&self) -> String {
        match self {
            Self::Uring => "TCP and UDP on epoll, with batches sent through io_uring".into(),
            Self::Plain { reason } => format!("TCP and UDP on epoll alone: {reason}"),
        }
    }
}

fn builder() -> io_uring::Builder {
    let mut builder = IoUring::builder();
    builder.setup_submit_all();
    builder
}

/// Writes what each socket takes without waiting, and sets each message's outcome.
///
/// # Safety
/// As for [`Message::send`].
pub(super) unsafe fn send_batch(messages: &mut [Message]) {
    thread_local!(static RING: RefCell<Option<Ring>> = const { RefCell::new(None) });
    for batch in messages.chunks_mut(ENTRIES) {
        let submitted = RING.try_with(|ring| {
            let Ok(mut ring) = ring.try_borrow_mut() else { return 0 };
            // A forked child shares its parent's ring.
            ring.take_if(|ring| !ring.process.is_current());
            // SAFETY: the caller's promise.
            unsafe { ring.get_or_insert_with(Ring::new).send(batch) }
        });
        // SAFETY: the caller's promise.
        batch[submitted.unwrap_or(0)..].iter_mut().for_each(|message| unsafe { message.send() });
    }
}

struct Ring {
    /// `None` if it was refused, as for want of descriptors or locked memory.
    ring: Option<IoUring>,
    /// It holds entries that point to freed messages, and must not be entered again.
    stale: bool,
    process: Process,
}

impl Ring {
    fn new() -> Self {
        let ring = builder().build(ENTRIES as u32);
        let ring = ring.inspect_err(fall_back).ok();
        Self { ring, stale: false, process: Process::current() }
    }

    /// Returns how many of the first messages got their outcome. The others were not tried.
    ///
    /// # Safety
    /// As for [`Message::send`].
    unsafe fn send(&mut self, messages: &mut [Message]) -> usize {
        let Some(ring) = self.ring.as_mut().filter(|_| !self.stale) else { return 0 };
        let mut queued = 0;
        for message in messages.iter_mut() {
            let entry = opcode::SendMsg::new(Fd(message.fd), message.header());
            let entry = entry.flags(SEND_FLAGS as u32).build().user_data(queued as u64);
            // SAFETY: below, the entry either completes or is never submitted.
            if unsafe { ring.submission().push(&entry) }.is_err() {
                break;
            }
            queued += 1;
        }
        while !self.stale && !ring.submission().is_empty() {
            if let Err(cause) = ring.submit()
                && cause.kind() != io::ErrorKind::Interrupted
            {
                fall_back(&cause);
                self.stale = true;
            }
        }
        let submitted = queued - ring.submission().len();
        // With MSG_DONTWAIT, each has completed by the time that the kernel returns.
        let mut left = submitted;
        while left > 0 {
            let Some(entry) = ring.completion().next() else {
                std::thread::yield_now();
                continue;
            };
            let result = entry.result();
            messages[entry.user_data() as usize].outcome =
                usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result));
            left -= 1;
        }
        submitted
    }
}

#[cold]
fn fall_back(cause: &io::Error) {
    crate::log::warn!(%cause, "no io_uring on this thread: each socket gets a call of its own");
}
