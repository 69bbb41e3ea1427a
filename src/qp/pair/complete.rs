//! What the poller brings a queue pair: completions and events.

use super::{QueuePair, State};
use crate::{
    fabric::{Completion, Status},
    poller::{Io, QueueEvent, QueueKind},
};

impl QueuePair {
    /// Takes completions from the front, at least one, and says how many.
    #[inline(always)]
    pub(crate) fn complete(&mut self, io: &mut Io, completions: &[Completion]) -> usize {
        let first = &completions[0];
        let count = match QueueKind::of(first.id) {
            QueueKind::Send => {
                if self.sends.complete(io, first) {
                    self.note_failure(io, first, QueueKind::Send);
                } else if self.sends.staged() > 0 && !std::mem::replace(&mut self.deferred, true) {
                    io.resume_soon(self.tag);
                }
                1
            }
            QueueKind::Receive => self.complete_receives(io, completions),
        };
        if !self.is_ready() {
            self.check_stopped();
        }
        count
    }

    #[inline]
    fn complete_receives(&mut self, io: &mut Io, completions: &[Completion]) -> usize {
        let count = self.inbox.complete(completions, self.sends.limits().datagrams);
        io.counters.receives += count as u64;
        if count == 0 {
            self.complete_other_receive(io, &completions[0]);
        }
        count.max(1)
    }

    #[inline(never)]
    fn complete_other_receive(&mut self, io: &mut Io, completion: &Completion) {
        if self.inbox.posted() > 0 {
            self.note_failure(io, completion, QueueKind::Receive);
            self.inbox.drop_oldest_posted();
        } else if self.lists.posted() > 0 && completion.status == Status::SUCCESS {
            io.counters.receives += 1;
            self.lists.complete(Ok(completion));
            self.post_lists(io);
        } else if self.lists.posted() > 0 {
            let cause = self.note_failure(io, completion, QueueKind::Receive);
            match &mut self.state {
                State::Stopping { awaits_cause: Some(flushed), .. } => *flushed += 1,
                _ => self.lists.complete(Err(cause)),
            }
        }
    }

    /// Takes the failure of a receive from its shared queue.
    #[cold]
    pub(crate) fn fail_shared_receive(&mut self, io: &mut Io, completion: &Completion) {
        self.note_failure(io, completion, QueueKind::Receive);
        self.check_stopped();
    }

    pub(crate) fn on_event(&mut self, io: &mut Io, event: QueueEvent) {
        match (event, &mut self.state) {
            (QueueEvent::Resume, _) => {
                self.deferred = false;
                self.ring_doorbell(io);
                self.top_up(io);
            }
            (QueueEvent::Connected(established), State::Connecting) => {
                self.peer = established.as_ref().map(|it| it.peer).or(self.peer);
                (self.state, self.established) = (State::Ready, established);
                self.ring_doorbell(io);
            }
            (QueueEvent::Connected(None), State::Stopping { .. }) => self.on_cause(None),
            (QueueEvent::Failed(cause), State::Stopping { awaits_cause: Some(_), .. }) => {
                self.on_cause(Some(cause));
            }
            (QueueEvent::Failed(cause), _) => self.fail(io, cause),
            (QueueEvent::LastReceive, State::Stopping { takes_shared_receives, .. }) => {
                *takes_shared_receives = false;
                self.check_stopped();
            }
            (QueueEvent::Deadline, State::Stopping { deadline, .. }) if *deadline <= io.now() => {
                self.force_stop(io);
            }
            _ => {}
        }
    }
}
