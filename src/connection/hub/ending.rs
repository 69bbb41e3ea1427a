//! Flushing, closing, failing, and the slow clock that notices a lost peer.

use super::{Around, Link, link::Phase};
use crate::{
    Error, ErrorKind, Result,
    address::{RemoteAddress, RemoteKey},
    connection::protocol::Frame,
    fabric::Verb,
    poller::{Chain, Engine, Linger, Refusal, Staged},
};
use std::time::{Duration, Instant};

/// How long a dropped connection waits for a peer that takes nothing, while the process lives on.
const LINGER: Duration = Duration::from_secs(60);

/// An empty RDMA WRITE. It needs no key, no receive and no code of the peer's, and its
/// acknowledgement says that all before it has arrived.
struct Probe;

// SAFETY: it names no memory.
unsafe impl Staged for Probe {
    fn stage(&self, chain: &mut Chain) -> Result<(), Refusal> {
        chain.gather(
            &(),
            Verb::Write { address: RemoteAddress::new(0), key: RemoteKey::new(0) },
            0,
            0,
        )
    }
}

#[derive(Default)]
pub(super) struct Ending {
    /// The last message has been queued.
    finishing: bool,
    /// The requests of the main queue pair up to the probe behind `Finish`.
    finish_posted: Option<u64>,
    stop: Option<Frame>,
    peer_stopped: bool,
    /// Requests of the two queue pairs that the peer has read, whatever became of their acknowledgements.
    read_by_peer: [u64; 2],
    handles_lost: u8,
    pub linger: Option<Linger>,
    /// Frames by which the peer showed that it reads.
    pub signs_of_reading: u64,
    read_at_tick: u64,
    posted_at_tick: u64,
    data_frames_at_tick: u64,
}

impl Ending {
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.finishing || self.stop.is_some()
    }
}

/// The messages that a flush waits for.
#[derive(Debug)]
pub(in crate::connection) struct Mark {
    /// Entries of the outbox, and messages of the lane.
    accepted: [u64; 2],
    /// The requests of the two queue pairs that carry them, once they are posted.
    requests: Option<[u64; 2]>,
}

impl Link {
    /// Waits for all that was accepted before the first call with `mark`.
    pub fn flush(
        &mut self,
        around: &mut Around<'_>,
        mark: &mut Option<Mark>,
    ) -> Option<Result<()>> {
        let mark = mark.get_or_insert_with(|| {
            self.wake(around);
            Mark { accepted: [self.outbox.accepted, self.lane.accepted], requests: None }
        });
        if self.outbox.dispatched >= mark.accepted[0] && self.lane.dispatched >= mark.accepted[1] {
            mark.requests.get_or_insert([self.outbox.data_posted, self.lane.posted]);
        }
        let succeeded =
            [around.engine.sends_succeeded(self.main), self.lane.succeeded(around.engine)];
        let read = self.ending.read_by_peer;
        match mark.requests {
            Some(due) if (0..2).all(|at| succeeded[at].max(read[at]) >= due[at]) => {
                return Some(Ok(()));
            }
            None if self.ending.peer_stopped => return Some(Err(peer_stopped())),
            _ => around.engine.enlist(&mut self.outbox.flush_waiters),
        }
        let failure = self.failure.clone()?;
        Some(Err(if self.ending.peer_stopped { peer_stopped() } else { failure }))
    }

    /// Ends the stream after what is queued.
    pub fn finish(&mut self, around: &mut Around<'_>) {
        if !std::mem::replace(&mut self.ending.finishing, true) {
            self.refuse_sends(Error::new(ErrorKind::Closed, "cannot send: this end was shut down"));
            self.wake(around);
        }
    }

    /// Ends the stream, and waits until the peer has all of it.
    pub fn shutdown(
        &mut self,
        around: &mut Around<'_>,
        mark: &mut Option<Mark>,
    ) -> Option<Result<()>> {
        self.finish(around);
        if let Err(error) = self.flush(around, mark)? {
            return Some(Err(error));
        }
        let succeeded = around.engine.sends_succeeded(self.main);
        let arrived = self.ending.finish_posted.is_some_and(|posted| succeeded >= posted);
        if arrived || self.ending.peer_stopped {
            return Some(Ok(()));
        }
        around.engine.enlist(&mut self.outbox.flush_waiters);
        self.failure.clone().map(Err)
    }

