//! Takes the cards' mappings away from a forked child.
//!
//! Providers map their rings and doorbells from the uverbs file, and do not tell where. Each
//! mapping holds that file open, and with it the parent's queue pairs, which would go on
//! acknowledging after the parent's death.

use rustix::{
    fs::{Mode, OFlags, open},
    io::{read, retry_on_intr},
};
use std::{ops::Range, ptr};

const DEVICE: &[u8] = b" /dev/infiniband/uverbs";

/// The fork handler. It allocates nothing and takes no lock.
pub(super) extern "C" fn drop_mappings() {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let Ok(maps) = open(c"/proc/self/maps", flags, Mode::empty()) else { return };
    // The start of a line is enough to tell.
    let (mut chunk, mut line, mut len) = ([0; 1024], [0; 160], 0);
    while let Ok(count @ 1..) = retry_on_intr(|| read(&maps, &mut chunk)) {
        for &byte in &chunk[..count] {
            if byte == b'\n' {
                device_mapping(&line[..std::mem::take(&mut len)]).into_iter().for_each(blank_out);
            } else if let Some(place) = line.get_mut(len) {
                *place = byte;
                len += 1;
            }
        }
    }
}

fn device_mapping(line: &[u8]) -> Option<Range<usize>> {
    line.windows(DEVICE.len()).find(|&text| text == DEVICE)?;
    let (start, end) = str::from_utf8(line).ok()?.split(' ').next()?.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

/// Not unmapped, so that the provider's pointers never come to mean other memory.
fn blank_out(range: Range<usize>) {
    let (start, rights) =
        (ptr::without_provenance_mut(range.start), libc::PROT_READ | libc::PROT_WRITE);
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the range is a ring or a doorbell of the parent's, which the child must not use.
    unsafe { libc::mmap(start, range.len(), rights, flags, -1, 0) };
}
