use crate::{Error, Result};
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

/// The one descriptor that a poller sleeps on: an epoll set of its drivers' and its sockets.
#[derive(Debug)]
pub(crate) struct Selector {
    descriptors: Arc<Descriptors>,
    /// What it adds to each token, to tell the members of a composite device apart.
    member: u64,
}

#[derive(Debug)]
struct Descriptors {
    epoll: OwnedFd,
    /// Edge-triggered, so it is never read.
    bell: OwnedFd,
}

pub(crate) type Interest = epoll::EventFlags;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ready {
    pub token: u64,
    pub flags: Interest,
}

const BELL: u64 = u64::MAX;
/// A driver leaves the eight bits of a token from here on clear.
const MEMBER_SHIFT: u32 = 48;
const BATCH: usize = 64;

impl Ready {
    /// As the driver of `member` knows it, if it is that one's.
    pub fn of_member(self, member: u8) -> Option<Self> {
        let token = self.token ^ u64::from(member) << MEMBER_SHIFT;
        ((token >> MEMBER_SHIFT) as u8 == 0).then_some(Self { token, ..self })
    }
}

impl Selector {
    pub fn new() -> Result<Self> {
        let failed = |cause| Error::os("create a poller's descriptors", cause);
        let descriptors = Arc::new(Descriptors {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?,
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(failed)?,
        });
        let selector = Self { descriptors, member: 0 };
        selector.add(selector.bell(), BELL, Interest::IN | Interest::ET)?;
        Ok(selector)
    }

    /// The same set, for the driver of one member.
    pub fn of_member(&self, member: u8) -> Self {
        Self { descriptors: self.descriptors.clone(), member: u64::from(member) << MEMBER_SHIFT }
    }

    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        epoll::add(self, fd, epoll::EventData::new_u64(token | self.member), interest)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> Result<()> {
        epoll::modify(self, fd, epoll::EventData::new_u64(token | self.member), interest)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    /// Call it before closing `fd`: a forked child's copy would keep it in the set.
    pub fn remove(&self, fd: impl AsFd) {
        // The only failure is a descriptor that is not in the set.
        let _ = epoll::delete(self, fd);
    }

    /// An eventfd through which another process can [ring](ring_bell).
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.descriptors.bell.as_fd()
    }

    /// Makes the selector readable, from any thread, so that the driver is serviced.
    pub fn ring(&self) {
        ring_bell(self.bell());
    }

    /// Replaces `ready` with descriptors that are ready now, and silences the bell. True means that
    /// there may be more than it had room for.
    pub fn collect(&self, ready: &mut Vec<Ready>) -> bool {
        ready.clear();
        let mut space = [MaybeUninit::uninit(); BATCH];
        let Ok((events, _)) = epoll::wait(self, &mut space, Some(&Timespec::default())) else {
            return true;
        };
        let found = |event: epoll::Event| Ready { token: event.data.u64(), flags: event.flags };
        ready.extend(events.iter().copied().map(found).filter(|ready| ready.token != BELL));
        events.len() == BATCH
    }
}

/// Says whether the bell took it.
pub(crate) fn ring_bell(bell: BorrowedFd<'_>) -> bool {
    rustix::io::write(bell, &1u64.to_ne_bytes()).is_ok()
}

impl AsFd for Selector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptors.epoll.as_fd()
    }
}
