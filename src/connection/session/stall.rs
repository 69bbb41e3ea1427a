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
        let [sent, read] = self.movement();
        let stall = &mut self.stall;
        stall.of_sending &= sent == stall.movement[0];
        stall.of_reading &= read == stall.movement[1];
        let is_waiting = (self.sender.queued_bytes() > 0 && !stall.of_sending)
            || (self.receiver.fetches.has_unstarted() && !stall.of_reading);
        if is_waiting && !std::mem::replace(&mut stall.has_timer, true) {
            stall.movement = [sent, read];
            self.path.main.set_deadline(env.io, env.io.now() + STALL);
        }
    }

    pub(super) fn on_stall_timer(&mut self, env: &mut Env<'_>) {
        let [sent, read] = self.movement();
        let stall = &mut self.stall;
        stall.has_timer = false;
        stall.of_sending = self.sender.queued_bytes() > 0 && sent == stall.movement[0];
        stall.of_reading = self.receiver.fetches.has_unstarted() && read == stall.movement[1];
        self.relieve_pool(env);
    }

    fn movement(&self) -> [u64; 2] {
        [self.sender.frames() + self.path.bulk_sends().0, self.counters.messages_received]
    }

    /// Moves what is queued out of a pool that is short, unless that is about to leave anyway.
    pub(super) fn relieve_pool(&mut self, env: &mut Env<'_>) {
        if self.sender.queued_bytes() > 0
            && (self.stall.of_sending || env.io.allocator.has_waiters())
            && env.check_pool()
        {
            self.sender.replace_parts(|part| env.io.allocator.move_out(part));
            if self.stall.of_sending {
                env.io.waiters.notify_up_to(&mut self.room_waiters, u64::MAX);
            }
        }
    }

    /// Likewise for messages that wait for room in the queue, whose futures the above wakes.
    #[cold]
    pub(super) fn relieve_pool_of<'a>(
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
