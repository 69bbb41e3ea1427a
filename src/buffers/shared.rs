use super::Span;
use crate::address::LocalKey;
use std::ops::{Bound, Deref, RangeBounds};

/// Read-only registered bytes that are cheap to clone and to slice. See
/// [`Buffer::freeze`](super::Buffer::freeze).
///
/// ```
/// # futures::executor::block_on(async {
/// let device = verbline::Device::open_default()?;
/// let payload = device.pool().copy_from_slice(b"to everyone").await?.freeze();
/// let tail = payload.slice(3..);
/// assert_eq!(tail, b"everyone");
/// assert_eq!(payload.clone().as_ptr(), payload.as_ptr());
/// # Ok::<(), verbline::Error>(()) }).unwrap();
/// ```
pub struct SharedBuffer(pub(crate) Span);

impl SharedBuffer {
    /// The key under which the device knows its memory.
    #[inline]
    pub fn local_key(&self) -> LocalKey {
        self.0.slot().key
    }

    /// Part of the bytes, with no copy.
    ///
    /// # Panics
    /// If the range is out of bounds.
    #[inline]
    #[track_caller]
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let bounds: (Bound<usize>, Bound<usize>) =
            (range.start_bound().cloned(), range.end_bound().cloned());
        let part = &self.0.bytes()[bounds];
        let mut span = self.0.share();
        span.skip(part.as_ptr().addr() - self.as_ptr().addr());
        span.limit(part.len());
        Self(span)
    }
}

impl Clone for SharedBuffer {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.share())
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}
