//! Copies of the smallest sizes, where a call is most of the cost, and of bytes that others may touch.

/// As `ptr::copy_nonoverlapping`, with no call up to 64 bytes.
///
/// # Safety
/// As for that function.
#[inline(always)]
pub(crate) unsafe fn copy_raw(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each stretch lies within the `len` bytes.
    let ends = |size: usize| unsafe {
        to.copy_from_nonoverlapping(from, size);
        to.add(len - size).copy_from_nonoverlapping(from.add(len - size), size);
    };
    match len {
        8..=16 => ends(8),
        17..=32 => ends(16),
        33..=64 => ends(32),
        // SAFETY: the caller's promise.
        _ => unsafe { to.copy_from_nonoverlapping(from, len) },
    }
}

/// As `copy_from_slice`.
#[inline]
pub(crate) fn copy_slice(from: &[u8], to: &mut [u8]) {
    assert!(from.len() == to.len(), "a copy fills its place");
    // SAFETY: both have that length, and a mutable slice overlaps no other.
    unsafe { copy_raw(from.as_ptr(), to.as_mut_ptr(), from.len()) }
}

/// Copies bytes that a card or another process may be writing, or copies over bytes that one may be
/// reading. A race tears them, as it would between two cards.
///
/// # Safety
/// Both stretches are mapped, and no Rust reference forbids the access.
#[inline]
pub(crate) unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    // The compiler cannot see what this calls, and so assumes nothing about the bytes.
    let copy = std::hint::black_box(libc::memmove as unsafe extern "C" fn(_, _, _) -> _);
    // SAFETY: the caller's promise.
    unsafe { copy(to.cast(), from.cast(), len) };
}

/// Bytes to which no reference may be made, as others may be writing them. It is laid out as an `iovec`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct RawSlice {
    /// Its provenance is exposed.
    address: usize,
    len: usize,
}

impl RawSlice {
    #[inline]
    pub fn new(start: *const u8, len: usize) -> Self {
        Self { address: start.expose_provenance(), len }
    }

    pub fn total_len(slices: &[Self]) -> usize {
        slices.iter().map(|slice| slice.len).sum()
    }

    /// Fills `to` with the last bytes of `slices`.
    ///
    /// # Safety
    /// They are readable.
    pub unsafe fn copy_end(slices: &[Self], mut to: &mut [u8]) {
        let mut skipped = Self::total_len(slices) - to.len();
        for slice in slices {
            let skip = skipped.min(slice.len);
            let from = std::ptr::with_exposed_provenance(slice.address + skip);
            let part;
            ((part, to), skipped) = (to.split_at_mut(slice.len - skip), skipped - skip);
            // SAFETY: the caller's promise.
            unsafe { copy_shared(from, part.as_mut_ptr(), part.len()) };
        }
    }
}

/// Asks for the cache line at any address, in order to write it soon.
#[inline(always)]
pub(crate) fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch touches no memory, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Likewise, in order to read it.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: as above.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_of_any_short_length_fills_its_place_and_nothing_else() {
        let source: Vec<u8> = (1..=130).collect();
        for len in 0..=source.len() {
            let mut place = [0; 200];
            super::copy_slice(&source[..len], &mut place[33..][..len]);
            assert_eq!(place[..], [&[0; 33], &source[..len], &vec![0; 167 - len]].concat());
        }
    }
}
