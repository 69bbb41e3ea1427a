//! The slow clock: it notices a lost peer, and gives back what an idle session does not need.

use super::{
    super::resources::Env,
    state::{Carrier, Phase, Session},
    steering::Way,
};
use crate::{
    Error, ErrorKind,
    proto::{
        Parts,
        connection::{Frame, Liveness},
    },
};
use std::time::Instant;

impl Session {
    /// Does the slow work if its time is near, and says when to call again.
    pub fn tick(&mut self, env: &mut Env<'_>) -> Instant {
        let (now, mut interval) = (env.io.now(), self.settings.liveness.interval);
        if self.steering.card.is_some() {
            interval = interval.min(Liveness::CARD_INTERVAL);
        }
        // A little early, so that the ticks of many sessions fall together.
        if now + interval / 4 >= self.tick.next {
            self.tick.next = now + interval;
            if self.phase != Phase::Meeting && self.failure.is_none() {
                self.keep_alive(env);
            }
        }
        let is_accepting = self.steering.on_settled.is_some();
        let deadline = match is_accepting {
            true => Some(self.steering.changed_at + self.settings.handshake_timeout),
            false => {
                self.ending.linger.filter(|_| self.is_lingering()).map(|linger| linger.deadline)
            }
        };
        match deadline {
            Some(deadline) if deadline > now => return self.tick.next.min(deadline),
            Some(_) if is_accepting => {
                self.fail(env, Error::new(ErrorKind::TimedOut, "the caller fell silent"))
            }
            Some(_) => self.run_soon(env),
            None => {}
        }
        self.tick.next
    }

    fn keep_alive(&mut self, env: &mut Env<'_>) {
        self.relieve_pool(env);
        let frames = std::mem::replace(&mut self.tick.frames, self.sender.frames());
        if frames == self.tick.frames
            && self.can_stage(env)
            && let Some(spare) = self.sender.take_spare_credits()
        {
            self.stage(env, Frame::Return(spare), Parts::new());
        }
        // While a signalled request is outstanding, the transport itself watches the peer.
        let is_quiet = match &self.active {
            Some(path) => path.main.sends.outstanding() == 0 || path.main.sends.ends_unsignalled(),
            None => self.stream.as_ref().is_some_and(|stream| stream.unwritten() == 0),
        };
        // Credits go back too seldom to show an exiting peer that a slow reader is still at it.
        let read = self.counters.messages_received;
        let has_read = std::mem::replace(&mut self.tick.messages_read, read) != read;
        let is_arriving = self.active.as_ref().is_some_and(|path| path.is_fetching())
            || self.stream.as_mut().is_some_and(|stream| stream.is_arriving());
        let is_reading = (has_read && !self.receiver.is_all_read()) || is_arriving;
        if is_reading && is_quiet && self.receiver.is_open() && self.can_stage(env) {
            self.stage(env, Frame::CREDITS_ONLY, Parts::new());
        }
        let is_idle = is_quiet && self.counts()[0] == self.tick.requests;
        if is_idle {
            self.receiver.shrink();
            self.sender.shrink();
            self.stream.iter_mut().for_each(|stream| stream.shrink());
        }
        match (self.carrier, &mut self.active) {
            (Carrier::Queue, Some(path)) => {
                let succeeded = path.succeeded()[0];
                let is_heard = std::mem::replace(&mut self.tick.succeeded, succeeded) != succeeded;
                if is_heard {
                    self.steering.heard_at = env.io.now();
                }
                let is_owed = !(path.times_out || is_heard || is_quiet);
                self.tick.unanswered = if is_owed { self.tick.unanswered + 1 } else { 0 };
                // Ticks are counted, not time, as this process may have been stopped itself.
                if self.tick.unanswered >= self.settings.liveness.most_unanswered() {
                    self.tick.unanswered = 0;
                    let message = "the peer's card does not answer";
                    path.fail(env.io, &Error::new(ErrorKind::PeerLost, message));
                } else if path.is_card && (is_idle || (is_quiet && !is_heard && !path.times_out)) {
                    // On shm the kernel tells of the peer's end.
                    path.probe(env.io);
                }
            }
            _ => self.watch_stream(env, is_quiet, is_idle),
        }
        self.tick.requests = self.counts()[0];
    }

    fn watch_stream(&mut self, env: &mut Env<'_>, is_quiet: bool, is_idle: bool) {
        if let Some((Way::Queue(slot), _)) = self.steering.change {
            self.path_in(slot).into_iter().for_each(|path| path.probe(env.io));
        }
        let Some(stream) = &mut self.stream else { return };
        if let Err(cause) =
            stream.check_peer(self.settings.liveness, self.steering.heard_at, env.io.now())
        {
            self.fail(env, cause);
            return self.run_soon(env);
        }
        let needs_ping = match self.carrier {
            Carrier::None => is_quiet,
            _ => stream.needs_heartbeats(self.settings.peer_timeout) && is_idle,
        };
        if needs_ping {
            self.tell(env, Frame::Ping, Parts::new());
        } else if stream.unwritten() > 0 || stream.can_read() {
            // A reader that was woken for it may have been dropped.
            self.run_soon(env);
        }
    }
}
