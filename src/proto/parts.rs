//! The bytes of a message on their way out.

use crate::buffers::{BufferList, Gather, SharedBuffer};
use bytes::Buf;

pub(crate) type Parts = BufferList<SharedBuffer>;

/// What is left to send of a message. Its parts are kept last first, and none is empty.
#[derive(Clone)]
pub(crate) struct Remainder(Parts);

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

    /// Last first.
    #[inline]
    pub fn parts(&self) -> &[SharedBuffer] {
        &self.0
    }

    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut SharedBuffer> {
        self.0.iter_mut()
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
