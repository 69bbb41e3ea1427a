//! The bytes of a message on their way out, and on their way in.

use crate::memory::{Buffer, BufferList, Gather, SharedBuffer};
use bytes::Buf;

pub type Parts = BufferList<SharedBuffer>;

/// What is left to send of a message. Its parts are kept last first, and none is empty.
#[derive(Clone)]
pub struct Remainder(Parts);

impl Remainder {
    #[inline]
    pub fn of(buffers: impl Gather) -> Self {
        let mut parts = Parts::new();
        buffers.into_each(&mut |part| {
            if !part.is_empty() {
                parts.push(part);
            }
        });
        parts.reverse();
        Self(parts)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn part_count(&self) -> usize {
        self.0.len()
    }

    /// Takes up to `len` bytes off the front, in at most `most_parts` parts, with no copy.
    #[inline]
    pub fn take(&mut self, mut len: usize, most_parts: usize) -> Parts {
        let mut front = Parts::new();
        while len > 0
            && front.len() < most_parts
            && let Some(mut part) = self.0.pop()
        {
            if part.len() > len {
                front.push(part.slice(..len));
                part.advance(len);
                self.0.push(part);
                break;
            }
            len -= part.len();
            front.push(part);
        }
        front
    }
}

/// Bytes that have arrived. They move to the heap when keeping them would starve the pool.
pub enum Kept {
    Pool(Buffer),
    Heap(Vec<u8>),
}

impl Kept {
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

impl AsRef<[u8]> for Kept {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Pool(buffer) => buffer,
            Self::Heap(bytes) => bytes,
        }
    }
}
