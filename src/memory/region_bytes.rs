use super::registered::Claim;
use std::{
    fmt,
    ops::{Deref, DerefMut, Range},
};

/// Bytes of a [`Region`](super::Region) that nothing changes while this lives.
pub struct RegionBytes {
    pub(super) claim: Claim,
    pub(super) range: Range<usize>,
}

/// Bytes of a [`Region`](super::Region) that nothing else uses while this lives.
pub struct RegionBytesMut(pub(super) RegionBytes);

impl RegionBytes {
    fn start(&self) -> *mut u8 {
        self.claim.memory.at(self.range.start as u64)
    }
}

impl Deref for RegionBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the claim is on these bytes, and keeps every writer out.
        unsafe { std::slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl Deref for RegionBytesMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for RegionBytesMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the claim is for writing these bytes, and keeps all others out.
        unsafe { std::slice::from_raw_parts_mut(self.0.start(), self.0.range.len()) }
    }
}

impl fmt::Debug for RegionBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegionBytes").field(&self.range).finish()
    }
}

impl fmt::Debug for RegionBytesMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegionBytesMut").field(&self.0.range).finish()
    }
}
