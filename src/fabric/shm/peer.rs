use super::{
    control::{Channel, VISITOR_LEN},
    errors::broken_protocol,
    exports::arena_index,
    ring::bell,
    segment::{Segment, Sharing},
    windows::TABLE_LEN,
};
use crate::{
    Result,
    address::{Gid, LocalKey},
    fabric::{Descriptor, selector::ring_bell},
};
use rustix::fs::fstat;
use std::{
    cell::Cell,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

/// Another driver, or this one. All links to it share one socket each way.
pub(super) struct Peer {
    pub gid: Gid,
    pub channel: Option<Arc<Channel>>,
    /// Whether the device's windows are lent to it.
    pub admitted: bool,
    /// The socket that it dialled.
    pub inbound: Option<Descriptor>,
    pub pages: Option<Pages>,
    arenas: Vec<Option<Borrowed>>,
    pub links: usize,
    /// It has hung up or been hung up on, and is kept only until its links have gone.
    pub lost: bool,
    /// The last of its sleeps that this driver has woken it from.
    woken_from: Cell<u64>,
}

/// What comes with a peer's hello.
pub(super) struct Pages {
    bell: Segment,
    pub windows: Segment,
    /// Where this driver shows which of those windows it is inside.
    pub visitor: Segment,
    waker: OwnedFd,
}

impl Pages {
    pub fn open(descriptors: Vec<OwnedFd>) -> Result<Self> {
        let Ok([bell, windows, visitor, waker]) = <[_; 4]>::try_from(descriptors) else {
            return Err(broken_protocol("its hello lacks its shared memory"));
        };
        // A write to a file, a pipe or a socket could block, or raise a signal.
        let is_eventfd = fstat(&waker).is_ok_and(|file| file.st_mode & libc::S_IFMT == 0)
            && rustix::io::ioctl_fionbio(&waker, true).is_ok();
        if !is_eventfd {
            return Err(broken_protocol("its hello lacks an eventfd"));
        }
        Ok(Self {
            bell: Segment::open(&bell, bell::LEN, Sharing::Writable)?,
            windows: Segment::open(&windows, TABLE_LEN, Sharing::ReadOnly)?,
            visitor: Segment::open(&visitor, VISITOR_LEN, Sharing::Writable)?,
            waker,
        })
    }
}

struct Borrowed {
    key: LocalKey,
    /// Where it starts in the peer's process.
    address: u64,
    segment: Segment,
}

/// Why some of a peer's memory cannot be reached.
pub(super) enum Unreachable {
    /// Its arena has not been heard of yet.
    Unknown,
    OutOfBounds,
}

impl Peer {
    pub fn new(gid: Gid) -> Self {
        let (channel, inbound, pages, arenas, woken_from) = Default::default();
        Self {
            gid,
            channel,
            admitted: false,
            inbound,
            pages,
            arenas,
            links: 0,
            lost: false,
            woken_from,
        }
    }

    /// Tells it to look at the link in `slot`, with one system call for each of its sleeps.
    #[cold]
    pub fn ring(&self, slot: u32) {
        if let Some(pages) = &self.pages
            && let sleep = bell::ring(&pages.bell, slot as usize)
            && sleep != bell::AWAKE
            && sleep != self.woken_from.get()
            && ring_bell(pages.waker.as_fd())
        {
            self.woken_from.set(sleep);
        }
    }

    pub fn borrow_arena(&mut self, key: LocalKey, address: u64, segment: Segment) {
        let index = arena_index(key);
        if self.arenas.len() <= index {
            self.arenas.resize_with(index + 1, || None);
        }
        self.arenas[index] = Some(Borrowed { key, address, segment });
    }

    pub fn return_arena(&mut self, key: LocalKey) {
        if let Some(arena) = self.arenas.get_mut(arena_index(key)) {
            arena.take_if(|arena| arena.key == key);
        }
    }

    /// Where `len` bytes at one of the peer's addresses are mapped here.
    #[inline]
    pub fn reach(&self, key: LocalKey, address: u64, len: usize) -> Result<*mut u8, Unreachable> {
        let arena = self.arenas.get(arena_index(key)).and_then(Option::as_ref);
        let arena = arena.filter(|arena| arena.key == key).ok_or(Unreachable::Unknown)?;
        let at = address.checked_sub(arena.address).and_then(|at| usize::try_from(at).ok());
        at.and_then(|at| arena.segment.span(at, len)).ok_or(Unreachable::OutOfBounds)
    }
}
