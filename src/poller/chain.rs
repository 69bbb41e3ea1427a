//! Requests on their way to a send queue: checked, and put into the driver's form.

use crate::{
    Error, ErrorKind,
    address::RemoteAddress,
    error::ByteSize,
    fabric::{SendRequest, Sge, Verb},
    memory::{Domain, Gather, Scatter, Span},
};

use std::mem::MaybeUninit;

/// One request of a send queue, which owns all that it names.
///
/// # Safety
/// What `stage` puts on the chain stays valid while the value lives, wherever it is moved, and
/// memory that the device writes has no other owner.
pub(crate) unsafe trait Staged: Send + Sized + 'static {
    /// Adds exactly one request to the chain, unless it refuses.
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal>;

    /// The buffer, if this is a plain send of just one.
    #[inline]
    fn plain(&self) -> Option<&Span> {
        None
    }

    /// Called after it succeeded.
    #[inline]
    fn finish(&mut self) {}
}

/// Why a request cannot be posted. It is put into words off the steady path.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Refusal {
    ForeignBuffer,
    ForeignHandle,
    TooManySegments { count: usize, limit: usize },
    TooLarge { len: usize },
    OutOfBounds { len: usize, window: u64 },
    TooSmall { capacity: usize, len: u64 },
    Misaligned(RemoteAddress),
    NoAtomics,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub domain: Domain,
    pub segments: usize,
    pub read_segments: usize,
    pub len: usize,
    pub inline: usize,
    pub datagrams: bool,
    pub atomics: bool,
}

impl Limits {
    /// The flags of a plain send of `span`, unless it is empty or would be refused.
    #[inline(always)]
    pub fn plain_flags(&self, span: &Span) -> Option<u8> {
        let last = span.len().wrapping_sub(1);
        if span.domain() != self.domain {
            None
        } else if last < self.inline {
            Some(SendRequest::INLINE)
        } else {
            (last < self.len).then_some(0)
        }
    }

    /// The flags of a plain send of `len` bytes, and the range of lengths that share them.
    #[inline]
    fn plain_class(&self, len: usize) -> (u8, std::ops::RangeInclusive<usize>) {
        if len <= self.inline {
            (SendRequest::INLINE, 1..=self.inline)
        } else {
            (0, self.inline + 1..=self.len)
        }
    }

    /// The flags and SGEs of `batch`, if all are valid plain sends of the class of `len`.
    // On its own it has the registers for a tight loop.
    #[inline(never)]
    pub fn plain_chain<'a, R: Staged>(
        &self,
        len: usize,
        batch: &[R],
        space: &'a mut [MaybeUninit<Sge>],
    ) -> Option<(u8, &'a [Sge])> {
        let (flags, lengths) = self.plain_class(len);
        let (least, spread) = (*lengths.start(), lengths.end().checked_sub(*lengths.start())?);
        let (least, spread) = (u32::try_from(least).ok()?, u32::try_from(spread).ok()?);
        let space = space.get_mut(..batch.len())?;
        let stage = |(request, place): (&R, &mut MaybeUninit<Sge>)| {
            let span = request.plain()?;
            let fits = place.write(span.filled()).len.wrapping_sub(least) <= spread;
            (fits && span.domain() == self.domain).then_some(())
        };
        // Unrolled by hand, since a loop with exits is not.
        let (requests, last_requests) = batch.as_chunks::<4>();
        let (places, last_places) = space.as_chunks_mut::<4>();
        for (requests, places) in requests.iter().zip(places) {
            requests.iter().zip(places).try_for_each(stage)?;
        }
        last_requests.iter().zip(last_places).try_for_each(stage)?;
        // SAFETY: all were written.
        Some((flags, unsafe { std::slice::from_raw_parts(space.as_ptr().cast(), space.len()) }))
    }
}

/// Checked requests that are not posted yet, with their SGEs in one flat list.
#[derive(Debug)]
pub(crate) struct Chain {
    pub(super) requests: Vec<SendRequest>,
    pub(super) sges: Vec<Sge>,
    pub(super) limits: Limits,
}

