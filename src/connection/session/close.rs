//! Flushing, closing and lingering.

use super::{
    super::resources::Env,
    state::{Carrier, Phase, Session},
};
use crate::{Error, ErrorKind, Result, poller::Linger, proto::Mark};
use std::time::{Duration, Instant};

/// How long a dropped connection waits for a peer that takes nothing, while the process lives on.
const LINGER: Duration = Duration::from_secs(60);

/// The messages that a flush waits for.
#[derive(Debug)]
pub(crate) struct Flush {
    accepted: Mark,
    messages: u64,
    /// The frames up to the last of them, once that is posted, and the epoch in which it was.
    posted: Option<(u64, u32)>,
}

impl Session {
    /// Waits for all that was accepted before the first call with `flush`.
    pub fn flush(&mut self, env: &mut Env<'_>, flush: &mut Option<Flush>) -> Option<Result<()>> {
        let flush = flush.get_or_insert_with(|| {
            self.push(env);
            let (accepted, messages) = (self.sender.mark(), self.counters.messages_sent);
            Flush { accepted, messages, posted: None }
        });
        self.confirm();
        let (frames, confirmed, epoch) =
            (self.sender.frames(), self.sender.confirmed(), self.steering.epoch);
        // On another path they may be cut into other frames.
        flush.posted.take_if(|(_, posted_in)| *posted_in != epoch);
        let is_steady =
            self.carrier != Carrier::None || confirmed == frames || self.failure.is_some();
        if flush.posted.is_none() && is_steady && self.sender.has_passed(flush.accepted) {
            flush.posted = Some((frames, epoch));
            let unheard = self
                .active
                .as_mut()
                .filter(|it| confirmed < frames && it.main.sends.ends_unsignalled());
            unheard.into_iter().for_each(|path| path.probe(env.io));
        }
        let stopped = self.sender.stopped_by_peer();
        match flush.posted {
            Some((due, _)) if self.sender.has_peer_dropped(due) => stopped.map(Err),
            Some((due, _)) if confirmed >= due || self.sender.has_peer_read(due) => Some(Ok(())),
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
        let has_arrived = self.ending.fin_posted.is_some_and(|posted| self.delivery().0 >= posted);
        if has_arrived || self.sender.stopped_by_peer().is_some() {
            return Some(Ok(()));
        }
        env.io.waiters.register(&mut self.watchers);
        self.failure.clone().map(Err)
    }

    /// Waits until the peer reads no more, or the session has failed.
    pub fn closed(&mut self, env: &mut Env<'_>) -> Option<Result<()>> {
        if self.sender.stopped_by_peer().is_some() {
            return Some(Ok(()));
        }
        env.io.waiters.register(&mut self.watchers);
        self.failure.clone().map(Err)
    }

    /// Reads no more, and tells the peer.
    pub fn stop_reading(&mut self, env: &mut Env<'_>) {
        self.receiver.stop(env.budget(self.place));
        self.update_charges(env);
        self.run_soon(env);
    }

    pub fn add_handle(&mut self) {
        self.handles += 1;
    }

    /// One of its halves, leases and transfers is gone.
    pub fn lose_handle(&mut self, env: &mut Env<'_>) {
        self.handles -= 1;
        if self.handles == 0 {
            self.run_soon(env);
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
        let transferred = self.transfers.as_ref().map_or(0, |transfers| transfers.moved());
        self.sender.movement()[1] + self.ending.signs_of_reading + transferred
    }

    /// How much the carrier has delivered, as requests or bytes, and whether that is all it was given.
    fn delivery(&self) -> (u64, bool) {
        match (&self.active, &self.stream) {
            (Some(path), _) => (path.main.sends.succeeded(), path.main.sends.outstanding() == 0),
            (None, Some(stream)) => (stream.delivered(), stream.delivered() == stream.pushed),
            (None, None) => (0, true),
        }
    }

    /// Whether it has no handle to wait for it, and something left to deliver.
    #[inline]
    pub fn is_lingering(&self) -> bool {
        self.ending.linger.is_some() && self.failure.is_none() && {
            let has_said_all = self.ending.fin_posted.is_some()
                && !self.receiver.owes_stop()
                && self.transfers.as_ref().is_none_or(|transfers| !transfers.is_lingering());
            !has_said_all || !self.delivery().1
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

    /// Destroys the paths of one that is closed, and says whether none is left.
    pub fn release_paths(&mut self, env: &mut Env<'_>) -> bool {
        let has_rails = self.transfers.as_ref().is_some_and(|transfers| transfers.has_rails());
        if has_rails || !self.queue_paths().all(|path| path.has_stopped()) {
            return false;
        }
        self.receiver.leave_path(env.budget(self.place));
        self.active
            .take()
            .into_iter()
            .chain(self.spares.drain(..))
            .for_each(|path| path.destroy(env));
        true
    }
}
