//! Bytes that have arrived.

use crate::buffers::Buffer;

/// They move to the heap when keeping them would starve the pool.
pub enum Stored {
    Pool(Buffer),
    Heap(Vec<u8>),
}

impl Stored {
    #[inline]
    pub fn len(&self) -> usize {
        self.as_ref().len()
    }

    #[inline]
    pub fn advance(&mut self, count: usize) {
        match self {
            Self::Pool(buffer) => buffer.skip(count),
            Self::Heap(bytes) => drop(bytes.drain(..count)),
        }
    }

    #[inline]
    pub fn split_to(&mut self, len: usize) -> Self {
        match self {
            Self::Pool(buffer) => Self::Pool(buffer.split_to(len)),
            Self::Heap(bytes) => Self::Heap(bytes.drain(..len).collect()),
        }
    }

    /// Appends bytes for which it has room.
    pub fn extend(&mut self, more: &[u8]) {
        match self {
            Self::Pool(buffer) => buffer.extend_from_slice(more),
            Self::Heap(bytes) => bytes.extend_from_slice(more),
        }
    }

    #[cold]
    pub fn move_to_heap(&mut self) {
        if let Self::Pool(buffer) = self {
            *self = Self::Heap(buffer.to_vec());
        }
    }
}

impl AsRef<[u8]> for Stored {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Pool(buffer) => buffer,
            Self::Heap(bytes) => bytes,
        }
    }
}
