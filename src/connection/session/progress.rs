//! The work that follows from whatever the poller has brought a session.

use super::{
    super::resources::Env,
    state::{Carrier, Session},
};
use crate::{Result, proto::SOCKET_BUFFER};
use std::time::{Duration, Instant};

/// The most frames that wait for a credit while credits keep coming.
pub(super) const MAX_QUEUED: usize = 16;
/// No event says that the peer's kernel has a socket's last bytes, so it is asked after growing pauses.
const DELIVERY_PAUSES: [Duration; 2] = [Duration::from_micros(250), Duration::from_millis(200)];

impl Session {
    /// Does all that can be done now. The open pack leaves only with `flush`, or else in the next
    /// turn: its sender may be polling in the middle of a burst.
    #[inline(never)]
    pub fn progress(&mut self, env: &mut Env<'_>, flush: bool) {
        if let Err(error) = self.take_stock(env) {
            self.fail(env, error);
        }
        if self.transfers.is_some() {
            self.advance_transfers(env);
        }
        if self.failure.is_some() {
            // A receive that failed ends the reader's wait.
            return env.io.waiters.notify(&mut self.readers);
        }
        self.transmit(env, flush);
        self.transmit_control(env);
        self.ring_doorbell(env);
        if self.transfers.is_some() {
            self.transmit_transfers(env);
        }
        if self.receiver.owes_credits_for_fragments(env.budget(self.place))
            || self.receiver.owes_credits()
        {
            self.send_credits(env);
        }
        self.refill(env, 0);
        if self.active.as_ref().is_some_and(|path| path.owes_count()) {
            self.send_count(env);
        }
        if self.stream.is_some() {
            self.serve_socket(env);
        }
        if !flush && self.carrier == Carrier::Queue && self.sender.can_transmit() {
            self.run_soon(env);
        }
        self.watch_for_stall(env);
        if self.sender.refusal().is_some() {
            env.io.waiters.notify_up_to(&mut self.room_waiters, u64::MAX);
        } else if self.has_room(env) && env.io.waiters.notify_one(&mut self.room_waiters) {
            // One sender a turn, for as long as there is room. The one that was woken may never send.
            self.run_soon(env);
        }
        env.io.waiters.notify(&mut self.watchers);
    }

    #[inline]
    fn take_stock(&mut self, env: &mut Env<'_>) -> Result<()> {
        if self.stream.is_some() && self.must_read() {
            let reader = self.stream.as_mut().and_then(|stream| stream.lend_reader());
            self.call_now(env, reader);
        }
        if self.bulk().is_some() {
            self.run_bulk(env)?;
        }
        self.confirm();
        if self.failure.is_none() && self.needs_steering() {
            self.steer(env)?;
        }
        if self.receiver.fetches.has_unstarted() && self.failure.is_none() {
            self.fetch(env)?;
        }
        Ok(())
    }

    /// Writes once. What is left goes on in the next turn, so that other sessions get theirs.
    fn serve_socket(&mut self, env: &mut Env<'_>) {
        let writer = self.stream.as_mut().and_then(|stream| stream.lend_writer());
        self.call_now(env, writer);
        let must_read = self.must_read();
        let Some(stream) = &mut self.stream else { return self.run_soon(env) };
        stream.is_due = false;
        let has_more =
            stream.unwritten() > 0 || (self.carrier == Carrier::Stream && self.sender.is_ready());
        if must_read || (has_more && stream.can_write()) {
            self.run_soon(env);
        } else if self.carrier == Carrier::Stream && self.ending.fin_posted.is_some() {
            self.await_delivery(env);
        }
    }

    fn await_delivery(&mut self, env: &mut Env<'_>) {
        let Some(stream) = &mut self.stream else { return };
        let is_awaited =
            self.ending.linger.is_some() || Some(stream.delivered()) < self.ending.fin_posted;
        if !is_awaited || stream.check_delivery() {
            return self.ending.next_check = None;
        }
        let (now, [shortest, longest]) = (Instant::now(), DELIVERY_PAUSES);
        let (at, pause) = match self.ending.next_check {
            Some((at, pause)) if at > now => (at, pause),
            Some((_, pause)) => (now + pause, longest.min(pause * 2)),
            None => (now + shortest, shortest),
        };
        self.ending.next_check = Some((at, pause));
        self.run_by(env, at);
    }

    pub fn on_timer(&mut self, env: &mut Env<'_>) {
        if self.timer.take_if(|at| *at <= env.io.now()).is_some() && self.failure.is_none() {
            self.on_stall_timer(env);
            self.must_steer = true;
            self.run_soon(env);
        }
    }

    /// Whether the sender may queue another message.
    #[inline]
    pub(super) fn has_room(&self, env: &Env<'_>) -> bool {
        let own = self.sender.queued_bytes();
        own == 0
            || (self.sender.unsent() <= MAX_QUEUED && env.shared.queued.allows(own, 0))
            || (self.stall.of_sending && own < SOCKET_BUFFER)
    }
}
