//! Requests on their way to a send queue: checked, and put into the driver's form.

use super::kept::Keeper;
use crate::{
    Error, ErrorKind,
    address::RemoteAddress,
    buffers::{Buffer, Domain, Gather, Scatter, SharedBuffer, Span},
    error::ByteSize,
    fabric::{SendRequest, Sge, Verb},
};
use std::mem::MaybeUninit;

/// One request of a send queue, which owns all that it names.
///
/// # Safety
/// What `stage` puts on the chain stays valid while the value lives, wherever it is moved, or
/// while what `keep` hands over does. Memory that the device writes has no other owner.
pub(crate) unsafe trait Staged: Sized {
    /// Adds exactly one request to the chain, unless it refuses.
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal>;

    /// Hands over all that it names, as nobody waits for its end.
    fn keep(self, keeper: &mut Keeper<'_>);

    /// Called after it succeeded.
    #[inline]
    fn finish(&mut self) {}
}

// SAFETY: buffers own their bytes wherever they are moved, and a send only reads them.
unsafe impl<B: Gather> Staged for B {
    #[inline]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        chain.gather(self, Verb::Send, 0, 0)
    }

    #[inline]
    fn keep(self, keeper: &mut Keeper<'_>) {
        keeper.buffers(self);
    }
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
    pub copies_inline: bool,
    pub datagrams: bool,
    pub atomics: bool,
}

/// Checked requests that are not posted yet, with their SGEs in one flat list.
#[derive(Debug)]
pub(crate) struct Staging {
    pub(super) requests: Vec<SendRequest>,
    pub(super) sges: Vec<Sge>,
    pub(super) limits: Limits,
}

impl Staging {
    pub(super) fn new(limits: Limits) -> Self {
        // Left to grow they would start with four, and most queues stage one at a time.
        Self { requests: Vec::with_capacity(1), sges: Vec::with_capacity(limits.segments), limits }
    }

    /// Adds the `count` requests that `stage` makes, or none if it refuses.
    #[inline(always)]
    pub(crate) fn add(&mut self, count: usize, stage: impl Stage) -> Result<(), Refusal> {
        self.requests.reserve(count);
        self.sges.reserve(count * self.limits.segments);
        let requests = &mut self.requests.spare_capacity_mut()[..count];
        let (requests, sges) = Chain::fill(requests, &mut self.sges, &self.limits, stage)?;
        let (requests, sges) = (requests.len(), sges.len());
        // SAFETY: so many have been written, at the start of the spare capacity.
        unsafe {
            self.requests.set_len(self.requests.len() + requests);
            self.sges.set_len(self.sges.len() + sges);
        }
        Ok(())
    }

    /// Moves the requests of another with the same limits to its end.
    pub(super) fn append(&mut self, other: &mut Self) {
        self.requests.append(&mut other.requests);
        self.sges.append(&mut other.sges);
    }

    pub(crate) fn len(&self) -> usize {
        self.requests.len()
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
    }
}

/// Puts requests on a chain.
pub(crate) trait Stage: FnOnce(&mut Chain<'_>) -> Result<(), Refusal> {}

impl<F: FnOnce(&mut Chain<'_>) -> Result<(), Refusal>> Stage for F {}

/// The room into which requests are written. It is a local, so its counts stay in registers.
pub(crate) struct Chain<'a> {
    requests: &'a mut [MaybeUninit<SendRequest>],
    sges: &'a mut [MaybeUninit<Sge>],
    request_count: usize,
    sge_count: usize,
    limits: Limits,
}

impl<'a> Chain<'a> {
    /// Has `stage` write to `requests` and to the spare capacity of `sges`, which is enough for as
    /// many requests. Gives what it wrote.
    #[inline(always)]
    pub(super) fn fill(
        requests: &'a mut [MaybeUninit<SendRequest>],
        sges: &'a mut Vec<Sge>,
        limits: &Limits,
        stage: impl Stage,
    ) -> Result<(&'a mut [SendRequest], &'a [Sge]), Refusal> {
        let sges = sges.spare_capacity_mut();
        let mut chain = Self { requests, sges, request_count: 0, sge_count: 0, limits: *limits };
        stage(&mut chain)?;
        let (requests, sges) =
            (&mut chain.requests[..chain.request_count], &chain.sges[..chain.sge_count]);
        // SAFETY: each place below its count has been written.
        Ok(unsafe { (&mut *(&raw mut *requests as *mut _), &*(&raw const *sges as *const _)) })
    }

    #[inline]
    fn push_request(&mut self, request: SendRequest) {
        self.requests[self.request_count].write(request);
        self.request_count += 1;
    }

    /// One that finds no room is of a request with too many, which is then refused.
    #[inline]
    fn push_sge(&mut self, sge: Sge) {
        if let Some(place) = self.sges.get_mut(self.sge_count) {
            place.write(sge);
        }
        self.sge_count += 1;
    }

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
        self.push_request(SendRequest { len, segments, flags: flags | inline, immediate, verb });
        Ok(())
    }

    /// Adds a request that takes the bytes of `head`, which is not empty, and then those of `tail`.
    #[inline]
    pub(crate) fn gather_behind(
        &mut self,
        head: &Buffer,
        tail: &[SharedBuffer],
        verb: Verb,
    ) -> Result<(), Refusal> {
        let (mut len, mut count) = (head.len(), 1);
        self.push_sge(head.span().filled());
        for part in tail {
            let (part_len, sges) = self.add_sges(part, 1, Span::filled)?;
            (len, count) = (len + part_len as usize, count + usize::from(sges));
        }
        if count > 1 && count > self.limits.segments {
            return Err(Refusal::TooManySegments { count, limit: self.limits.segments });
        } else if len > self.limits.len {
            return Err(Refusal::TooLarge { len });
        }
        let flags = if len <= self.limits.inline { SendRequest::INLINE } else { 0 };
        let (len, segments) = (len as u32, count as u8);
        self.push_request(SendRequest { len, segments, flags, immediate: 0, verb });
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
        self.push_request(SendRequest { len: taken, segments, flags, immediate: 0, verb });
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
                self.push_sge(sge);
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