    /// Reads no more, and tells the peer.
    pub fn stop_reading(&mut self, around: &mut Around<'_>) {
        let read_all = Some(self.inbox.data_frames).filter(|_| self.inbox.is_all_read());
        self.ending.stop = Some(read_all.map_or(Frame::Stop(None), Frame::stop_after));
        self.discard_inbox(around);
    }

    pub(super) fn on_stop(&mut self, around: &mut Around<'_>, stop: Frame) {
        if stop == Frame::stop_after(self.outbox.data_frames) {
            self.ending.read_by_peer = [self.outbox.data_posted, self.lane.posted];
        }
        self.ending.peer_stopped = true;
        self.refuse_sends(peer_stopped());
        self.discard_outbox(around);
    }

    #[cold]
    pub(super) fn say_goodbye(&mut self, around: &mut Around<'_>) {
        if self.ending.stop.is_some()
            && self.can_post(around)
            && let Some(stop) = self.ending.stop.take()
        {
            self.post(around, stop, ());
        }
        let sent_all = self.outbox.is_empty() && self.lane.has_sent_all(around.engine);
        if self.ending.finishing
            && self.ending.finish_posted.is_none()
            && sent_all
            && self.can_post(around)
        {
            self.post(around, Frame::Finish, ());
            self.probe(around.engine);
            self.ending.finish_posted = Some(self.posted);
        }
    }

    fn probe(&mut self, engine: &mut Engine) {
        self.posted += 1;
        // It is refused only by a queue pair that has failed, which the next run sees.
        let _ = engine.send_detached(self.main, Probe);
    }

    pub(super) fn lose_handle(&mut self, engine: &Engine) {
        self.ending.handles_lost += 1;
        if self.ending.handles_lost == 2 {
            self.phase = Phase::Lingering;
            let linger = Linger::new(LINGER.max(self.peer_timeout), self.progress(engine));
            self.ending.linger.get_or_insert(linger);
        }
    }

    pub(super) fn begin_exit(&mut self, around: &mut Around<'_>) {
        if matches!(self.phase, Phase::Held | Phase::Lingering) {
            if !self.inbox.is_stopped() {
                self.stop_reading(around);
            }
            self.finish(around);
            self.ending.linger = Some(Linger::new(self.peer_timeout, self.progress(around.engine)));
            self.wake(around);
        }
    }

    /// A count that changes when the peer takes something. Heartbeats leave it alone.
    fn progress(&self, engine: &Engine) -> u64 {
        let main = engine.sends_succeeded(self.main).min(self.outbox.data_posted);
        main + self.lane.succeeded(engine) + self.ending.signs_of_reading
    }

    /// Fails a link that has lingered in vain, or else says when to look again.
    pub(super) fn check_linger(&mut self, around: &mut Around<'_>) -> Option<Instant> {
        let (progress, spent) = (self.progress(around.engine), self.is_spent(around.engine));
        let linger = self.ending.linger.as_mut().filter(|_| !spent)?;
        if !linger.has_expired(progress, around.engine.now()) {
            return Some(linger.deadline);
        }
        crate::log::warn!(peer = ?self.addresses.peer, "gave up on what a connection had queued");
        self.fail(around, Error::new(ErrorKind::TimedOut, "the peer has stopped reading"));
        None
    }

    pub(super) fn abort(&mut self, cause: &Error) {
        self.failure = Some(cause.clone());
        self.inbox.abort();
        self.outbox.abort(cause);
    }

    /// Whether a link that lingers has nothing left to deliver.
    pub(super) fn is_spent(&self, engine: &Engine) -> bool {
        let said_all = self.ending.finish_posted.is_some() && self.ending.stop.is_none();
        self.failure.is_some() || (said_all && engine.sends_succeeded(self.main) == self.posted)
    }

