//! Rewrites requests for a card with [quirks](super::quirks), so that it keeps the driver's terms.

use super::{
    chain::Refused,
    context::Context,
    flush::{FlushRegion, FlushTarget},
    memory::{Registration, WRITABLE, remote_rights},
    reorder::{Proof, Reorder, Request, Window},
};
use crate::{
    Error, Result,
    address::{LocalKey, RemoteAddress, RemoteKey},
    fabric::{Access, QueueId, ReceiveRequest, Region, SendRequest, Sge, Verb, WorkId},
};
use std::{ptr::NonNull, sync::Arc};

/// The key of an access that moves no byte. Chelsio refuses 0, and keeps 1 for its own handshake.
const BLANK_KEY: u32 = 2;
const BLANK: Sge = Sge { address: 0, len: 0, key: LocalKey::new(BLANK_KEY) };

const EMPTY_READ: SendRequest = SendRequest {
    len: 0,
    segments: 1,
    flags: SendRequest::SIGNALLED,
    immediate: 0,
    verb: Verb::Read { address: RemoteAddress::new(0), key: RemoteKey::new(BLANK_KEY) },
};

/// A READ, which the peer's card answers only when all before it has arrived, and its buffer.
type Probe = (SendRequest, Sge);

pub(super) struct Adapter {
    /// Made for the first queue pair that confirms delivery.
    flush_region: Option<FlushRegion>,
    pub reorder: Reorder,
    context: Arc<Context>,
    /// Scratch space for the chain as the card gets it.
    requests: Vec<SendRequest>,
    sges: Vec<Sge>,
    receives: Vec<ReceiveRequest>,
}

impl Adapter {
    pub fn new(context: &Arc<Context>) -> Self {
        let (reorder, requests, sges, receives) = Default::default();
        Self { flush_region: None, reorder, context: Arc::clone(context), requests, sges, receives }
    }

    pub fn flush_region(&mut self) -> Result<&FlushRegion> {
        let region =
            self.flush_region.take().map_or_else(|| FlushRegion::new(&self.context), Ok)?;
        Ok(self.flush_region.insert(region))
    }

    /// Gives `post` the chain that stands for `requests`. With `confirms`, that ends in a READ, which
    /// is empty unless the peer has named a `target`.
    ///
    /// # Safety
    /// As for `Driver::post_sends`.
    pub unsafe fn post_sends(
        &mut self,
        (queue, first): (QueueId, WorkId),
        (requests, mut sges): (&[SendRequest], &[Sge]),
        (confirms, target): (bool, Option<FlushTarget>),
        post: impl FnOnce(WorkId, &[SendRequest], &[Sge]) -> Result<(), Refused>,
    ) -> Result<Result<(), Refused>> {
        let probe = match target.zip(self.flush_region.as_ref()) {
            Some((target, own)) => {
                (SendRequest { len: 1, verb: target.read(), ..EMPTY_READ }, own.sink())
            }
            None => (EMPTY_READ, BLANK),
        };
        let window = self.reorder.window(queue, first);
        let (start, start_id) = (window.requests.len(), window.next_id());
        self.requests.clear();
        self.sges.clear();
        for (index, &request) in requests.iter().enumerate() {
            let own;
            (own, sges) = sges.split_at(request.segments.into());
            // SAFETY: the caller's promise.
            let rewritten =
                unsafe { rewrite(&self.context, request, own, (confirms, probe), &mut self.sges) };
            let (request, sink) = rewritten.inspect_err(|_| window.requests.truncate(start))?;
            let is_awaited = confirms && !matches!(request.verb, Verb::Read { .. });
            let proof = if is_awaited { Proof::Awaited } else { Proof::Enough };
            window
                .requests
                .push_back(Request { sink, ..Request::new(Some(first.after(index)), proof) });
            self.requests.push(request);
        }
        if window.requests.back().is_some_and(|last| last.proof == Proof::Awaited) {
            window.requests.push_back(Request::new(None, Proof::Enough));
            self.requests.push(probe.0);
            self.sges.push(probe.1);
        }
        // Also for a last request that has none: Chelsio's provider looks at the first in any case.
        self.sges.push(BLANK);
        Ok(post(start_id, &self.requests, &self.sges).inspect_err(|it| cut(window, start, it)))
    }

