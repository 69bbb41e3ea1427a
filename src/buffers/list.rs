//! Scatter-gather lists: several buffers that travel as one message.

use super::{Buffer, Domain, SharedBuffer, Span};
use sealed::{Gathered, Scattered};
use smallvec::SmallVec;
use std::ops::{Deref, DerefMut};

/// Buffers to send as one message: a [`Buffer`], a [`SharedBuffer`], a [`BufferList`], a tuple or
/// an array of these, `()` for an empty message, or a message that was received. It is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not registered memory that a send can own",
    note = "take a buffer from the device's `Pool`, or pass a slice to `send_copy`"
)]
pub trait Gather: Gathered {}

/// Buffers to receive one message into, each filled to its capacity before the next: a [`Buffer`],
/// a [`BufferList`] of them, or a tuple or an array of these. It is sealed.
pub trait Scatter: Gather + Scattered {}

impl<T: Gathered> Gather for T {}
impl<T: Scattered> Scatter for T {}

pub(super) mod sealed {
    use super::*;

    pub(crate) trait Gathered: Send + Sized + 'static {
        /// It is one buffer, and `into_each` drops no other.
        const SINGLE: bool = false;

        fn each_span(&self, visit: &mut impl FnMut(&Span));

        fn each_span_mut(&mut self, visit: &mut impl FnMut(&mut Span));

        fn into_each(self, take: &mut impl FnMut(SharedBuffer));

        /// The buffer, if this is a bare one.
        #[inline]
        fn only_span(&self) -> Option<&Span> {
            None
        }

        #[inline]
        fn byte_len(&self) -> usize {
            let mut len = 0;
            self.each_span(&mut |span| len += span.len());
            len
        }

        /// Copies its bytes to `room`, which is as long.
        #[inline]
        fn copy_to(&self, mut room: &mut [u8]) {
            self.each_span(&mut |span| {
                let (here, rest) = std::mem::take(&mut room).split_at_mut(span.len());
                crate::copy::copy_slice(span.bytes(), here);
                room = rest;
            });
        }

        /// Whether all of them are registered with that device.
        #[inline]
        fn is_of(&self, domain: Domain) -> bool {
            let mut all = true;
            self.each_span(&mut |span| all &= span.domain() == domain);
            all
        }

        /// Whether a protocol on that device can send all of them, if need be by copying.
        #[inline]
        fn is_admitted_by(&self, domain: Domain) -> bool {
            let mut all = true;
            self.each_span(&mut |span| all &= domain.admits(span.domain()));
            all
        }
    }

    pub(crate) trait Scattered: Gathered {
        fn each_buffer(&mut self, visit: &mut impl FnMut(&mut Buffer));

        #[inline]
        fn byte_capacity(&self) -> usize {
            let mut capacity = 0;
            self.each_span(&mut |span| capacity += span.capacity());
            capacity
        }

        /// Takes all their memory, and leaves each with no capacity until [`Self::take_back`].
        fn lend(&mut self) -> BufferList {
            let mut list = BufferList::new();
            self.each_buffer(&mut |buffer| list.push(buffer.split_to(buffer.capacity())));
            list
        }

        fn take_back(&mut self, mut lent: BufferList) {
            let mut parts = lent.drain();
            self.each_buffer(&mut |buffer| {
                parts.next().into_iter().for_each(|part| *buffer = part)
            });
        }

        /// Overwrites the buffers with the bytes of `source`, as far as they fit.
        fn copy_from(&mut self, source: &[Buffer]) {
            let mut parts = source.iter().map(|part| &part[..]);
            let mut part: &[u8] = &[];
            self.each_buffer(&mut |buffer| {
                buffer.clear();
                while buffer.len() < buffer.capacity() {
                    if part.is_empty() {
                        let Some(next) = parts.next() else { return };
                        part = next;
                    }
                    let (now, later) =
                        part.split_at(part.len().min(buffer.capacity() - buffer.len()));
                    buffer.extend_from_slice(now);
                    part = later;
                }
            });
        }

        /// Says that a device wrote the first `len` bytes.
        #[inline]
        fn set_filled(&mut self, mut len: usize) {
            self.each_buffer(&mut |buffer| {
                buffer.set_received(len);
                len -= buffer.len();
            });
        }
    }
}

/// A list of buffers whose length is known only at run time. Up to four need no heap allocation.
///
/// ```
/// # futures::executor::block_on(async {
/// # let device = verbline::Device::open_default()?;
/// let mut list = verbline::memory::BufferList::new();
/// for word in ["one", "message"] {
///     list.push(device.pool().copy_from_slice(word.as_bytes()).await?);
/// }
/// assert_eq!((list.len(), list.total_len()), (2, 10));
/// # Ok::<(), verbline::Error>(()) }).unwrap();
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BufferList<B = Buffer>(SmallVec<[B; 4]>);

impl<B> BufferList<B> {
    /// An empty list.
    pub const fn new() -> Self {
        Self(SmallVec::new_const())
    }

    /// Appends a buffer.
    #[inline]
    pub fn push(&mut self, buffer: B) {
        self.0.push(buffer);
    }