    /// The main queue pair has failed. What came before that still counts.
    #[cold]
    pub(super) fn end(&mut self, around: &mut Around<'_>) {
        around.engine.reap_backlog();
        self.take_arrivals(around);
        let Some(cause) = around.engine.failure(self.main) else { return };
        let cause = match cause.kind() {
            ErrorKind::Disconnected => Error::new(
                ErrorKind::PeerLost,
                "the peer went away without closing the connection: it died, or gave up on this end",
            ),
            _ => cause.clone(),
        };
        self.fail(around, cause);
    }

    #[cold]
    pub(super) fn fail(&mut self, around: &mut Around<'_>, cause: Error) {
        if self.failure.is_some() {
            return;
        }
        match cause.kind() {
            ErrorKind::Protocol => {
                crate::log::warn!(peer = ?self.addresses.peer, %cause, "a connection failed")
            }
            _ if self.inbox.is_open() => {
                crate::log::info!(peer = ?self.addresses.peer, %cause, "a connection failed")
            }
            _ => crate::log::debug!(peer = ?self.addresses.peer, "a connection ended"),
        }
        for queue in self.lane.queue.into_iter().chain([self.main]) {
            around.engine.fail(queue, cause.clone());
        }
        self.failure = Some(cause.clone());
        self.refuse_sends(cause);
        self.discard_outbox(around);
        self.break_inbox(around);
    }

    /// Does the slow work if its time is near, and says when to call again.
    pub(super) fn tick(&mut self, around: &mut Around<'_>) -> Instant {
        let now = around.engine.now();
        // A little early, so that the ticks of many links fall together.
        if now + self.tick_interval / 4 >= self.next_tick {
            self.next_tick = now + self.tick_interval;
            if self.failure.is_none()
                && !matches!(self.phase, Phase::Dialling | Phase::Accepting { .. })
            {
                self.keep_alive(around);
            }
        }
        let deadline = match self.phase {
            Phase::Accepting { deadline, .. } => Some(deadline),
            _ => self.ending.linger.map(|linger| linger.deadline),
        };
        match deadline {
            Some(deadline) if deadline > now => return self.next_tick.min(deadline),
            Some(_) => self.wake(around),
            None => {}
        }
        self.next_tick
    }

    fn keep_alive(&mut self, around: &mut Around<'_>) {
        if let Some(cause) = self.lane.queue.and_then(|lane| around.engine.failure(lane)) {
            return around.engine.fail(self.main, cause.clone());
        }
        let frames =
            std::mem::replace(&mut self.ending.data_frames_at_tick, self.outbox.data_frames);
        if frames == self.outbox.data_frames && self.outbox.is_empty() {
            self.give_credits_back(around);
        }
        let settled = around.engine.sends_succeeded(self.main) == self.posted;
        // Credits go back too seldom to show an exiting peer that a slow reader is still at it.
        let read = self.counters.messages_received;
        let has_read = std::mem::replace(&mut self.ending.read_at_tick, read) != read;
        let is_reading = (has_read && !self.inbox.is_all_read()) || self.lane.is_fetching();
        if is_reading && settled && self.inbox.is_open() && self.can_post(around) {
            self.post(around, Frame::Pull(0), ());
        }
        if settled && self.posted == self.ending.posted_at_tick {
            self.probe(around.engine);
            self.inbox.rest();
            self.lane.rest();
        }
        self.ending.posted_at_tick = self.posted;
    }

    fn give_credits_back(&mut self, around: &mut Around<'_>) {
        let wanted = self.outbox.peer_lends && self.outbox.refusal.is_none();
        if wanted && self.outbox.has_spare_credits() && self.can_post(around) {
            let spare = self.outbox.rest();
            self.post(around, Frame::Return(spare as u16), ());
        }
    }
}

#[cold]
fn peer_stopped() -> Error {
    Error::new(ErrorKind::Disconnected, "cannot send: the peer has closed the connection")
}
