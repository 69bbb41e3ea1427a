//! How an endpoint ends: by `close`, by the drop of its last handle, or by a failure.

use super::{
    channels::Direction,
    state::{Phase, Shell},
};
use crate::{
    Error, ErrorKind, Result,
    poller::{Io, Linger},
    proto::endpoint::transport::{Ending, Time, Want},
};

/// How long the last answers and the goodbyes may take, and then the last packets to leave. They
/// are not worth a dead peer's whole time-out.
const PATIENCE: Time = 1_000_000_000;

impl Shell {
    /// Begins to close, and gives the outcome once it has.
    pub fn close(&mut self, io: &mut Io) -> Option<Result<()>> {
        self.begin_closing(io);
        io.waiters.register(&mut self.closing.waiters);
        let is_closed = self.closing.is_aborted || self.rails.all.is_empty();
        is_closed.then(|| self.closing.loss.clone().map_or(Ok(()), Err))
    }

    /// Closes with nobody to await it.
    pub fn begin_lingering(&mut self, io: &mut Io) {
        self.begin_closing(io);
        let progress = self.peers.common.counters.acknowledged;
        self.closing.linger.get_or_insert(Linger::new(self.settings.peer_timeout, progress));
        io.run_soon(self.id);
    }

    fn begin_closing(&mut self, io: &mut Io) {
        if self.closing.phase == Phase::Running {
            self.refuse(io, Phase::Flushing, closed());
            self.discard_unexpected(|_, _| true);
            let mut histories = self.peers.indices().map(|index| self.peers[index].history);
            let lost = histories.find(|history| history.has_untold_loss);
            self.closing.loss = lost.map(|history| self.error_of(history.ending));
        }
    }

    /// Refuses further calls, fails the receives, and declines the large messages that have not landed.
    fn refuse(&mut self, io: &mut Io, phase: Phase, cause: Error) {
        for key in self.inbox.posted.waiting(|_| true) {
            self.inbox.settle(io, &mut self.peers, key, Err(cause.clone()));
        }
        (self.closing.phase, self.closing.refusal) = (phase, Some(cause));
        self.channels.retire(io, |channel| channel.direction == Direction::In);
        self.end_transfers(Ending::Dismissed, |_| true);
        for index in self.peers.indices() {
            self.peers.active(index).into_iter().for_each(|it| it.work.wake_all(io));
        }
        io.run_soon(self.id);
    }

    #[cold]
    pub fn stop(&mut self, io: &mut Io, cause: Error) {
        self.rails.fail(io, &cause);
        self.refuse(io, Phase::Stopped, cause);
        self.peers.indices().for_each(|index| self.dismiss(io, index));
        io.waiters.notify(&mut self.events.waiters);
    }

    /// Takes closing as far as it goes now.
    #[cold]
    pub fn wind_down(&mut self, io: &mut Io) {
        self.read_clock();
        let (now, mut has_expired) = (self.peers.now(), false);
        if self.closing.phase == Phase::Flushing {
            if let Some(linger) = &mut self.closing.linger {
                has_expired = linger.has_expired(self.peers.common.counters.acknowledged, io.now());
                io.run_by(self.id, linger.deadline);
            }
            if has_expired || !self.peers.indices().any(|index| self.peers.is_owed_messages(index))
            {
                self.closing.phase = Phase::Leaving(now);
            }
        }
        let Phase::Leaving(since) = self.closing.phase else { return };
        let is_late = now >= since + PATIENCE;
        for index in self.peers.indices() {
            let has_all = self.peers.active(index).is_none_or(|it| {
                it.flight.packets.is_empty() && it.work.outbox.want() == Want::Nothing
            });
            if is_late || self.peers.is_owed_messages(index) {
                self.dismiss(io, index);
            } else if has_all && !self.peers[index].history.is_gone {
                self.peers.leave(index);
            }
        }
        self.send_due(io);
        let deadline = since + if is_late { 2 * PATIENCE } else { PATIENCE };
        if now >= deadline || (self.peers.is_idle() && self.rails.is_drained()) {
            return self.stop(io, closed());
        }
        self.run_by(io, deadline);
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint was closed")
}
