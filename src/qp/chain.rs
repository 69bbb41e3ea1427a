//! Requests on their way to a send queue: checked, and put into the driver's form.

use super::kept::Keeper;
use crate::{
    Error, ErrorKind,
    address::RemoteAddress,
    buffers::{Domain, Gather, Scatter, Span},
    error::ByteSize,
    fabric::{SendRequest, Sge, Verb},
};
use std::mem::MaybeUninit;

/// One request of a send queue, or a batch of them, which owns all that it names.
///
/// # Safety
/// What `stage` puts on the chain stays valid while the value lives, wherever it is moved, or
/// while what `keep` hands over does. Memory that the device writes has no other owner.
pub(crate) unsafe trait Staged: Sized {
    const IS_BATCH: bool = false;

    #[inline]
    fn count(&self) -> usize {
        1
    }

    /// Adds exactly so many requests to the chain, unless it refuses.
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

    #[inline(always)]
    fn keep(self, keeper: &mut Keeper<'_>) {
        keeper.buffers(self);
    }
}

// SAFETY: as for each of them.
unsafe impl<R: Staged> Staged for Vec<R> {
    const IS_BATCH: bool = true;

    #[inline]
    fn count(&self) -> usize {
        self.len()
    }

    #[inline]
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        self.iter().try_for_each(|request| request.stage(chain))
    }

    fn keep(self, keeper: &mut Keeper<'_>) {
        self.into_iter().for_each(|request| request.keep(keeper));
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
    NoImmediateData,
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
    pub immediate_data: bool,
}

/// Checked requests that are not posted yet, with their SGEs in one flat list.
pub(super) struct Staging {
    requests: Vec<SendRequest>,
    pub sges: Vec<Sge>,
    /// The fronts of the two lists up to here are posted already.
    next_request: usize,
    next_sge: usize,
    pub limits: Limits,
    /// Those of all requests that were ever made of buffers.
    pub bytes: u64,
}

impl Staging {
    pub fn new(limits: Limits) -> Self {
        // Left to grow they would start with four, and most queues stage one at a time.
        let (requests, sges) = (Vec::with_capacity(1), Vec::with_capacity(limits.segments));
        Self { requests, sges, next_request: 0, next_sge: 0, limits, bytes: 0 }
    }

    /// Adds all of the requests, or none.
    #[inline(always)]
    pub fn add(&mut self, staged: &impl Staged) -> Result<(), Refusal> {
        self.requests.reserve(staged.count());
        self.sges.reserve(staged.count() * self.limits.segments);
        let requests = &mut self.requests.spare_capacity_mut()[..staged.count()];
        let (requests, sges) =
            Chain::fill(requests, &mut self.sges, &self.limits, &mut self.bytes, staged)?;
        let (requests, sges) = (requests.len(), sges.len());
        // SAFETY: so many have been written, at the start of the spare capacity.
        unsafe {
            self.requests.set_len(self.requests.len() + requests);
            self.sges.set_len(self.sges.len() + sges);
        }
        Ok(())
    }

    /// The first `count` requests, and the SGEs from theirs on.
    #[inline]
    pub fn front(&mut self, count: usize) -> (&mut [SendRequest], &[Sge]) {
        (&mut self.requests[self.next_request..][..count], &self.sges[self.next_sge..])
    }

    /// Moves past those, once they are posted.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        if self.next_request + count == self.requests.len() {
            return self.clear();
        }
        self.next_sge += self.sges_of(count);
        self.next_request += count;
        if 2 * self.next_request > self.requests.len() {
            self.requests.drain(..std::mem::take(&mut self.next_request));
            self.sges.drain(..std::mem::take(&mut self.next_sge));
        }
    }

    /// Takes out `count` requests that have `ahead` others before them.
    pub fn remove(&mut self, ahead: usize, count: usize) {
        self.sges.drain(
            self.next_sge + self.sges_of(ahead)..self.next_sge + self.sges_of(ahead + count),
        );
        self.requests.drain(self.next_request + ahead..self.next_request + ahead + count);
        self.advance(0);
    }

    /// How many SGEs the first `count` requests have.
    fn sges_of(&self, count: usize) -> usize {
        self.requests[self.next_request..][..count].iter().map(|it| usize::from(it.segments)).sum()
    }

    #[inline]
    pub fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
        (self.next_request, self.next_sge) = (0, 0);
    }
}

/// The room into which requests are written. It is a local, so its counts stay in registers.
pub(crate) struct Chain<'a> {
    requests: &'a mut [MaybeUninit<SendRequest>],
    sges: &'a mut [MaybeUninit<Sge>],
    request_count: usize,
    sge_count: usize,
    bytes: u64,
    /// Of the request that is being written: its bytes, its SGEs, and whether any is of another device.
    open: (usize, usize, bool),
    limits: Limits,
}

