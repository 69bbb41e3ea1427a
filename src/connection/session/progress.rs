//! What the poller brings a session, and the work that follows from it.

use super::{
    super::resources::Env,
    state::{Phase, Session},
};
use crate::{
    Error, ErrorKind, Result,
    buffers::Buffer,
    fabric::Completion,
    poller::{Established, QueueEvent},
    proto::{
        SOCKET_BUFFER,
        connection::{Frame, Header, Hello, Violation},
    },
    qp::Arrival,
};

/// A peer that has heard nothing yet has cause for one control frame of each kind at most.
const MOST_EARLY_CONTROL_FRAMES: usize = 16;
/// The most frames that wait for a credit while credits keep coming.
const MAX_QUEUED: usize = 16;

impl Session {
    /// Takes a frame, and says whether that has left anything for [`Self::progress`].
    #[inline(always)]
    pub fn on_arrival(&mut self, env: &mut Env<'_>, arrival: Arrival) -> bool {
        let level = self.level(env);
        if self.path.supply.shortfall(level, 0).is_some() && !self.is_starved {
            // Refilling can wait until the reader has its message.
            self.run_soon(env);
        }
        let is_usual =
            self.phase != Phase::Dialling && self.failure.is_none() && !env.shared.is_short;
        let outcome = match is_usual && !self.path.supply.is_low(level.posted) {
            true => self.on_frame(env, arrival),
            false => self.on_unusual_arrival(env, arrival).map(|()| true),
        };
        env.io.waiters.notify(&mut self.readers);
        outcome.unwrap_or_else(|error| {
            self.fail(env, error);
            true
        })
    }

    #[cold]
    fn on_unusual_arrival(&mut self, env: &mut Env<'_>, mut arrival: Arrival) -> Result<()> {
        let outcome = match self.phase {
            _ if self.failure.is_some() => Ok(()),
            // Frames can overtake the peer's hello, and wait for it in the queue pair.
            Phase::Dialling => {
                self.path.main.push_arrival(arrival);
                self.check_early_frames(env);
                self.refill(env, 0);
                return Ok(());
            }
            _ => self.copy_frame(env, &mut arrival),
        };
        self.path.repost(env, arrival.buffer);
        outcome
    }

    /// Takes a frame whose buffer cannot be spared.
    fn copy_frame(&mut self, env: &mut Env<'_>, arrival: &mut Arrival) -> Result<()> {
        let bits = self.path.take_header(arrival)?;
        let frame = self.on_header(bits)?;
        if !self.receiver.keeps(frame) {
            return Ok(self.on_other_frame(env, frame, &arrival.buffer)?);
        }
        // Many frames may come at once although the pool has room.
        let spare = (!env.shared.is_short).then(|| env.try_alloc(arrival.buffer.len())).flatten();
        let mut copy = spare.map_or_else(|| env.io.allocator.overflow(arrival.buffer.len()), Ok)?;
        copy.extend_from_slice(&arrival.buffer);
        Ok(self.receiver.keep(frame, copy, &mut env.shared.budget)?)
    }

    fn check_early_frames(&mut self, env: &mut Env<'_>) {
        if self.path.main.arrivals() > self.receiver.window.promised() + MOST_EARLY_CONTROL_FRAMES {
            self.fail(env, Violation("a frame without a credit").into());
        }
    }

    #[inline(always)]
    fn on_frame(&mut self, env: &mut Env<'_>, mut arrival: Arrival) -> Result<bool> {
        let bits = self.path.take_header(&mut arrival)?;
        let Some(credits) = Header::credits_of_message(bits) else {
            return Ok(self.decode_frame(env, bits, arrival.buffer).map(|()| true)?);
        };
        self.sender.on_credits(credits)?;
        self.receiver.keep(Frame::Message, arrival.buffer, &mut env.shared.budget)?;
        Ok(self.sender.is_busy() || self.receiver.is_out_of_credits() || self.phase != Phase::Held)
    }

    #[inline(never)]
    fn decode_frame(
        &mut self,
        env: &mut Env<'_>,
        bits: u32,
        payload: Buffer,
    ) -> Result<(), Violation> {
        let frame = self.on_header(bits)?;
        match self.receiver.keeps(frame) {
            true => self.receiver.keep(frame, payload, &mut env.shared.budget),
            false => self.on_other_frame(env, frame, &payload),
        }
    }

    /// Takes a header's credits, and says what frame it is of.
    fn on_header(&mut self, bits: u32) -> Result<Frame, Violation> {
        let Header { frame, credits } = Header::decode(bits)?;
        self.sender.on_credits(credits).map(|()| frame)
    }

