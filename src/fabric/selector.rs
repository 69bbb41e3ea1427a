use crate::{Error, Result};
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

/// The one descriptor that a poller sleeps on: a level-triggered epoll set of its driver's.
#[derive(Debug)]
pub(crate) struct Selector {
    epoll: OwnedFd,
    bell: OwnedFd,
}

pub(crate) type Interest = epoll::EventFlags;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ready {
    pub token: u64,
    pub flags: Interest,
}

const BELL: u64 = u64::MAX;

impl Selector {
    pub fn new() -> Result<Self> {
        let failed = |cause| Error::os("create a poller's descriptors", cause);
        let selector = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?,
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(failed)?,
        };
        selector.add(&selector.bell, BELL, Interest::IN)?;
        Ok(selector)
    }

    /// Watches `fd` under any token but `u64::MAX`.
    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        epoll::add(&self.epoll, fd, epoll::EventData::new_u64(token), interest)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        epoll::modify(&self.epoll, fd, epoll::EventData::new_u64(token), interest)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    /// Call it before closing `fd`: a forked child's copy would keep it in the set.
    pub fn remove(&self, fd: impl AsFd) {
        // The only failure is a descriptor that is not in the set.
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Makes the selector readable, from any thread, so that the driver is serviced.
    pub fn ring(&self) {
        // The only failure is a full counter, which is readable already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Replaces `ready` with up to 64 descriptors that are ready now, and silences the bell.
    pub fn collect(&self, ready: &mut Vec<Ready>) {
        self.peek(ready);
        if let Some(bell) = ready.iter().position(|ready| ready.token == BELL) {
            ready.remove(bell);
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
    }

    /// Like [`Self::collect`], but the bell goes on ringing, and is listed under `u64::MAX`.
    pub fn peek(&self, ready: &mut Vec<Ready>) {
        ready.clear();
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
        else {
            // Interrupted: the set stays readable, so nothing is missed.
            return;
        };
        let found = |event: epoll::Event| Ready { token: event.data.u64(), flags: event.flags };
        ready.extend(events.iter().copied().map(found));
    }
}

impl AsFd for Selector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