    pub fn post_receives(
        &mut self,
        queue: QueueId,
        requests: &[ReceiveRequest],
        post: impl FnOnce(&[ReceiveRequest]) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        let Some(first) = requests.first() else { return Ok(()) };
        let window = self.reorder.window(queue, first.id);
        let start = window.requests.len();
        self.receives.clear();
        for &ReceiveRequest { id, sge } in requests {
            self.receives.push(ReceiveRequest { id: window.next_id(), sge });
            window.requests.push_back(Request::new(Some(id), Proof::Enough));
        }
        post(&self.receives).inspect_err(|refused| cut(window, start, refused))
    }

    /// Gives `post` the id and the SGEs with which one receive goes to the card.
    pub fn post_scatter<E>(
        &mut self,
        (queue, id): (QueueId, WorkId),
        sges: &[Sge],
        post: impl FnOnce(WorkId, &[Sge]) -> Result<(), E>,
    ) -> Result<(), E> {
        let window = self.reorder.window(queue, id);
        // siw refuses a receive with no SGE.
        let is_blank = sges.is_empty() && self.context.quirks.inspects_empty_requests;
        post(window.next_id(), if is_blank { &[BLANK] } else { sges })?;
        window.requests.push_back(Request::new(Some(id), Proof::Enough));
        Ok(())
    }
}

/// Forgets the part of the chain from `start` on that the card has refused.
fn cut(window: &mut Window, start: usize, refused: &Refused) {
    let Some(posted) = refused.posted else { return };
    window.requests.truncate(start + posted);
    if let Some(last) = window.requests.back_mut().filter(|last| last.proof == Proof::Awaited) {
        last.proof = Proof::Lost;
    }
}

/// The request that the card gets, whose SGEs are added to `sges`, and its buffer if that is opened.
///
/// # Safety
/// The request's memory stays valid while the registration lives.
unsafe fn rewrite(
    context: &Arc<Context>,
    mut request: SendRequest,
    own: &[Sge],
    (confirms, probe): (bool, Probe),
    sges: &mut Vec<Sge>,
) -> Result<(SendRequest, Option<Registration>)> {
    let quirks = &context.quirks;
    request.flags = request.flags & !quirks.refused_flags | SendRequest::SIGNALLED;
    let is_blank = own.is_empty() && quirks.inspects_empty_requests;
    let is_read = matches!(request.verb, Verb::Read { .. });
    match (&mut request.verb, own) {
        (Verb::Read { .. } | Verb::Write { .. }, _) if is_blank && (is_read || confirms) => {
            sges.push(probe.1);
            let flags = request.flags & SendRequest::FENCE | probe.0.flags;
            return Ok((SendRequest { flags, ..probe.0 }, None));
        }
        (Verb::Write { key, .. }, _) if is_blank && key.get() == 0 => {
            *key = RemoteKey::new(BLANK_KEY);
        }
        (Verb::Read { .. }, &[sge]) if quirks.reads_land_as_writes => {
            // The peer learns this key, so it must open nothing else of the pool.
            let start = NonNull::new(sge.as_ptr()).ok_or_else(Error::foreign_buffer)?;
            let rights = WRITABLE | remote_rights(Access::WRITE);
            // SAFETY: the caller's promise.
            let sink = unsafe { Registration::new(context, start, sge.len as usize, rights) }?;
            sges.push(Sge { key: Region::key(&sink), ..sge });
            return Ok((request, Some(sink)));
        }
        _ => {}
    }
    sges.extend_from_slice(own);
    Ok((request, None))
}