impl Chain {
    #[inline]
    pub(crate) fn domain(&self) -> Domain {
        self.limits.domain
    }

    #[inline]
    pub(crate) fn has_atomics(&self) -> bool {
        self.limits.atomics
    }

    /// Adds a request that takes the bytes of `buffers`.
    #[inline]
    pub(crate) fn gather(
        &mut self,
        buffers: &impl Gather,
        verb: Verb,
        flags: u8,
        immediate: u32,
    ) -> Result<(), Refusal> {
        let (len, segments) = self.add_sges(buffers, self.limits.segments, Span::filled)?;
        let inline = if len as usize <= self.limits.inline { SendRequest::INLINE } else { 0 };
        self.requests.push(SendRequest { len, segments, flags: flags | inline, immediate, verb });
        Ok(())
    }

    /// Adds a request that fills the first `len` bytes of the capacity of `buffers`.
    #[inline]
    pub(crate) fn scatter(
        &mut self,
        buffers: &impl Scatter,
        len: u64,
        verb: Verb,
        flags: u8,
    ) -> Result<(), Refusal> {
        let mut left = len;
        let limit = self.limits.read_segments;
        let (taken, segments) = self.add_sges(buffers, limit, |span| {
            let len = left.min(span.capacity() as u64);
            left -= len;
            Sge { len: len as u32, ..span.room() }
        })?;
        if left > 0 {
            return Err(Refusal::TooSmall { capacity: taken as usize, len });
        }
        self.requests.push(SendRequest { len: taken, segments, flags, immediate: 0, verb });
        Ok(())
    }

    #[inline]
    fn add_sges(
        &mut self,
        buffers: &impl Gather,
        limit: usize,
        mut part: impl FnMut(&Span) -> Sge,
    ) -> Result<(u32, u8), Refusal> {
        let (mut len, mut count, mut foreign) = (0, 0, false);
        buffers.each_span(&mut |span| {
            foreign |= span.domain() != self.limits.domain;
            let sge = part(span);
            // Some cards read a length of 0 as 2 GiB.
            if sge.len > 0 {
                len += sge.len as usize;
                count += 1;
                self.sges.push(sge);
            }
        });
        if foreign {
            Err(Refusal::ForeignBuffer)
        } else if count > 1 && count > limit {
            Err(Refusal::TooManySegments { count, limit })
        } else if len > self.limits.len {
            Err(Refusal::TooLarge { len })
        } else {
            Ok((len as u32, count as u8))
        }
    }
}

impl Refusal {
    #[cold]
    pub(super) fn to_error(self, limits: &Limits, device: &str) -> Error {
        let (kind, message) = match self {
            Self::ForeignBuffer => return Error::foreign_buffer(),
            Self::NoAtomics => return Error::unsupported(device, "atomics"),
            Self::ForeignHandle => {
                (ErrorKind::InvalidAddress, "the address handle is of another device".into())
            }
            Self::TooManySegments { count, limit } => (
                ErrorKind::TooManySegments,
                format!(
                    "a list of {count} buffers is more than the {limit} that this queue pair \
                     takes. Merge some, or build it with more segments"
                ),
            ),
            Self::TooLarge { len } => {
                let what = if limits.datagrams { "the MTU" } else { "the device's limit" };
                let (len, limit) = (ByteSize(len), ByteSize(limits.len));
                (ErrorKind::TooLarge, format!("a message of {len} is above {what}, {limit}"))
            }
            Self::OutOfBounds { len, window } => (
                ErrorKind::OutOfBounds,
                format!("{len} bytes do not fit into a remote window of {window}"),
            ),
            Self::TooSmall { capacity, len } => (
                ErrorKind::ReceiveTooSmall,
                format!("{len} remote bytes do not fit into buffers with room for {capacity}"),
            ),
            Self::Misaligned(address) => (
                ErrorKind::Misaligned,
                format!("an atomic needs an address that is a multiple of 8, not {address}"),
            ),
        };
        Error::new(kind, message)
    }
}
