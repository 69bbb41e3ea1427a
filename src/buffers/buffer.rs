use super::{SharedBuffer, Span};
use crate::address::LocalKey;
use bytes::{Buf, BufMut, buf::UninitSlice};
use std::{
    fmt, io,
    ops::{Deref, DerefMut},
};

/// Registered bytes with one owner: like a `Vec<u8>` that cannot grow past its capacity.
///
/// A send takes its [`len`](slice::len) bytes. A receive overwrites it from the start, up to its
/// capacity, and sets the length. Dropping it, on any thread, returns it to its pool.
///
/// Fill it as a [`BufMut`] or an [`io::Write`], and parse it as a [`Buf`] or a slice.
///
/// ```
/// # futures::executor::block_on(async {
/// use std::io::Write;
/// let device = verbline::Device::open_default()?;
/// let mut buffer = device.pool().alloc(64).await?;
/// write!(buffer, "key={}", 7)?;
/// let key = buffer.split_to(4);
/// assert_eq!((&key[..], &buffer[..]), (&b"key="[..], &b"7"[..]));
/// # Ok::<(), std::io::Error>(()) }).unwrap();
/// ```
pub struct Buffer(pub(crate) Span);

impl Buffer {
    /// How many bytes it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// The key under which the device knows its memory.
    #[inline]
    pub fn local_key(&self) -> LocalKey {
        self.0.slot().key
    }

    /// Appends `bytes`.
    ///
    /// # Panics
    /// If they do not fit. [`io::Write::write_all`] returns an error instead.
    #[inline]
    #[track_caller]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        crate::copy::copy_slice(bytes, self.grow(bytes.len()));
    }

    /// Sets the length, filling what is new with `value`.
    ///
    /// # Panics
    /// If `len` is above the capacity.
    #[inline]
    #[track_caller]
    pub fn resize(&mut self, len: usize, value: u8) {
        self.truncate(len);
        self.grow(len - self.len()).fill(value);
    }

    /// Shortens it to at most `len` bytes. The capacity stays.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.0.set_len(len.min(self.len()));
    }

    /// Empties it. The capacity stays.
    #[inline]
    pub fn clear(&mut self) {
        self.0.set_len(0);
    }

    /// Takes off the first `at` bytes of the capacity as a buffer of their own, with no copy.
    /// The memory returns to the pool when all its parts are dropped.
    ///
    /// # Panics
    /// If `at` is above the capacity.
    #[inline]
    #[track_caller]
    #[must_use = "use `Buf::advance` to drop the front"]
    pub fn split_to(&mut self, at: usize) -> Self {
        Self(self.0.split_to(at))
    }

    /// Takes off all after the first `at` bytes of the capacity, with no copy.
    ///
    /// # Panics
    /// If `at` is above the capacity.
    #[inline]
    #[track_caller]
    #[must_use = "use `truncate` to drop the end"]
    pub fn split_off(&mut self, at: usize) -> Self {
        let front = self.split_to(at);
        std::mem::replace(self, front)
    }

    /// Undoes a split.
    ///
    /// # Errors
    /// Gives `next` back unless this buffer is full and `next` was split from its end.
    pub fn try_unsplit(&mut self, next: Self) -> Result<(), Self> {
        self.0.join(next.0).map_err(Self)
    }

    /// Makes it read-only and cheap to clone, so that one payload can go to many peers.
    #[inline]
    #[must_use]
    pub fn freeze(self) -> SharedBuffer {
        SharedBuffer(self.0)
    }

    /// Takes `count` buffers of `len` bytes off the front, at the price of one split.
    ///
    /// # Panics
    /// If it holds fewer bytes.
    #[inline]
    pub(crate) fn split_run(
        &mut self,
        len: usize,
        count: u16,
    ) -> impl Iterator<Item = Self> + use<> {
        self.0.split_run(len, count).map(Self)
    }

    /// Drops all after the first `capacity` bytes.
    #[inline]
    pub(crate) fn limit(&mut self, capacity: usize) {
        self.0.limit(capacity);
    }

    /// Says that a device wrote the first `len` bytes, up to the capacity.
    #[inline]
    pub(crate) fn set_received(&mut self, len: usize) {
        self.0.set_len(len);
    }

    /// Drops `count` bytes from the front of the capacity, whether or not they are in use.
    #[inline]
    pub(crate) fn skip(&mut self, count: usize) {
        self.0.skip(count);
    }

    #[inline]
    pub(crate) fn span(&self) -> &Span {
        &self.0
    }

    /// Lengthens it by `count` stale bytes, which the caller overwrites.
    #[inline]
    #[track_caller]
    pub(crate) fn grow(&mut self, count: usize) -> &mut [u8] {
        #[cold]
        #[track_caller]
        fn overflow(count: usize, room: usize) -> ! {
            panic!("{count} more bytes do not fit into a buffer with room for {room}")
        }
        let len = self.0.len();
        if len.saturating_add(count) > self.capacity() {
            overflow(count, self.remaining_mut());
        }
        // SAFETY: the bytes are initialised, within the capacity, and this buffer's alone.
        unsafe {
            self.0.set_len_unchecked(len + count);
            std::slice::from_raw_parts_mut(self.0.start().add(len).as_ptr(), count)
        }
    }
}

