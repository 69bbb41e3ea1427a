//! The buffers that multishot receives fill, shared by all of a poller's quiet connections.

use io_uring::{Submitter, types::BufRingEntry};
use memmap2::{MmapOptions, MmapRaw};
use std::{
    io,
    sync::atomic::{AtomicU16, Ordering},
};

pub(super) const GROUP: u16 = 0;
const COUNT: u16 = 128;
const SIZE: usize = 8 << 10;
const RING_LEN: usize = COUNT as usize * size_of::<BufRingEntry>();

pub(super) struct ProvidedBuffers {
    ring: MmapRaw,
    memory: MmapRaw,
    tail: u16,
}

impl ProvidedBuffers {
    /// # Safety
    /// The result is not dropped while a receive on that ring can still pick a buffer.
    pub unsafe fn register(submitter: &Submitter<'_>) -> io::Result<Self> {
        let map = |len| MmapOptions::new().len(len).map_anon().map(MmapRaw::from);
        let mut buffers =
            Self { ring: map(RING_LEN)?, memory: map(usize::from(COUNT) * SIZE)?, tail: 0 };
        (0..COUNT).for_each(|id| buffers.give_back(id));
        let address = buffers.ring.as_ptr() as u64;
        // SAFETY: the ring is page-aligned and has `COUNT` entries; the caller keeps it mapped.
        unsafe { submitter.register_buf_ring_with_flags(address, COUNT, GROUP, 0) }?;
        Ok(buffers)
    }

    fn start_of(&self, id: u16) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(usize::from(id % COUNT) * SIZE)
    }

    /// # Safety
    /// A completion handed over buffer `id`, which has not been given back since.
    pub unsafe fn filled(&self, id: u16, len: usize) -> &[u8] {
        // SAFETY: the range is inside the mapping, and the kernel has finished writing it.
        unsafe { std::slice::from_raw_parts(self.start_of(id), len.min(SIZE)) }
    }

    pub fn give_back(&mut self, id: u16) {
        let entries = self.ring.as_mut_ptr().cast::<BufRingEntry>();
        // SAFETY: the index is inside the ring, and the kernel only ever reads entries.
        let entry = unsafe { &mut *entries.add(usize::from(self.tail % COUNT)) };
        entry.set_addr(self.start_of(id) as u64);
        entry.set_len(SIZE as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned field of the first entry, which only this writes.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }
}