    fn on_other_frame(
        &mut self,
        env: &mut Env<'_>,
        frame: Frame,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let budget = &mut env.shared.budget;
        match frame {
            _ if frame.is_data() => self.receiver.on_data(frame, payload, budget),
            Frame::BulkAddress => self.on_bulk_address(env, payload),
            _ if !payload.is_empty() => Err(Violation("a control frame with a payload")),
            Frame::Cts(count) => {
                self.ending.signs_of_reading += 1;
                (0..count).try_for_each(|_| self.on_cts(env))
            }
            Frame::FragmentCts => self.sender.on_fragment_cts(),
            Frame::Fin => self.receiver.on_fin(budget),
            Frame::Stop(_) => {
                if self.sender.on_stop(frame) {
                    self.ending.read_by_peer = [self.data_posted, self.path.bulk_sends().0];
                }
                Ok(())
            }
            Frame::Return(credits) if self.receiver.is_open() => {
                self.receiver.window.on_return(credits.into(), budget)
            }
            _ => Ok(()),
        }
    }

    /// Takes completions of the main queue pair. Says how many, and whether they leave work.
    #[inline]
    pub fn complete(&mut self, env: &mut Env<'_>, completions: &[Completion]) -> (usize, bool) {
        let count = self.path.main.complete(env.io, completions);
        if self.phase == Phase::Dialling {
            self.check_early_frames(env);
            return (count, true);
        }
        let has_arrivals = self.path.main.arrivals() > 0;
        (count, self.take_arrivals(env) || !has_arrivals || !self.path.main.is_ready())
    }

    #[inline]
    fn take_arrivals(&mut self, env: &mut Env<'_>) -> bool {
        let mut is_more = false;
        while let Some(arrival) = self.path.main.next_arrival(env.io) {
            is_more |= self.on_arrival(env, arrival);
        }
        is_more
    }

    /// Takes an event of the main queue pair.
    pub fn on_event(&mut self, env: &mut Env<'_>, event: QueueEvent) {
        if matches!(event, QueueEvent::Deadline) && self.failure.is_none() {
            self.on_stall_timer(env);
        }
        let has_failed = matches!(event, QueueEvent::Failed(_));
        self.path.main.on_event(env.io, event);
        if let Some(established) = self.path.main.take_established()
            && self.phase == Phase::Dialling
        {
            self.on_answer(env, &established);
        }
        // An event is handled after the completions before it, so no frame is still to come.
        if has_failed {
            self.fail_with_path(env);
        }
    }

    fn on_answer(&mut self, env: &mut Env<'_>, answer: &Established) {
        self.addresses = answer.addresses;
        match Hello::decode(&answer.private_data) {
            Ok(peer) => {
                self.on_hello(peer, true);
                self.phase = Phase::Held;
                self.take_arrivals(env);
            }
            Err(refusal) => self.fail(env, Error::new(ErrorKind::Protocol, refusal.to_string())),
        }
    }

    #[cold]
    fn fail_with_path(&mut self, env: &mut Env<'_>) {
        let Some(cause) = self.path.main.failure() else { return };
        let cause = match cause.kind() {
            ErrorKind::Disconnected if self.phase != Phase::Dialling => Error::new(
                ErrorKind::PeerLost,
                "the peer went away without closing the connection: it died, or gave up on this end",
            ),
            _ => cause.clone(),
        };
        self.fail(env, cause);
    }

    /// Does all that can be done now. The open pack leaves only with `flush`, or else in the next
    /// turn: its sender may be polling in the middle of a burst.
    #[inline(never)]
    pub fn progress(&mut self, env: &mut Env<'_>, flush: bool) {
        // Until the queue pair has stopped, frames that came before its failure may still be polled.
        if self.path.main.stopped().is_some() {
            self.fail_with_path(env);
        }
        if self.path.bulk.is_some()
            && let Err(error) = self.run_bulk(env)
        {
            self.fail(env, error);
        }
        if self.receiver.fetches.has_unstarted()
            && self.failure.is_none()
            && let Err(error) = self.fetch(env)
        {
            self.fail(env, error);
        }
        if self.failure.is_some() {
            // A receive that failed ends the reader's wait.
            return env.io.waiters.notify(&mut self.readers);
        }
        if self.phase == Phase::Dialling {
            return;
        }
        self.transmit(env, flush);
        self.transmit_control(env);
        self.path.queue_pairs_mut().for_each(|pair| pair.ring_doorbell(env.io));
        if self.receiver.owes_credits_for_fragments(&mut env.shared.budget)
            || self.receiver.owes_credits()
            || self.path.plain.as_ref().is_some_and(|it| it.must_speak)
        {
            self.send_credits(env);
        }
        self.refill(env, 0);
        if !flush && self.sender.can_transmit() {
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

    /// Whether the sender may queue another message.
    #[inline]
    pub(super) fn has_room(&self, env: &Env<'_>) -> bool {
        let own = self.sender.queued_bytes();
        own == 0
            || (self.sender.unsent() <= MAX_QUEUED && env.shared.queued.allows(own, 0))
            || (self.stall.of_sending && own < SOCKET_BUFFER)
    }
}
