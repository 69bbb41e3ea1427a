//! How a queue pair stops, and is then reset or destroyed.

use super::{QueuePair, State};
use crate::{
    Error, ErrorKind, Result,
    address::Psn,
    fabric::{Completion, Status},
    info::FabricKind,
    poller::{Io, QueueKind},
    qp::ring::Inbox,
};
use std::time::{Duration, Instant};

/// How long a stopped queue pair may take to flush before it is reset by force. Not every card
/// flushes all that it was given, and a removed one flushes nothing.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

impl QueuePair {
    /// Stops it: what is outstanding ends with `cause`, unless it has failed already.
    #[cold]
    pub(crate) fn fail(&mut self, io: &mut Io, cause: Error) {
        self.begin_stopping(io, cause, false);
        self.check_stopped();
    }

    fn begin_stopping(&mut self, io: &mut Io, cause: Error, is_unexplained: bool) {
        if self.failure().is_some() {
            return;
        }
        crate::log::debug!(queue = %self.address.number, %cause, "stopping a queue pair");
        self.sends.drop_staged();
        io.cancel_connect(self.tag);
        let flushes = io.driver.stop_queue(self.id).is_ok()
            && io.with_member(self.id.member(), |io| io.check_device().is_ok());
        let deadline = Instant::now() + if flushes { FLUSH_PATIENCE } else { Duration::ZERO };
        let takes_shared_receives = self.is_shared;
        let awaits_cause = None;
        self.state = State::Stopping {
            cause,
            is_unexplained,
            deadline,
            takes_shared_receives,
            awaits_cause,
        };
        self.close_cm(io);
        io.set_queue_deadline(self.tag, deadline);
        // Its owner hears of this in the next turn, whoever has called.
        io.resume_soon(self.tag);
    }

    fn close_cm(&mut self, io: &mut Io) {
        self.cm.take().into_iter().for_each(|id| io.cm().close(id));
    }

    /// Stops it over a failed completion, and gives the first cause of its failure.
    #[cold]
    pub(super) fn note_failure(
        &mut self,
        io: &mut Io,
        completion: &Completion,
        queue: QueueKind,
    ) -> Error {
        let device = io.allocator.fabric().member(self.id.member()).info();
        let is_iwarp = !device.capabilities.connect_by_address;
        let was_cut =
            is_iwarp && queue == QueueKind::Send && completion.status == Status::LOCAL_OPERATION;
        let flushed = completion.status == Status::FLUSHED || was_cut;
        let reported =
            || completion.status.to_error(queue == QueueKind::Receive, completion.vendor_error);
        // With two completion queues, a flush can be polled before the failure that caused it.
        if let State::Stopping { cause, is_unexplained: unexplained @ true, .. } = &mut self.state
            && !flushed
        {
            (*cause, *unexplained) = (reported(), false);
        }
        if let Some(cause) = self.failure() {
            return cause.clone();
        }
        let is_vague = flushed || completion.status == Status::RETRIES_EXCEEDED;
        let found = flushed.then(|| io.cause_of_flush(self.id, self.cm)).flatten();
        let found = found.or_else(|| is_vague.then(|| self.fallen_port(io, Instant::now()))?);
        let is_in_doubt = is_vague && found.is_none();
        let cause = found.unwrap_or_else(reported);
        // On iWARP the flush can come before the event that tells why.
        let cm = self.cm.take_if(|_| flushed && is_in_doubt && is_iwarp);
        self.begin_stopping(io, cause.clone(), flushed && is_in_doubt);
        if let (Some(_), State::Stopping { awaits_cause, .. }) = (cm, &mut self.state) {
            (self.cm, *awaits_cause) = (cm, Some(0));
        } else if is_in_doubt {
            self.ask_about_port(io);
        }
        cause
    }

    /// Requests can fail before the card announces that their port fell, and asking it may block.
    fn ask_about_port(&mut self, io: &mut Io) {
        let (fabric, member, port) = (io.allocator.fabric().clone(), self.id.member(), self.port);
        let State::Stopping { awaits_cause, .. } = &mut self.state else { return };
        if fabric.member(member).info().fabric == FabricKind::Verbs {
            *awaits_cause = Some(0);
            let (fallen, since) = (io.with_member(member, |io| io.port_down(port)), Instant::now());
            let ask = move || {
                if fabric.member(member).has_fallen(port, since) { Err(fallen) } else { Ok(()) }
            };
            io.connect_later(self.tag, Box::new(ask));
        }
    }

