//! Sending: requests are staged, and a doorbell posts them.

use super::{QueuePair, State};
use crate::{
    Error, ErrorKind, Failed, Result,
    address::{RemoteAddress, RemoteKey},
    fabric::{Completion, Status, Verb},
    poller::{Io, QueueKind},
    qp::{Chain, Keeper, Refusal, Staged},
};

/// An empty READ, which the peer's card answers once all before it has arrived.
struct EmptyRead;

// SAFETY: it names no memory.
unsafe impl Staged for EmptyRead {
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        let (address, key) = (RemoteAddress::new(0), RemoteKey::new(0));
        chain.scatter(&(), 0, Verb::Read { address, key }, 0)
    }

    fn keep(self, _: &mut Keeper<'_>) {}
}

impl QueuePair {
    /// Posts a request whose success shows that all before it have arrived, if the peer serves READs.
    pub(crate) fn confirm_delivery(&mut self, io: &mut Io) -> bool {
        self.peer.is_some_and(|peer| peer.max_reads > 0) && self.send(io, EmptyRead).is_ok()
    }

    /// Stages all of the requests, or none. A full queue holds them, in order,
    /// until there is room.
    ///
    /// # Safety
    /// The caller holds all that they name until they have succeeded or the queue pair has stopped,
    /// or else passes that to [`Self::abandon`].
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, io: &Io, staged: &impl Staged) -> Result<()> {
        self.check_open()?;
        self.sends.push(staged).map_err(|refusal| self.explain(io, refusal))
    }

    /// Like [`Self::push`] for one request, with the doorbell now. With `may_skip_signal` a small one
    /// may go inline and unsignalled, and this then says that the device has copied it.
    ///
    /// # Safety
    /// As for [`Self::push`].
    #[inline(always)]
    pub(crate) unsafe fn post_one(
        &mut self,
        io: &mut Io,
        may_skip_signal: bool,
        request: &impl Staged,
    ) -> Result<bool> {
        if !(self.is_ready() && self.sends.is_clear()) {
            // SAFETY: the caller's promise is the same.
            return unsafe { self.post_behind_others(io, request) }.map(|()| false);
        }
        // SAFETY: the caller's promise is the same.
        match unsafe { self.sends.post_one(io, (self.id, self.tag), may_skip_signal, request) } {
            Ok(Ok(is_copied)) => return Ok(is_copied),
            Ok(Err(error)) => self.fail(io, error),
            Err(refusal) => return Err(self.explain(io, refusal)),
        }
        Ok(false)
    }

    /// # Safety
    /// As for [`Self::push`].
    #[inline(never)]
    unsafe fn post_behind_others(&mut self, io: &mut Io, request: &impl Staged) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.push(io, request) }.map(|()| self.ring_doorbell(io))
    }

    /// Takes `completion` if it says that the last request has succeeded.
    #[inline]
    pub(crate) fn complete_last_send(&mut self, io: &Io, completion: &Completion) -> bool {
        let end = self.sends.queued();
        let is_it = completion.id == self.tag.work_id(QueueKind::Send, (end - 1) as u32)
            && completion.status == Status::SUCCESS
            && self.is_ready();
        if is_it {
            self.sends.retire(io, end);
        }
        is_it
    }

    /// Takes over requests that end at `end`, for whose outcome nobody waits any more. Those that
    /// still wait for room are withdrawn.
    pub(crate) fn abandon(&mut self, end: u64, staged: impl Staged) {
        let is_withdrawn =
            self.failure().is_none() && self.sends.withdraw(end - staged.count() as u64..end);
        if !is_withdrawn && self.stopped().is_none() {
            self.sends.keep(end, false, staged);
        }
    }

    /// Stages a request for the doorbell that the caller rings. Its buffers are freed at its end.
    #[inline]
    pub(crate) fn stage<R: Staged>(&mut self, io: &mut Io, request: R) -> Result<(), Failed<R>> {
        // SAFETY: it is kept at once.
        if let Err(error) = unsafe { self.push(io, &request) } {
            return Err(Failed::new(error, request));
        }
        self.sends.keep(self.sends.queued(), false, request);
        Ok(())
    }

    /// Like [`Self::stage`], with the doorbell in the next turn at the latest.
    #[inline]
    pub(crate) fn send<R: Staged>(&mut self, io: &mut Io, request: R) -> Result<(), Failed<R>> {
        self.stage(io, request).inspect(|()| self.ring_doorbell_soon(io))
    }

    /// Like [`Self::send`], with the doorbell now. A small request goes inline and unsignalled, and
    /// is freed at once, so its success shows only with that of a later one.
    #[inline(always)]
    pub(crate) fn send_now<R: Staged>(&mut self, io: &mut Io, request: R) -> Result<(), Failed<R>> {
        // A panic in the driver must not free it.
        let request = std::mem::ManuallyDrop::new(request);
        // SAFETY: it is kept below, unless the device is done with it by then.
        let posted = unsafe { self.post_one(io, true, &*request) };
        let request = std::mem::ManuallyDrop::into_inner(request);
        match posted {
            Ok(is_copied) if self.sends.outstanding() > 0 && self.stopped().is_none() => {
                self.sends.keep(self.sends.queued(), is_copied, request);
            }
            Ok(_) => {}
            Err(error) => return Err(Failed::new(error, request)),
        }
        Ok(())
    }

    /// Rings the doorbell for what is staged.
    #[inline]
    pub(crate) fn ring_doorbell(&mut self, io: &mut Io) {
        if self.sends.staged() > 0 {
            self.post(io);
        }
    }

    /// Rings it when a chain is full, or else in the next turn.
    #[inline]
    pub(crate) fn ring_doorbell_soon(&mut self, io: &mut Io) {
        if self.sends.has_full_chain() {
            self.post(io);
        } else if !std::mem::replace(&mut self.deferred, true) {
            io.resume_soon(self.tag);
        }
    }

    #[inline(never)]
    fn post(&mut self, io: &mut Io) {
        if self.is_ready()
            // SAFETY: the terms of `push`.
            && let Err(error) = unsafe { self.sends.post(io, (self.id, self.tag)) }
        {
            self.fail(io, error);
        }
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        let is_open = matches!(self.state, State::Ready | State::Connecting);
        if is_open { Ok(()) } else { Err(self.not_ready()) }
    }

    #[cold]
    fn not_ready(&self) -> Error {
        let message = "the queue pair is not connected: call `connect` first";
        self.failure().cloned().unwrap_or_else(|| Error::new(ErrorKind::NotConnected, message))
    }

    #[cold]
    pub(crate) fn explain(&self, io: &Io, refusal: Refusal) -> Error {
        refusal.to_error(self.sends.limits(), io.device_name())
    }
}