    /// Takes off the last buffer.
    #[inline]
    pub fn pop(&mut self) -> Option<B> {
        self.0.pop()
    }

    /// Takes out all buffers, in order.
    pub fn drain(&mut self) -> impl Iterator<Item = B> {
        self.0.drain(..)
    }

    /// The bytes in all buffers together.
    pub fn total_len(&self) -> usize
    where
        B: Gather,
    {
        self.byte_len()
    }
}

impl<B> Default for BufferList<B> {
    fn default() -> Self {
        Self::new()
    }
}

impl<B> Deref for BufferList<B> {
    type Target = [B];

    #[inline]
    fn deref(&self) -> &[B] {
        &self.0
    }
}

impl<B> DerefMut for BufferList<B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [B] {
        &mut self.0
    }
}

impl<B> FromIterator<B> for BufferList<B> {
    fn from_iter<I: IntoIterator<Item = B>>(buffers: I) -> Self {
        Self(buffers.into_iter().collect())
    }
}

impl<B> Extend<B> for BufferList<B> {
    fn extend<I: IntoIterator<Item = B>>(&mut self, buffers: I) {
        self.0.extend(buffers);
    }
}

impl<B> From<Vec<B>> for BufferList<B> {
    fn from(buffers: Vec<B>) -> Self {
        Self(buffers.into())
    }
}

/// The buffers of a [`BufferList`], by value.
#[derive(Clone, Debug)]
pub struct IntoIter<B>(smallvec::IntoIter<[B; 4]>);

impl<B> Iterator for IntoIter<B> {
    type Item = B;

    fn next(&mut self) -> Option<B> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<B> ExactSizeIterator for IntoIter<B> {}

impl<B> IntoIterator for BufferList<B> {
    type Item = B;
    type IntoIter = IntoIter<B>;

    fn into_iter(self) -> IntoIter<B> {
        IntoIter(self.0.into_iter())
    }
}

impl<'a, B> IntoIterator for &'a BufferList<B> {
    type Item = &'a B;
    type IntoIter = std::slice::Iter<'a, B>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, B> IntoIterator for &'a mut BufferList<B> {
    type Item = &'a mut B;
    type IntoIter = std::slice::IterMut<'a, B>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

macro_rules! single {
    ($($type:ty),*) => {$(
        impl Gathered for $type {
            const SINGLE: bool = true;

            #[inline]
            fn each_span(&self, visit: &mut impl FnMut(&Span)) {
                visit(&self.0);
            }

            fn each_span_mut(&mut self, visit: &mut impl FnMut(&mut Span)) {
                visit(&mut self.0);
            }

            #[inline]
            fn only_span(&self) -> Option<&Span> {
                Some(&self.0)
            }

            #[inline]
            fn into_each(self, take: &mut impl FnMut(SharedBuffer)) {
                take(SharedBuffer(self.0));
            }
        }
    )*};
}
single!(Buffer, SharedBuffer);

impl Scattered for Buffer {
    #[inline]
    fn each_buffer(&mut self, visit: &mut impl FnMut(&mut Buffer)) {
        visit(self);
    }
}

macro_rules! sequence {
    ($type:ty $(, const $count:ident)? => $($field:tt)?) => {
        impl<B: Gathered $(, const $count: usize)?> Gathered for $type {
            #[inline]
            fn each_span(&self, visit: &mut impl FnMut(&Span)) {
                self.iter().for_each(|part| part.each_span(visit));
            }

            fn each_span_mut(&mut self, visit: &mut impl FnMut(&mut Span)) {
                self.iter_mut().for_each(|part| part.each_span_mut(visit));
            }

            #[inline]
            fn into_each(self, take: &mut impl FnMut(SharedBuffer)) {
                self$(.$field)?.into_iter().for_each(|part| part.into_each(take));
            }
        }

        impl<B: Scattered $(, const $count: usize)?> Scattered for $type {
            #[inline]
            fn each_buffer(&mut self, visit: &mut impl FnMut(&mut Buffer)) {
                self.iter_mut().for_each(|part| part.each_buffer(visit));
            }
        }
    };
}
sequence!(BufferList<B> => 0);
sequence!([B; N], const N =>);

macro_rules! tuple {
    ($($part:ident $index:tt),*) => {
        impl<$($part: Gathered),*> Gathered for ($($part,)*) {
            #[inline]
            fn each_span(&self, _visit: &mut impl FnMut(&Span)) {
                $(self.$index.each_span(_visit);)*
            }

            fn each_span_mut(&mut self, _visit: &mut impl FnMut(&mut Span)) {
                $(self.$index.each_span_mut(_visit);)*
            }

            #[inline]
            fn into_each(self, _take: &mut impl FnMut(SharedBuffer)) {
                $(self.$index.into_each(_take);)*
            }
        }

        impl<$($part: Scattered),*> Scattered for ($($part,)*) {
            #[inline]
            fn each_buffer(&mut self, _visit: &mut impl FnMut(&mut Buffer)) {
                $(self.$index.each_buffer(_visit);)*
            }
        }
    };
}
tuple!();
tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);