impl<'a> Chain<'a> {
    /// Writes `staged` to `requests` and to the spare capacity of `sges`, which is enough for as
    /// many requests. Gives what it wrote, and adds its length to `bytes`.
    #[inline(always)]
    pub(super) fn fill(
        requests: &'a mut [MaybeUninit<SendRequest>],
        sges: &'a mut Vec<Sge>,
        limits: &Limits,
        bytes: &mut u64,
        staged: &impl Staged,
    ) -> Result<(&'a mut [SendRequest], &'a [Sge]), Refusal> {
        let (sges, open, limits) = (sges.spare_capacity_mut(), (0, 0, false), *limits);
        let mut chain =
            Self { requests, sges, request_count: 0, sge_count: 0, bytes: 0, open, limits };
        staged.stage(&mut chain)?;
        *bytes += chain.bytes;
        let (requests, sges) =
            (&mut chain.requests[..chain.request_count], &chain.sges[..chain.sge_count]);
        // SAFETY: each place below its count has been written.
        Ok(unsafe { (&mut *(&raw mut *requests as *mut _), &*(&raw const *sges as *const _)) })
    }

    #[inline]
    pub(crate) fn domain(&self) -> Domain {
        self.limits.domain
    }

    #[inline]
    pub(crate) fn has_atomics(&self) -> bool {
        self.limits.atomics
    }

    /// Has the next [`Self::gather`] take the bytes of `buffers` ahead of its own.
    #[inline]
    pub(crate) fn include(&mut self, buffers: &impl Gather) {
        buffers.each_span(&mut |span| self.add_sge(span, span.filled()));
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
        self.include(buffers);
        let inline = if self.open.0 <= self.limits.inline { SendRequest::INLINE } else { 0 };
        self.add_request(self.limits.segments, verb, flags | inline, immediate)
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
        buffers.each_span(&mut |span| {
            let part = (len - self.open.0 as u64).min(span.capacity() as u64);
            self.add_sge(span, Sge { len: part as u32, ..span.room() });
        });
        let capacity = self.open.0;
        self.add_request(self.limits.read_segments, verb, flags, 0)?;
        if (capacity as u64) < len { Err(Refusal::TooSmall { capacity, len }) } else { Ok(()) }
    }

    /// Adds requests of one SGE each, which the caller has checked. They bear the keys of the queue's
    /// own member of the device.
    #[inline(always)]
    pub(crate) fn add_checked(&mut self, requests: impl ExactSizeIterator<Item = (Verb, Sge)>) {
        let (count, flags) = (requests.len(), SendRequest::MEMBER_KEYS);
        let places = self.requests[self.request_count..][..count].iter_mut();
        let places = places.zip(&mut self.sges[self.sge_count..][..count]);
        let written = places.zip(requests).fold(0, |written, ((request, place), (verb, sge))| {
            request.write(SendRequest { len: sge.len, segments: 1, flags, immediate: 0, verb });
            place.write(sge);
            written + 1
        });
        self.request_count += written;
        self.sge_count += written;
    }

    /// Likewise for a request on a memory window, which has no SGE.
    pub(crate) fn add_window_request(&mut self, verb: Verb) -> Result<(), Refusal> {
        self.add_request(0, verb, SendRequest::MEMBER_KEYS, 0)
    }

    #[inline]
    fn add_sge(&mut self, span: &Span, sge: Sge) {
        let (len, count, is_foreign) = &mut self.open;
        *is_foreign |= span.domain() != self.limits.domain;
        // Some cards read a length of 0 as 2 GiB.
        if sge.len > 0 {
            // One that finds no room is of a request with too many, which is then refused.
            if let Some(place) = self.sges.get_mut(self.sge_count + *count) {
                place.write(sge);
            }
            (*len, *count) = (*len + sge.len as usize, *count + 1);
        }
    }

    #[inline(always)]
    fn add_request(
        &mut self,
        limit: usize,
        verb: Verb,
        flags: u8,
        immediate: u32,
    ) -> Result<(), Refusal> {
        let (len, count, is_foreign) = std::mem::take(&mut self.open);
        if is_foreign {
            return Err(Refusal::ForeignBuffer);
        } else if count > 1 && count > limit {
            return Err(Refusal::TooManySegments { count, limit });
        } else if len > self.limits.len {
            return Err(Refusal::TooLarge { len });
        } else if flags & SendRequest::IMMEDIATE != 0 && !self.limits.immediate_data {
            return Err(Refusal::NoImmediateData);
        }
        self.bytes += len as u64;
        let (len, segments) = (len as u32, count as u8);
        self.requests[self.request_count].write(SendRequest {
            len,
            segments,
            flags,
            immediate,
            verb,
        });
        self.request_count += 1;
        self.sge_count += count;
        Ok(())
    }
}

impl Refusal {
    #[cold]
    pub(super) fn to_error(self, limits: &Limits, device: &str) -> Error {
        let (kind, message) = match self {
            Self::ForeignBuffer => return Error::foreign_buffer(),
            Self::NoAtomics => return Error::unsupported(device, "atomics"),
            Self::NoImmediateData => return Error::unsupported(device, "immediate data"),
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
