//! What the poller brings to an endpoint: completions, events and turns.

use super::{
    super::address::MAX_RAILS,
    channels::Direction,
    output::Output,
    state::{Phase, Shell},
};
use crate::{
    Error, ErrorKind,
    fabric::Completion,
    poller::{Core, Flow, Io, Key, Owner, QueueEvent},
    qp::QueuePair,
};

impl Shell {
    /// Runs a call of the user's. What that leaves to be done is done in the next turn.
    #[inline(always)]
    pub fn enter<T>(
        core: &mut Core,
        key: Key<Self>,
        call: impl FnOnce(&mut Self, &mut Io) -> T,
    ) -> T {
        let (shell, io) = core.owner(key);
        let value = call(shell, io);
        if shell.has_work() {
            io.run_soon(shell.id);
        }
        value
    }

    #[inline]
    fn has_work(&self) -> bool {
        self.peers.needs_flush() || !self.inbox.to_advance.is_empty()
    }

    /// Sends what has fallen due. An ack that can wait does so until the next turn, when a reply
    /// may have carried it.
    #[inline(always)]
    fn follow_up(&mut self, io: &mut Io) {
        if self.has_work() || !self.inbox.held_up.is_empty() {
            self.send_due(io);
        }
        if self.peers.has_deferred_acks() || self.closing.phase != Phase::Running {
            io.run_soon(self.id);
        }
    }

    #[inline(never)]
    pub fn send_due(&mut self, io: &mut Io) {
        self.take_changes(io);
        if !(self.inbox.to_advance.is_empty() && self.inbox.held_up.is_empty()) {
            self.advance_receives(io);
        }
        self.stage_packets(io, false);
        self.rails.ring_doorbell(io);
    }

    /// Stages all that may be sent now, and sees to the timer.
    pub fn stage_packets(&mut self, io: &mut Io, keeps_pack: bool) {
        self.peers.read_acks();
        self.take_changes(io);
        let (rails, references) = (&mut self.rails, &mut self.references);
        self.peers.flush(&mut Output { rails, references, io, keeps_pack });
        self.run_by(io, self.deadline());
    }

    /// Lets `call` work on the queue pair with this token, and then looks at what has changed.
    #[inline(always)]
    fn with_queue<T>(
        &mut self,
        io: &mut Io,
        token: usize,
        call: impl FnOnce(&mut QueuePair, &mut Io) -> T,
    ) -> T {
        let channel = token.checked_sub(MAX_RAILS);
        let qp = match channel {
            Some(key) => &mut self.channels.all[key].qp,
            None => &mut self.rails.all[token].qp,
        };
        let value = call(qp, io);
        match channel {
            Some(key) => self.update_channel(io, key),
            None => self.update_rail(io, token),
        }
        self.follow_up(io);
        value
    }

    #[inline(never)]
    fn update_channel(&mut self, io: &mut Io, key: usize) {
        self.follow_clock(io);
        match self.channels.all[key].direction {
            Direction::In => self.update_incoming(io, key),
            Direction::Out => self.update_outgoing(key),
        }
        self.channels.reap(io, key);
    }

    #[inline(always)]
    fn update_rail(&mut self, io: &mut Io, rail: usize) {
        self.read_packets(io, rail);
        if let Some(cause) = self.rails.all[rail].qp.failure().cloned()
            && self.closing.phase != Phase::Stopped
            && let Err(cause) = self.rails.all[rail].revive(
                io,
                cause,
                std::time::Duration::from_nanos(self.peers.common.settings.peer_timeout),
            )
        {
            self.closing.loss = Some(cause.clone());
            self.stop(io, cause);
        }
    }

    #[cold]
    fn on_deadline(&mut self, io: &mut Io) {
        self.read_clock();
        self.peers.expire();
        self.take_changes(io);
        if self.review_at.take_if(|at| *at <= self.peers.now()).is_some() {
            self.review_backlogs(io);
            self.review_senders();
        } else if self.peers.deadline().is_some() {
            // Others may have made the pool short while something waits here.
            self.check_pool(io);
        }
    }
}

impl Owner for Shell {
    fn complete(&mut self, io: &mut Io, token: u32, completions: &[Completion]) -> usize {
        self.with_queue(io, token as usize, |qp, io| qp.complete(io, completions))
    }

    fn on_event(&mut self, io: &mut Io, token: u32, event: QueueEvent) {
        // Peers know a rail by its number, which a reset would change here. It only loses packets.
        if matches!(&event, QueueEvent::Failed(cause) if cause.kind() == ErrorKind::PortDown)
            && (token as usize) < MAX_RAILS
            && !io.device_info().capabilities.reset_in_place
        {
            return;
        }
        self.with_queue(io, token as usize, |qp, io| qp.on_event(io, event));
    }

    fn run(&mut self, io: &mut Io) -> Flow {
        (self.corked_in, self.burst, self.corked_packets) = (None, 0, 0);
        self.follow_clock(io);
        self.peers.release_acks();
        self.take_changes(io);
        if self.rails.is_resolving() {
            self.rails.finish_resolving(io, &mut self.peers);
        }
        if self.deadline() <= self.peers.now() {
            self.on_deadline(io);
        }
        if self.closing.phase != Phase::Running {
            self.wind_down(io);
        }
        if self.has_work() || !self.inbox.held_up.is_empty() {
            self.send_due(io);
        } else {
            // The poller keeps only the earliest time, which may have hidden this one.
            self.run_by(io, self.deadline());
            self.rails.ring_doorbell(io);
        }
        if self.closing.phase == Phase::Stopped && self.rails.destroy(io) {
            io.waiters.notify(&mut self.closing.waiters);
            if self.closing.is_abandoned && self.channels.all.is_empty() {
                return Flow::Finished;
            }
        }
        Flow::Continue
    }

    fn is_lingering(&self) -> bool {
        self.closing.linger.is_some() && self.closing.phase != Phase::Stopped
    }

    fn begin_exit(&mut self, io: &mut Io) {
        self.begin_lingering(io);
    }

    unsafe fn abort(&mut self, cause: &Error) {
        let channels = self.channels.all.iter_mut().map(|(_, channel)| &mut channel.qp);
        let rails = self.rails.all.iter_mut().map(|rail| &mut rail.qp);
        // SAFETY: the caller's promise.
        rails.chain(channels).for_each(|qp| unsafe { qp.abort(cause) });
        for (_, receive) in &mut self.inbox.posted.all {
            receive.state.outcome = Some(Err(cause.clone()));
        }
        (self.closing.refusal, self.closing.loss) = (Some(cause.clone()), Some(cause.clone()));
        (self.closing.phase, self.closing.is_aborted) = (Phase::Stopped, true);
    }
}
