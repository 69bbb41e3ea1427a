//! Copies that do without a call for the smallest sizes, where the call is most of the cost.

/// As `ptr::copy_nonoverlapping`.
///
/// # Safety
/// As for that function.
#[inline]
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
