//! A peer that takes nothing, or a program that reads nothing, must not hold up the pool or the other
//! end. Such a session buffers in ordinary memory, about as much as a socket does.

use super::{super::resources::Env, state::Session};
use crate::buffers::Gather;
use std::time::Duration;

/// Work that has not moved for so long has stalled.
const STALL: Duration = Duration::from_millis(5);

impl Session {
    /// Starts the timer if work waits, and ends a stall that has moved.
    pub(super) fn watch_for_stall(&mut self, env: &mut Env<'_>) {
        let (movement, [to_send, to_read]) = (self.movement(), self.waiting());
        let stall = &mut self.stall;
        stall.of_sending &= movement[0] == stall.movement[0];
        stall.of_reading &= movement[1] == stall.movement[1];
        if stall.deadline.is_none()
            && ((to_send && !stall.of_sending) || (to_read && !stall.of_reading))
        {
            (stall.deadline, stall.movement) = (Some(env.io.now() + STALL), movement);
        }
        if let Some(deadline) = stall.deadline {
            self.run_by(env, deadline);
        }
    }

    pub(super) fn on_stall_timer(&mut self, env: &mut Env<'_>) {
        let (movement, [to_send, to_read]) = (self.movement(), self.waiting());
        let stall = &mut self.stall;
        if stall.deadline.take_if(|at| *at <= env.io.now()).is_some() {
            stall.of_sending = to_send && movement[0] == stall.movement[0];
            stall.of_reading = to_read && movement[1] == stall.movement[1];
            self.relieve_pool(env);
        }
    }

    /// The memory of what waits to be sent.
    #[inline]
    pub(super) fn unsent_bytes(&self) -> usize {
        self.sender.queued_bytes() + self.stream.as_ref().map_or(0, |stream| stream.unwritten())
    }

    /// Whether something waits for the peer, and whether something waits for the reader.
    fn waiting(&self) -> [bool; 2] {
        let is_readable = self.stream.as_ref().is_some_and(|stream| stream.can_read());
        [self.unsent_bytes() > 0, self.receiver.fetches.has_unstarted() || is_readable]
    }

    fn movement(&self) -> [u64; 2] {
        let written = self.stream.as_ref().map_or(0, |stream| stream.written);
        [self.sender.movement()[0] + written, self.counters.messages_received]
    }

    /// Moves what is queued out of a pool that is short, unless that is about to leave anyway.
    pub(super) fn relieve_pool(&mut self, env: &mut Env<'_>) {
        if self.unsent_bytes() > 0
            && (self.stall.of_sending || env.io.allocator.has_waiters())
            && env.check_pool()
        {
            self.sender.replace_parts(|part| env.io.allocator.move_out(part));
            let unwritten = self.stream.iter_mut().flat_map(|stream| stream.parts_mut());
            unwritten.for_each(|part| env.io.allocator.move_out(part));
            if self.stall.of_sending {
                env.io.waiters.notify_up_to(&mut self.room_waiters, u64::MAX);
            }
        }
    }

    /// Likewise for messages that wait for room in the queue, whose futures the above wakes.
    #[cold]
    pub fn relieve_pool_of<'a>(
        &self,
        env: &mut Env<'_>,
        messages: impl IntoIterator<Item = &'a mut (impl Gather + 'a)>,
    ) {
        if self.stall.of_sending && env.check_pool() {
            messages.into_iter().for_each(|message| env.io.allocator.move_out(message));
        }
    }

    /// Whether a message that is being queued is to go into ordinary memory. A software fabric keeps
    /// what is in flight until the peer's process takes it, so there that would be too late afterwards.
    #[inline]
    pub(super) fn avoids_pool(&self, env: &mut Env<'_>) -> bool {
        (self.stall.of_sending || !env.io.allocator.locks_memory()) && env.check_pool()
    }
}
