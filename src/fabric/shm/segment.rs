use super::ring::{HALF_LEN, WORD, Words};
use crate::{Error, ErrorKind, Result, error::ByteSize, fabric::HUGE_PAGE};
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};
use std::{
    os::fd::OwnedFd,
    ptr::NonNull,
    sync::atomic::{self, AtomicU64, Ordering},
};

/// What peers may do to a segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    ReadOnly,
    Writable,
}

/// A mapped memfd whose size is sealed, so that no access to it can fault.
///
/// Another process may write to it at any time: it is reached by atomics and raw copies alone. It
/// has at least `LEAST` bytes, so that an offset which is known to be below that needs no check.
pub(super) struct Segment<const LEAST: usize = 0> {
    start: NonNull<u8>,
    len: usize,
    map: Option<MmapRaw>,
}

/// One end's half of a link.
pub(super) type Half = Segment<HALF_LEN>;

// SAFETY: it hands out only atomics and raw pointers, and any thread may unmap it.
unsafe impl<const LEAST: usize> Send for Segment<LEAST> {}
// SAFETY: as above.
unsafe impl<const LEAST: usize> Sync for Segment<LEAST> {}

impl Segment {
    /// Zeroed memory that this process writes to, and the descriptor that shares it.
    pub fn create(name: &str, len: usize, sharing: Sharing) -> Result<(Self, OwnedFd)> {
        Self::create_with(name, len, sharing, MemfdFlags::empty()).map_err(|cause| {
            Error::os(format_args!("make {} of shared memory", ByteSize(len)), cause)
        })
    }

    /// Likewise, on 2 MiB pages where the system has them.
    pub fn create_arena(len: usize) -> Result<(Self, OwnedFd)> {
        const NAME: &str = "verbline-arena";
        let huge = MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB;
        if len.is_multiple_of(HUGE_PAGE)
            && let Ok(reserved) = Self::create_with(NAME, len, Sharing::Writable, huge)
        {
            return Ok(reserved);
        }
        Self::create(NAME, len, Sharing::Writable)
    }

    fn create_with(
        name: &str,
        len: usize,
        sharing: Sharing,
        flags: MemfdFlags,
    ) -> std::io::Result<(Self, OwnedFd)> {
        let fd = fs::memfd_create(name, flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, len as u64)?;
        let segment = Self::map(&fd, len, Sharing::Writable)?;
        if sharing == Sharing::ReadOnly {
            // Kernels before 5.1 lack this seal. Peers map the segment read-only all the same.
            let _ = fs::fcntl_add_seals(&fd, SealFlags::FUTURE_WRITE);
        }
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((segment, fd))
    }

    /// Maps a peer's segment, which must have `len` bytes for good.
    pub fn open(fd: &OwnedFd, len: usize, sharing: Sharing) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || len == 0 || !fs::fstat(fd).is_ok_and(|file| file.st_size as u64 == len as u64)
        {
            let message = "the peer's shared memory is not sealed at the size that it should have";
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        Self::map(fd, len, sharing).map_err(|cause| Error::os("map a peer's shared memory", cause))
    }

    fn map(fd: &OwnedFd, len: usize, sharing: Sharing) -> std::io::Result<Self> {
        let map = match sharing {
            Sharing::ReadOnly => MmapOptions::new().len(len).map_raw_read_only(fd)?,
            Sharing::Writable => MmapOptions::new().len(len).map_raw(fd)?,
        };
        if len >= HUGE_PAGE {
            // Small pages work too.
            let _ = map.advise(Advice::HugePage);
        }
        let start = NonNull::new(map.as_mut_ptr()).expect("a mapping's address");
        Ok(Self { start, len, map: Some(map) })
    }

    /// The same, with the length that it was made or opened with in its type.
    pub fn sized<const LEN: usize>(self) -> Segment<LEN> {
        assert_eq!(self.len, LEN);
        Segment { start: self.start, len: self.len, map: self.map }
    }
}

impl Half {
    /// Stands for that of a peer which has not answered yet: it reads as empty.
    pub fn blank() -> Self {
        static ZEROS: [AtomicU64; HALF_LEN / WORD] = [const { AtomicU64::new(0) }; HALF_LEN / WORD];
        Self { start: NonNull::from(&ZEROS).cast(), len: HALF_LEN, map: None }
    }
}

impl<const LEAST: usize> Segment<LEAST> {
    /// Takes all the page faults now, if the kernel can do that.
    #[cold]
    pub fn populate(&self) {
        if let Some(map) = &self.map {
            let _ = map.advise(Advice::PopulateWrite);
        }
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The address of `len` bytes at `at`, unless they are not all inside.
    #[inline]
    pub fn span(&self, at: usize, len: usize) -> Option<*mut u8> {
        let end = at.checked_add(len)?;
        (end <= LEAST || end <= self.len).then(|| self.start.as_ptr().wrapping_add(at))
    }

    /// As [`Self::span`], for a range that this process has computed or checked.
    #[inline]
    pub fn bytes(&self, at: usize, len: usize) -> *mut u8 {
        self.span(at, len).expect("a range inside the segment")
    }

    #[inline]
    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned, and mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.bytes(at & !(WORD - 1), WORD).cast()) }
    }
}

impl<const LEAST: usize> Words for Segment<LEAST> {
    #[inline]
    fn load(&self, at: usize, order: Ordering) -> u64 {
        // Only relaxed loads are defined on read-only memory.
        let value = self.word(at).load(Ordering::Relaxed);
        if order != Ordering::Relaxed {
            atomic::fence(order);
        }
        value
    }

    #[inline]
    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).store(value, order);
    }

    #[inline]
    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64 {
        self.word(at).swap(value, order)
    }

    #[inline]
    fn fetch_or(&self, at: usize, value: u64, order: Ordering) {
        self.word(at).fetch_or(value, order);
    }

    #[inline]
    fn fence(order: Ordering) {
        atomic::fence(order);
    }
}
