use super::worker::{Readable, Sleeper, Worker, reactor_on_worker};
use io_uring::{opcode::PollAdd, types};
use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

/// Like [`ProgressThread`](super::ProgressThread), with the thread waiting in a ring of its own.
/// Opening the device fails where io_uring is forbidden, or older than Linux 5.11.
///
/// A program that has its own ring needs no thread: it opens the device
/// [hosted](crate::DeviceBuilder::hosted), and submits a poll for the poller's descriptor.
#[derive(Debug, Default)]
pub struct IoUring {
    worker: Option<Worker>,
}

impl IoUring {
    /// The reactor. Its ring and thread start when the device is opened.
    pub fn new() -> Self {
        Self::default()
    }
}

reactor_on_worker!(IoUring, Ring::new()?);

const BELL: usize = 0;
const DESCRIPTOR: usize = 1;

struct Ring {
    ring: io_uring::IoUring,
    /// Which of the two has a poll in the ring.
    pending: [bool; 2],
}

impl Ring {
    fn new() -> io::Result<Self> {
        let ring = io_uring::IoUring::new(4)?;
        if !ring.params().is_feature_ext_arg() {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "io_uring needs Linux 5.11"));
        }
        Ok(Self { ring, pending: [false; 2] })
    }

    fn watch(&mut self, which: usize, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        if !std::mem::replace(&mut self.pending[which], true) {
            let poll = PollAdd::new(types::Fd(descriptor.as_raw_fd()), libc::POLLIN as u32);
            // SAFETY: a poll names no memory.
            unsafe { self.ring.submission().push(&poll.build().user_data(which as u64)) }
                .map_err(io::Error::other)?;
        }
        Ok(())
    }
}

impl Sleeper for Ring {
    fn sleep(
        &mut self,
        bell: BorrowedFd<'_>,
        descriptor: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) -> io::Result<Readable> {
        self.watch(BELL, bell)?;
        descriptor.map(|descriptor| self.watch(DESCRIPTOR, descriptor)).transpose()?;
        let timeout = timeout.map(types::Timespec::from);
        let arguments = types::SubmitArgs::new();
        let arguments = timeout.as_ref().map_or(arguments, |timeout| arguments.timespec(timeout));
        match self.ring.submitter().submit_with_args(1, &arguments) {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR)) => {
                return Err(error);
            }
            _ => {}
        }
        let mut readable = [false; 2];
        for completion in self.ring.completion() {
            let which = completion.user_data() as usize;
            (self.pending[which], readable[which]) = (false, true);
            if completion.result() < 0 && completion.result() != -libc::ECANCELED {
                return Err(io::Error::from_raw_os_error(-completion.result()));
            }
        }
        Ok(Readable { bell: readable[BELL], descriptor: readable[DESCRIPTOR] })
    }
}
