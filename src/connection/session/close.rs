//! Flushing, closing and lingering, and the slow clock that notices a lost peer.

use super::{
    super::resources::Env,
    state::{Phase, Session},
};
use crate::{
    Error, ErrorKind, Result,
    poller::Linger,
    proto::{Mark, Parts, connection::Frame},
};
use std::time::{Duration, Instant};

/// How long a dropped connection waits for a peer that takes nothing, while the process lives on.
const LINGER: Duration = Duration::from_secs(60);

/// The messages that a flush waits for.
#[derive(Debug)]
pub(in crate::connection) struct Flush {
    accepted: Mark,
    messages: u64,
    /// The requests of the two queue pairs that carry them, once they are posted, and the frames.
    requests: Option<[u64; 2]>,
    frames: u64,
}

impl Session {
    /// Waits for all that was accepted before the first call with `flush`.
    pub fn flush(&mut self, env: &mut Env<'_>, flush: &mut Option<Flush>) -> Option<Result<()>> {
        let flush = flush.get_or_insert_with(|| {
            self.push(env);
            let (accepted, messages) = (self.sender.mark(), self.counters.messages_sent);
            Flush { accepted, messages, requests: None, frames: 0 }
        });
        let (sends, (bulk_queued, bulk_succeeded)) =
            (&self.path.main.sends, self.path.bulk_sends());
        let (succeeded, read) = ([sends.succeeded(), bulk_succeeded], self.ending.read_by_peer);
        if flush.requests.is_none() && self.sender.has_passed(flush.accepted) {
            (flush.requests, flush.frames) =
                (Some([self.data_posted, bulk_queued]), self.sender.frames());
            if succeeded[0] < self.data_posted && sends.ends_unsignalled() {
                self.path.probe(env.io);
            }
        }
        let stopped = self.sender.stopped_by_peer();
        match flush.requests {
            Some(_) if self.sender.has_peer_dropped(flush.frames) => stopped.map(Err),
            Some(due) if (0..2).all(|at| succeeded[at].max(read[at]) >= due[at]) => Some(Ok(())),
            None if stopped.is_some() => stopped.map(Err),
            _ => {
                env.io.waiters.register(&mut self.watchers);
                self.failure.clone().map(|failure| Err(stopped.unwrap_or(failure)))
            }
        }
    }

    /// Forgets a flush that was cancelled, if messages have been sent since.
    pub fn renew(&self, flush: &mut Option<Flush>) {
        flush.take_if(|flush| flush.messages != self.counters.messages_sent);
    }

    /// Ends the stream after what is queued.
    pub fn finish(&mut self, env: &mut Env<'_>) {
        if self.sender.finish() {
            self.run_soon(env);
        }
    }

    /// Ends the stream, and waits until the peer has all of it.
    pub fn shutdown(&mut self, env: &mut Env<'_>, flush: &mut Option<Flush>) -> Option<Result<()>> {
        self.finish(env);
        if let Err(error) = self.flush(env, flush)? {
            return Some(Err(error));
        }
        let succeeded = self.path.main.sends.succeeded();
        let has_arrived = self.ending.fin_posted.is_some_and(|posted| succeeded >= posted);
        if has_arrived || self.sender.stopped_by_peer().is_some() {
            return Some(Ok(()));
        }
        env.io.waiters.register(&mut self.watchers);
        self.failure.clone().map(Err)
    }

    /// Reads no more, and tells the peer.
    pub fn stop_reading(&mut self, env: &mut Env<'_>) {
        self.receiver.stop(&mut env.shared.budget);
        self.update_charges(env);
        self.run_soon(env);
    }

    /// One of its two halves is gone.
    pub fn lose_handle(&mut self, env: &mut Env<'_>) {
        self.run_soon(env);
        self.ending.handles_lost += 1;
        if self.ending.handles_lost == 2 {
            self.phase = Phase::Lingering;
            let linger = Linger::new(LINGER.max(self.settings.peer_timeout), self.delivered());
            self.ending.linger.get_or_insert(linger);
        }
    }

    pub fn begin_exit(&mut self, env: &mut Env<'_>) {
        if matches!(self.phase, Phase::Held | Phase::Lingering) {
            self.stop_reading(env);
            self.finish(env);
            self.ending.linger = Some(Linger::new(self.settings.peer_timeout, self.delivered()));
        }
    }