impl SharedBuffer {
    /// Makes it writable again.
    ///
    /// # Errors
    /// Gives it back while any other part of its allocation is alive, or if it is read-only memory.
    pub fn try_into_mut(self) -> Result<Buffer, Self> {
        if self.0.is_unique() && self.0.slot().writable { Ok(Buffer(self.0)) } else { Err(self) }
    }
}

impl From<Buffer> for SharedBuffer {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        buffer.freeze()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and no other view overlaps a `Buffer`.
        unsafe { std::slice::from_raw_parts_mut(self.0.start().as_ptr(), self.0.len()) }
    }
}

impl AsMut<[u8]> for Buffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

// SAFETY: `chunk_mut` is the capacity after the length, which `advance_mut` adds to the length.
unsafe impl BufMut for Buffer {
    #[inline]
    fn remaining_mut(&self) -> usize {
        self.capacity() - self.len()
    }

    #[inline]
    unsafe fn advance_mut(&mut self, count: usize) {
        self.grow(count);
    }

    #[inline]
    fn chunk_mut(&mut self) -> &mut UninitSlice {
        // SAFETY: the bytes are within the capacity and this buffer's alone.
        unsafe {
            let spare = self.0.start().add(self.len());
            UninitSlice::from_raw_parts_mut(spare.as_ptr(), self.remaining_mut())
        }
    }

    #[inline]
    fn put_slice(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

impl io::Write for Buffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(self.remaining_mut());
        self.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What both kinds of buffer do with their bytes.
macro_rules! readable {
    ($type:ident) => {
        impl AsRef<[u8]> for $type {
            #[inline]
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl Buf for $type {
            #[inline]
            fn remaining(&self) -> usize {
                self.len()
            }

            #[inline]
            fn chunk(&self) -> &[u8] {
                self
            }

            #[inline]
            #[track_caller]
            fn advance(&mut self, count: usize) {
                assert!(count <= self.len(), "{count} is past a buffer of {} bytes", self.len());
                self.0.skip(count);
            }
        }

        impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for $type {
            fn eq(&self, other: &T) -> bool {
                **self == *other.as_ref()
            }
        }

        impl Eq for $type {}

        impl std::hash::Hash for $type {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                (**self).hash(state);
            }
        }

        impl std::borrow::Borrow<[u8]> for $type {
            fn borrow(&self) -> &[u8] {
                self
            }
        }

        /// No copy: the memory returns to its pool when the last `Bytes` is dropped.
        impl From<$type> for bytes::Bytes {
            fn from(buffer: $type) -> Self {
                Self::from_owner(buffer)
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let shown = &self[..self.len().min(32)];
                let (text, len) = (shown.escape_ascii(), self.len());
                let more = if shown.len() < len { "…" } else { "" };
                write!(f, concat!(stringify!($type), "({} bytes: \"{}{}\")"), len, text, more)
            }
        }
    };
}

readable!(Buffer);
readable!(SharedBuffer);
