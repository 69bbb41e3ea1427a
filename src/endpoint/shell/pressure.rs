//! Keeps a short pool from stopping anything. Messages that arrive then go into ordinary memory, and
//! so does what is queued for a peer that takes nothing.

use super::{channels::Direction, peers::REVIEW_INTERVAL, state::Shell};
use crate::{buffers::Gather, poller::Io, proto::endpoint::transport::PeerIndex};

/// The pool is looked at after a 32nd of it has passed through the endpoint, or so many bytes.
const MOST_UNCHECKED: usize = 4 << 20;

impl Shell {
    /// Notes that so much of the pool may have been taken up.
    #[inline]
    pub fn note_pool_use(&mut self, io: &mut Io, bytes: usize) {
        match self.unchecked_room.checked_sub(bytes) {
            Some(left) => self.unchecked_room = left,
            None => self.check_pool(io),
        }
    }

    #[cold]
    pub fn check_pool(&mut self, io: &mut Io) {
        self.unchecked_room = (io.allocator.limit() / 32).min(MOST_UNCHECKED);
        self.is_short = !io.allocator.has_spare(0);
        if self.is_short {
            self.schedule_review(io);
        }
    }

    /// Has the `messages` of a send that waits leave a short pool, now or after a review.
    pub fn note_waiting(&mut self, io: &mut Io, index: PeerIndex, messages: &mut [impl Gather]) {
        let work = self.peers.work(index);
        work.has_waiters = true;
        if self.is_short && work.is_held_up() {
            messages.iter_mut().for_each(|message| io.allocator.move_out(message));
        } else {
            work.waits_in_pool = true;
        }
        self.schedule_review(io);
    }

    /// Finds the peers that have not taken what was queued at the last review. Their queues leave a
    /// short pool, and so may grow beyond their share of it.
    #[cold]
    pub fn review_backlogs(&mut self, io: &mut Io) {
        self.is_short = !io.allocator.has_spare(0);
        let now = self.peers.now();
        for index in self.peers.indices() {
            let Some(active) = self.peers.active(index) else { continue };
            let work = &mut active.work;
            // A send that was woken may have been cancelled, and then it wakes no other.
            if work.woken_at.is_some_and(|at| now >= at + REVIEW_INTERVAL) {
                work.wake_all(io);
            }
            let (backlog, has_woken) = (&work.outbox.backlog, work.woken_at.is_some());
            // A card finishes a send whatever the peer's process does, however long that takes.
            let is_moving = io.allocator.locks_memory()
                && self.channels.find(index, Direction::Out).is_some_and(|it| it.1.is_sending());
            let (is_settled, oldest) = (backlog.is_settled(), backlog.large.oldest());
            let before = work.reviewed.replace((backlog.mark(), oldest));
            let is_clogged =
                before.is_some_and(|it| !backlog.has_passed(it.0) && it.1 == oldest && !is_moving);
            if is_clogged && self.is_short {
                work.guard = None;
                let in_flight = active.flight.packets.iter_mut().flat_map(|sent| &mut sent.payload);
                in_flight.for_each(|payload| io.allocator.move_out(&mut payload.parts));
                work.outbox.move_out(&io.allocator);
            }
            let was_clogged = std::mem::replace(&mut work.is_clogged, is_clogged);
            if self.is_short && work.is_held_up() && std::mem::take(&mut work.waits_in_pool) {
                work.wake_all(io);
            } else if is_clogged && !was_clogged {
                self.wake_waiters(io, index, true);
            }
            if has_woken || !(is_clogged || is_settled) {
                self.schedule_review(io);
            }
        }
    }
}
