//! What the poller brings to an endpoint: completions, events and turns.

use super::{
    channels::{INCOMING, OUTGOING},
    rails::PACKET_SIZE,
    state::{Phase, Shell},
};
use crate::{
    Error,
    fabric::{Completion, GRH_LEN},
    poller::{Flow, Io, Owner, QueueEvent},
    proto::endpoint::transport::Time,
    qp::QueuePair,
};
use std::time::Duration;

impl Shell {
    /// Hands the packets that a rail has received to the transport.
    #[inline]
    fn read_packets(&mut self, io: &mut Io, rail: usize) {
        let Self { transport, state } = self;
        let listens = !matches!(state.phase, Phase::Draining { .. } | Phase::Stopped);
        // The user is told a ping's time, which must be exact.
        let now = if state.pings.is_empty() { state.clock.follow(io) } else { state.clock.read() };
        while let Some(arrival) = state.rails.all[rail].qp.next_arrival(io) {
            let (qp, mut packet) = (&mut state.rails.all[rail].qp, arrival.buffer);
            if qp.is_starved() {
                // The pool may never replace this buffer. Without a copy the packet counts as lost.
                let copy = io.allocator.copy_out(&packet);
                qp.repost(io, packet);
                let Ok(copy) = copy else { continue };
                packet = copy;
            }
            if listens && packet.len() >= GRH_LEN {
                packet.skip(GRH_LEN);
                transport.receive(packet, now, &mut state.host(io));
                state.note_pool_use(io, PACKET_SIZE);
            }
        }
    }

    /// Sends what has fallen due. An ack that can wait does so until the next turn, when a reply
    /// may have carried it.
    #[inline(always)]
    fn follow_up(&mut self, io: &mut Io) {
        let state = &self.state;
        let is_unusual = state.phase != Phase::Running || !state.held_up.is_empty();
        if self.transport.has_deferred_acks() || is_unusual {
            io.run_soon(state.id);
        }
        if self.has_packets_due() || !state.inbox.to_fetch.is_empty() {
            self.send_due(io);
        }
    }

    #[inline(never)]
    fn send_due(&mut self, io: &mut Io) {
        if !self.state.inbox.to_fetch.is_empty() {
            self.fetch_matched(io);
        }
        self.stage_packets(io, false);
        self.state.rails.ring_doorbell(io);
    }

    /// Lets `call` work on the queue pair with this token, and then looks at what has changed.
    #[inline(never)]
    fn with_queue<T>(
        &mut self,
        io: &mut Io,
        token: u32,
        call: impl FnOnce(&mut QueuePair, &mut Io) -> T,
    ) -> T {
        let (state, key) = (&mut self.state, (token % INCOMING) as usize);
        let now = state.clock.follow(io);
        let value;
        if token >= OUTGOING {
            value = call(&mut state.outgoing.all[key].qp, io);
            state.update_outgoing(io, key);
        } else if token >= INCOMING {
            value = call(&mut state.incoming.channels.all[key].qp, io);
            state.incoming.update(io, &mut state.peers, key, now);
        } else {
            value = call(&mut state.rails.all[key].qp, io);
            self.check_rail(io, key);
        }
        self.follow_up(io);
        value
    }

    #[inline]
    fn check_rail(&mut self, io: &mut Io, rail: usize) {
        if let Some(cause) = self.state.rails.all[rail].qp.failure()
            && self.state.phase != Phase::Stopped
        {
            let cause = cause.clone();
            self.state.loss = Some(cause.clone());
            self.stop(io, cause);
        }
    }
}

impl Owner for Shell {
    fn complete(&mut self, io: &mut Io, token: u32, completions: &[Completion]) -> usize {
        let Some(rail) = self.state.rails.all.get_mut(token as usize) else {
            return self.with_queue(io, token, |qp, io| qp.complete(io, completions));
        };
        let count = rail.qp.complete(io, completions);
        self.read_packets(io, token as usize);
        self.check_rail(io, token as usize);
        self.follow_up(io);
        count
    }

    fn on_event(&mut self, io: &mut Io, token: u32, event: QueueEvent) {
        self.with_queue(io, token, |qp, io| qp.on_event(io, event));
    }

    fn run(&mut self, io: &mut Io) -> Flow {
        let Self { transport, state } = self;
        (state.corked_in, state.burst) = (None, 0);
        transport.release_acks();
        let now = state.clock.follow(io);
        if state.rails.is_resolving() {
            state.rails.finish_resolving(io, &mut state.peers);
        }
        // The poller keeps only the earliest time, so the next is asked for when that has come.
        if now >= state.timer || state.phase != Phase::Running {
            state.timer = Time::MAX;
            transport.expire(state.clock.read(), &mut state.host(io));
            state.run_by(io, transport.deadline());
            if state.review_at.take_if(|at| *at <= state.clock.now).is_some() {
                self.review_backlogs(io);
                self.review_senders();
            } else if transport.deadline().is_some() {
                // Others may have made the pool short while something waits here.
                state.check_pool(io);
            }
            self.state.run_by(io, self.state.review_at);
        } else if state.timer != Time::MAX {
            // An earlier time that the poller still had may have hidden this one.
            io.run_by(state.id, state.clock.began + Duration::from_nanos(state.timer));
        }
        if !self.state.held_up.is_empty() {
            self.trade_stalled(io);
        }
        if self.state.phase != Phase::Running {
            self.wind_down(io);
        }
        if self.has_packets_due() || !self.state.inbox.to_fetch.is_empty() {
            self.send_due(io);
        }
        let state = &mut self.state;
        state.rails.ring_doorbell(io);
        if state.phase == Phase::Stopped && state.rails.destroy(io) {
            io.waiters.notify(&mut state.stop_waiters);
            let channels = state.incoming.channels.all.len() + state.outgoing.all.len();
            if state.abandoned && channels == 0 {
                return Flow::Finished;
            }
        }
        Flow::Continue
    }

    fn is_lingering(&self) -> bool {
        self.state.linger.is_some() && self.state.phase != Phase::Stopped
    }

    fn begin_exit(&mut self, io: &mut Io) {
        self.begin_lingering(io);
    }

    unsafe fn abort(&mut self, cause: &Error) {
        let state = &mut self.state;
        let channels = state.incoming.channels.all.iter_mut().chain(&mut state.outgoing.all);
        let rails = state.rails.all.iter_mut().map(|rail| &mut rail.qp);
        // SAFETY: the caller's promise.
        rails.chain(channels.map(|(_, it)| &mut it.qp)).for_each(|qp| unsafe { qp.abort(cause) });
        let cause = Some(cause.clone());
        (state.refusal, state.loss, state.aborted) = (cause.clone(), cause.clone(), cause);
        state.phase = Phase::Stopped;
    }
}
