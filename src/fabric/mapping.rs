use crate::{Error, Result, error::ByteSize};
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::{process, thread};
use std::ptr::NonNull;

pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Private zeroed pages that hold nothing else, on 2 MiB pages where the system has them.
pub(crate) struct Mapping {
    map: MmapRaw,
    offset: usize,
}

impl Mapping {
    pub fn new(len: usize) -> Result<Self> {
        let huge = len >= HUGE_PAGE;
        if huge
            && len.is_multiple_of(HUGE_PAGE)
            && let Ok(reserved) = MmapOptions::new().len(len).huge(Some(21)).map_anon()
        {
            return Ok(Self { map: reserved.into(), offset: 0 });
        }
        // Transparent huge pages need an aligned start. The slack is never touched.
        let map: MmapRaw = MmapOptions::new()
            .len(len.saturating_add(if huge { HUGE_PAGE } else { 0 }))
            .map_anon()
            .map_err(|cause| Error::os(format_args!("map {}", ByteSize(len)), cause))?
            .into();
        let offset = if huge { map.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
        if huge {
            // Small pages work too.
            let _ = map.advise_range(Advice::HugePage, offset, len);
        }
        Ok(Self { map, offset })
    }

    pub fn start(&self) -> NonNull<u8> {
        NonNull::new(self.map.as_mut_ptr().wrapping_add(self.offset)).expect("a mapping's address")
    }
}

/// The bytes that this process may lock, unless it has no limit or is exempt.
pub(crate) fn locked_memory_limit() -> Option<usize> {
    // The kernel counts the capability only in the first user namespace, which maps every id.
    let exempt = thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(thread::CapabilitySet::IPC_LOCK))
        && std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.contains("4294967295"));
    let limit = process::getrlimit(process::Resource::Memlock).current.filter(|_| !exempt)?;
    Some(usize::try_from(limit).unwrap_or(usize::MAX))
}
