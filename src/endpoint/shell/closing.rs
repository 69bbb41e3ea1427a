//! How an endpoint ends: by `close`, by the drop of its last handle, or by a failure.

use super::{
    peers::PeerState,
    state::{Phase, Shell},
};
use crate::{
    Error, ErrorKind, Result,
    poller::{Io, Linger},
    proto::endpoint::transport::{Ending, PeerIndex, Time},
};
use std::time::Duration;

/// How long the last packets may take to leave.
const DRAIN_PATIENCE: Time = 1_000_000_000;

impl Shell {
    /// Begins to close, and gives the outcome once it has.
    pub fn close(&mut self, io: &mut Io) -> Option<Result<()>> {
        self.begin_closing(io);
        let state = &mut self.state;
        io.waiters.register(&mut state.stop_waiters);
        let is_closed = state.aborted.is_some() || state.rails.all.is_empty();
        is_closed.then(|| state.loss.clone().map_or(Ok(()), Err))
    }

    /// Closes with nobody to await it.
    pub fn begin_lingering(&mut self, io: &mut Io) {
        self.begin_closing(io);
        let state = &mut self.state;
        state.linger.get_or_insert(Linger::new(state.settings.peer_timeout, state.peers.progress));
        io.run_soon(state.id);
    }

    fn begin_closing(&mut self, io: &mut Io) {
        if self.state.phase == Phase::Running {
            self.refuse(io, closed(), false);
            let state = &mut self.state;
            let lost = state.peers.iter().find(|peer| peer.dropped).map(|peer| peer.ending);
            (state.loss, state.phase) =
                (lost.map(|ending| state.error_of(ending)), Phase::Flushing);
            io.run_soon(state.id);
        }
    }

    /// Refuses further calls, fails the receives, and drops what nobody will read now.
    fn refuse(&mut self, io: &mut Io, cause: Error, keep_arrived: bool) {
        let state = &mut self.state;
        for key in state.inbox.posted.waiting(|_| true) {
            state.inbox.settle(io, &mut state.peers, key, Err(cause.clone()));
        }
        state.refusal = Some(cause);
        for index in state.peers.indices() {
            state.incoming.end_peer(io, &mut state.peers, (index, Ending::Dismissed), true);
            state.peers[index].send.iter_mut().for_each(|send| send.wake_all(io));
        }
        let dropped = state.inbox.purge(&mut state.peers, |_| !keep_arrived);
        for key in dropped.iter().filter_map(|run| run.transfer()) {
            state.incoming.transfers[key].buffers = Default::default();
        }
    }

    #[cold]
    pub fn stop(&mut self, io: &mut Io, cause: Error) {
        self.state.rails.fail(io, &cause);
        self.refuse(io, cause, true);
        self.state.peers.indices().for_each(|index| self.dismiss(io, index));
        self.state.phase = Phase::Stopped;
        io.waiters.notify(&mut self.state.events.waiters);
        io.run_soon(self.state.id);
    }

    /// Takes closing as far as it goes now.
    #[cold]
    pub fn wind_down(&mut self, io: &mut Io) {
        let (now, state) = (self.state.clock.now, &mut self.state);
        let is_finished = |peer: &PeerState| peer.send.iter().all(|it| it.outbox.is_finished());
        if state.phase == Phase::Flushing && state.peers.iter().all(is_finished) {
            state.phase = Phase::Leaving;
            for index in state.peers.indices() {
                if !state.peers[index].gone {
                    self.transport.leave(index, now, &mut state.host(io));
                }
            }
        }
        self.stage_packets(io, false);
        let state = &mut self.state;
        let mut has_expired = false;
        if state.phase == Phase::Flushing && !state.peers.iter().any(|peer| peer.is_owed_messages())
        {
            // Only answers are left, which are not worth a dead peer's whole time-out.
            let brief = Linger::new(Duration::from_nanos(DRAIN_PATIENCE), state.peers.progress);
            state.linger.take_if(|linger| linger.deadline > brief.deadline);
            state.linger.get_or_insert(brief);
        }
        if let (Phase::Flushing, Some(linger)) = (state.phase, &mut state.linger) {
            has_expired = linger.has_expired(state.peers.progress, io.now());
            io.run_by(state.id, linger.deadline);
        }
        if has_expired || (state.phase == Phase::Leaving && !self.transport.is_leaving()) {
            state.phase = Phase::Draining { next: 0, deadline: now + DRAIN_PATIENCE };
        }
        let Phase::Draining { mut next, deadline } = state.phase else { return };
        let count = state.peers.indices().len() as u32;
        while next < count && self.state.rails.has_room() {
            self.dismiss(io, PeerIndex(next));
            next += 1;
        }
        if now >= deadline || (next == count && self.state.rails.is_drained()) {
            return self.stop(io, closed());
        }
        self.state.phase = Phase::Draining { next, deadline };
        self.state.run_by(io, Some(deadline));
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint was closed")
}