    /// Takes the answer, or a cause that makes it needless.
    pub(super) fn on_cause(&mut self, found: Option<Error>) {
        let State::Stopping { cause, is_unexplained, awaits_cause, .. } = &mut self.state else {
            return;
        };
        if let Some(found) = found {
            (*cause, *is_unexplained) = (found, false);
        }
        for _ in 0..awaits_cause.take().unwrap_or(0) {
            self.lists.complete(Err(cause.clone()));
        }
        self.check_stopped();
    }

    /// As far as the card has told, or was seen to be after `since`.
    pub(crate) fn fallen_port(&self, io: &mut Io, since: Instant) -> Option<Error> {
        let (member, port) = (self.id.member(), self.port);
        let has_fallen = io.allocator.fabric().member(member).has_fallen(port, since);
        has_fallen.then(|| io.with_member(member, |io| io.port_down(port)))
    }

    #[cold]
    pub(super) fn check_stopped(&mut self) {
        if let State::Stopping { takes_shared_receives: false, awaits_cause: None, cause, .. } =
            &self.state
            && self.sends.is_flushed()
            && self.inbox.posted() + self.lists.posted() == 0
        {
            self.release(cause.clone());
        }
    }

    /// Makes the device let go by a reset, or else by destroying the queue pair.
    pub(super) fn force_stop(&mut self, io: &mut Io) {
        self.close_cm(io);
        let State::Stopping { cause, .. } = &self.state else { return };
        io.cancel_connect(self.tag);
        io.discard_events(self.id);
        let in_place =
            io.allocator.fabric().member(self.id.member()).info().capabilities.reset_in_place;
        // A port that is down only keeps it from starting again.
        let was_reset = |error: &Error| in_place && error.kind() == ErrorKind::PortDown;
        if io.driver.reset_queue(self.id, self.address.psn).is_err_and(|error| !was_reset(&error)) {
            if let Err(error) = io.driver.destroy_queue(self.id) {
                crate::log::error!(%error, "the device will not let go of a queue pair's buffers");
                return io.set_queue_deadline(self.tag, io.now() + FLUSH_PATIENCE);
            }
            self.is_gone = true;
        }
        self.release(cause.clone());
        self.renew_tag(io);
    }

    /// Late completions and events then find nobody.
    fn renew_tag(&mut self, io: &mut Io) {
        (self.tag, self.deferred) = (io.queues.renew(self.tag), false);
    }

    fn release(&mut self, cause: Error) {
        self.sends.release();
        self.inbox.release();
        self.lists.release(&cause);
        self.state = State::Stopped(cause);
    }

    /// # Safety
    /// The driver has been destroyed.
    pub(crate) unsafe fn abort(&mut self, cause: &Error) {
        // After a panic, its count of arrivals may be wrong.
        (self.inbox, self.is_gone) = (Inbox::default(), true);
        self.release(cause.clone());
    }

    /// Frees the messages that nobody has read, and says how many they were.
    pub(crate) fn discard_arrivals(&mut self) -> usize {
        std::iter::from_fn(|| self.inbox.pop()).count()
    }

    /// Makes one that has stopped as new, with a new first sequence number so that old packets stay
    /// out. Unread messages are dropped.
    pub(crate) fn reset(&mut self, io: &mut Io) -> Result<()> {
        io.check_device()?;
        if self.stopped().is_none() || self.is_gone {
            return self.live_id().map(drop);
        }
        let psn = Psn::new(u32::from_ne_bytes(crate::random::bytes()?));
        self.close_cm(io);
        self.discard_arrivals();
        (self.address, self.peer) = (io.driver.reset_queue(self.id, psn)?, None);
        io.discard_events(self.id);
        self.renew_tag(io);
        self.sends.restart();
        self.state = if self.sends.limits().datagrams { State::Ready } else { State::New };
        self.top_up(io);
        Ok(())
    }

    /// Destroys one that has stopped, which is then only dropped.
    pub(crate) fn destroy(&mut self, io: &mut Io) {
        self.close_cm(io);
        io.queues.remove(self.tag);
        if !self.is_gone {
            io.discard_events(self.id);
            if let Err(error) = io.driver.destroy_queue(self.id) {
                crate::log::warn!(%error, "a stopped queue pair stays on the device");
            }
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.stopped().is_none() {
            self.sends.leak();
            self.lists.leak();
            std::mem::forget(std::mem::take(&mut self.inbox));
        }
    }
}
