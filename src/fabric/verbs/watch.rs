use crate::{
    Result,
    fabric::{Interest, Ready, Selector},
};
use rustix::process::{Pid, getpid};
use std::{
    os::fd::{AsRawFd, BorrowedFd, RawFd},
    sync::Arc,
};

/// The descriptors that wake a driver.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Completions,
    DeviceEvents,
    ConnectionManager,
}

impl Source {
    pub fn is_in(self, ready: &[Ready]) -> bool {
        ready.iter().any(|ready| ready.token == self as u64)
    }
}

/// A descriptor's place in a selector, which it leaves when this is dropped.
pub(super) struct Watch {
    selector: Arc<Selector>,
    fd: RawFd,
    maker: Pid,
}

impl Watch {
    /// # Safety
    /// `fd` stays open until the watch is dropped.
    pub unsafe fn new(
        selector: &Arc<Selector>,
        fd: BorrowedFd<'_>,
        source: Source,
    ) -> Result<Self> {
        selector.add(fd, source as u64, Interest::IN)?;
        Ok(Self { selector: Arc::clone(selector), fd: fd.as_raw_fd(), maker: getpid() })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A forked child shares the set with its parent.
        if self.maker == getpid() {
            // SAFETY: promised to `new`.
            self.selector.remove(unsafe { BorrowedFd::borrow_raw(self.fd) });
        }
    }
}