    /// A count that changes when the peer takes something. Heartbeats leave it alone.
    fn delivered(&self) -> u64 {
        let main = self.path.main.sends.succeeded().min(self.data_posted);
        main + self.path.bulk_sends().1 + self.ending.signs_of_reading
    }

    /// Whether it has no handle to wait for it, and something left to deliver.
    #[inline]
    pub fn is_lingering(&self) -> bool {
        self.ending.linger.is_some() && self.failure.is_none() && {
            let has_said_all = self.ending.fin_posted.is_some() && !self.receiver.owes_stop();
            !has_said_all || self.path.main.sends.outstanding() > 0
        }
    }

    /// Fails a session that has lingered in vain, or else says when to look again.
    pub fn check_linger(&mut self, env: &mut Env<'_>) -> Option<Instant> {
        let delivered = self.delivered();
        let linger = self.ending.linger.as_mut()?;
        if !linger.has_expired(delivered, env.io.now()) {
            return Some(linger.deadline);
        }
        crate::log::warn!(peer = ?self.addresses.peer, "gave up on what a connection had queued");
        self.fail(env, Error::new(ErrorKind::TimedOut, "the peer has stopped reading"));
        None
    }

    /// Frees all that it holds, apart from what its queue pairs must first get back.
    pub fn close(&mut self, env: &mut Env<'_>) {
        self.stop_reading(env);
        self.fail(env, Error::new(ErrorKind::Closed, "the connection was closed"));
        self.phase = Phase::Closing;
    }

    /// Does the slow work if its time is near, and says when to call again.
    pub fn tick(&mut self, env: &mut Env<'_>) -> Instant {
        let (now, interval) = (env.io.now(), self.settings.tick_interval);
        // A little early, so that the ticks of many sessions fall together.
        if now + interval / 4 >= self.tick.next {
            self.tick.next = now + interval;
            let is_established = !matches!(self.phase, Phase::Dialling | Phase::Accepting { .. });
            if is_established && self.failure.is_none() {
                self.keep_alive(env);
            }
        }
        let deadline = match self.phase {
            Phase::Accepting { deadline, .. } => Some(deadline),
            _ => self.ending.linger.filter(|_| self.is_lingering()).map(|linger| linger.deadline),
        };
        match deadline {
            Some(deadline) if deadline > now => return self.tick.next.min(deadline),
            Some(_) => self.run_soon(env),
            None => {}
        }
        self.tick.next
    }

    fn keep_alive(&mut self, env: &mut Env<'_>) {
        if let Some(cause) = self.path.bulk.as_ref().and_then(|bulk| bulk.queue_pair.failure()) {
            return self.path.main.fail(env.io, cause.clone());
        }
        self.relieve_pool(env);
        let frames = std::mem::replace(&mut self.tick.frames, self.sender.frames());
        if frames == self.tick.frames
            && self.can_stage(env)
            && let Some(spare) = self.sender.take_spare_credits()
        {
            self.stage(env, Frame::Return(spare), Parts::new());
        }
        // While a signalled request is outstanding, the transport itself watches the peer.
        let sends = &self.path.main.sends;
        let is_quiet = sends.outstanding() == 0 || sends.ends_unsignalled();
        // Credits go back too seldom to show an exiting peer that a slow reader is still at it.
        let read = self.counters.messages_received;
        let has_read = std::mem::replace(&mut self.tick.messages_read, read) != read;
        let is_reading = (has_read && !self.receiver.is_all_read()) || self.path.is_fetching();
        if is_reading && is_quiet && self.receiver.is_open() && self.can_stage(env) {
            self.stage(env, Frame::CREDITS_ONLY, Parts::new());
        }
        if is_quiet && self.path.main.sends.queued() == self.tick.requests {
            let (main, timeout) = (self.path.main.live_id(), self.settings.peer_timeout);
            let ask = || main.is_ok_and(|main| env.io.driver.watch_peer(main, timeout));
            if !*self.tick.is_watched.get_or_insert_with(ask) {
                self.path.probe(env.io);
            }
            self.receiver.shrink();
        }
        self.tick.requests = self.path.main.sends.queued();
    }
}
