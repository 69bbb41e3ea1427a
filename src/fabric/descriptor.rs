//! Descriptors that a forked child does not inherit.
//!
//! Peers learn that a process has died when the kernel closes its descriptors, which a child's
//! copies would prevent. Linux has no close-on-fork flag, so a fork handler puts an inert descriptor
//! in the place of each. The numbers stay taken, and the child's handles close nothing else.

use rustix::io::Errno;
use rustix_futex_sync::Mutex;
use std::{
    collections::BTreeSet,
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::Once,
};

/// Locked across a fork, so the child finds it whole. No code of the user's runs under it.
static LISTED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// An owned descriptor that is closed on fork.
#[derive(Debug)]
pub(crate) struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    /// Holds off forks while `open` runs, which must not block.
    pub fn open(open: impl FnOnce() -> Result<OwnedFd, Errno>) -> Result<Self, Errno> {
        Self::open_all(|| Ok([open()?])).map(|[only]| only)
    }

    /// As [`Self::open`], for a call that makes several.
    pub fn open_all<const N: usize>(
        open: impl FnOnce() -> Result<[OwnedFd; N], Errno>,
    ) -> Result<[Self; N], Errno> {
        watch_forks();
        let mut listed = LISTED.lock();
        Ok(open()?.map(|fd| {
            listed.insert(fd.as_raw_fd());
            Self(ManuallyDrop::new(fd))
        }))
    }
}

#[cfg(any(test, fuzzing))]
impl Descriptor {
    pub fn into_plain<T: From<OwnedFd>>(self) -> T {
        self.0.try_clone().unwrap().into()
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut listed = LISTED.lock();
        listed.remove(&self.0.as_raw_fd());
        // SAFETY: this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// Has a descriptor that a library owns closed on fork, until this is dropped.
#[cfg(feature = "verbs")]
pub(crate) struct CloseOnFork(RawFd);

#[cfg(feature = "verbs")]
impl CloseOnFork {
    /// # Safety
    /// `fd` is negative, or stays open until the result is dropped.
    pub unsafe fn new(fd: RawFd) -> Self {
        watch_forks();
        if fd >= 0 {
            LISTED.lock().insert(fd);
        }
        Self(fd)
    }
}

#[cfg(feature = "verbs")]
impl Drop for CloseOnFork {
    fn drop(&mut self) {
        LISTED.lock().remove(&self.0);
    }
}

fn watch_forks() {
    extern "C" fn before() {
        std::mem::forget(LISTED.lock());
    }
    extern "C" fn in_parent() {
        // SAFETY: `before` locked it on this thread.
        unsafe { LISTED.force_unlock() };
    }
    extern "C" fn in_child() {
        in_parent();
        replace_all(&LISTED.lock());
    }
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the child's handler allocates nothing, and takes only the lock that it just freed.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}

fn replace_all(listed: &BTreeSet<RawFd>) {
    use rustix::{
        event::{EventfdFlags, eventfd},
        process::{Resource, getrlimit},
    };
    let Some(&first) = listed.first() else { return };
    let open = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
    let is_reusable = || getrlimit(Resource::Nofile).current.is_none_or(|most| most > first as u64);
    let inert = match open() {
        Err(Errno::MFILE) if is_reusable() => {
            // SAFETY: the child has one thread and no other free number, so `open` takes this one.
            unsafe { libc::close(first) };
            open()
        }
        opened => opened,
    };
    let Ok(inert) = inert else { return };
    for &fd in listed {
        // SAFETY: the number stays open for its owner. Onto itself, the call does nothing.
        unsafe { libc::dup3(inert.as_raw_fd(), fd, libc::O_CLOEXEC) };
    }
    if inert.as_raw_fd() == first {
        std::mem::forget(inert);
    }
}
