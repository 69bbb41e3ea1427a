use super::worker::{Readable, Sleeper, Worker, reactor_on_worker};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{io, os::fd::BorrowedFd, time::Duration};

/// A thread for this poller alone, which keeps acks, credits and timers going while the program
/// computes, whatever its executor does. It sleeps when there is no work, and ends with the poller.
///
/// ```
/// use verbline::{Device, reactor::ProgressThread};
/// let device = Device::builder().reactor(ProgressThread::new()).open()?;
/// # Ok::<(), verbline::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct ProgressThread {
    worker: Option<Worker>,
}

impl ProgressThread {
    /// The reactor. Its thread starts when the device is opened, and inherits that caller's cores.
    pub fn new() -> Self {
        Self::default()
    }
}

reactor_on_worker!(ProgressThread, Polling);

struct Polling;

impl Sleeper for Polling {
    fn sleep(
        &mut self,
        bell: BorrowedFd<'_>,
        descriptor: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) -> io::Result<Readable> {
        let mut watched = [bell, descriptor.unwrap_or(bell)]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match poll(&mut watched, timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let [bell, other] = watched.map(|fd| !fd.revents().is_empty());
        Ok(Readable { bell, descriptor: other && descriptor.is_some() })
    }
}
