//! Keeps a short pool from stopping anything. Messages that arrive then go into ordinary memory, and
//! so does what is queued for a peer that takes nothing.

use super::state::{REVIEW_INTERVAL, Shell, State};
use crate::{
    buffers::Gather,
    poller::Io,
    proto::{SOCKET_BUFFER, endpoint::transport::PeerIndex},
};

/// The pool is looked at after a 32nd of it has passed through the endpoint, or so many bytes.
const MOST_UNCHECKED: usize = 4 << 20;

impl State {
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
        let send = self.peers.send_state(index);
        if self.is_short && send.is_held_up() {
            messages.iter_mut().for_each(|message| io.allocator.move_out(message));
        } else {
            send.waits_in_pool = true;
        }
        self.schedule_review(io);
    }
}

/// The bytes of large messages that may wait for one peer.
pub fn large_limit(io: &Io, is_clogged: bool) -> usize {
    (io.allocator.limit() / 4).max(if is_clogged { SOCKET_BUFFER } else { 0 })
}

impl Shell {
    /// Finds the peers that have not taken what was queued at the last review. Their queues leave a
    /// short pool, and so may grow beyond their share of it.
    #[cold]
    pub fn review_backlogs(&mut self, io: &mut Io) {
        let Self { transport, state } = self;
        state.is_short = !io.allocator.has_spare(0);
        for index in state.peers.indices() {
            let Some(send) = &mut state.peers[index].send else { continue };
            // A send that was woken may have been cancelled, and then it wakes no other.
            if send.woken_at.is_some_and(|at| state.clock.now >= at + REVIEW_INTERVAL) {
                send.wake_all(io);
            }
            let (backlog, has_woken) = (&send.outbox.backlog, send.woken_at.is_some());
            // A card finishes a send whatever the peer's process does, however long that takes.
            let is_moving = io.allocator.locks_memory()
                && state.outgoing.of_peer(index).is_some_and(|it| it.is_sending());
            let (is_settled, oldest) = (backlog.is_settled(), backlog.large.oldest());
            let is_clogged = send
                .reviewed
                .replace((backlog.mark(), oldest))
                .is_some_and(|it| !backlog.has_passed(it.0) && it.1 == oldest && !is_moving);
            if is_clogged && state.is_short {
                let in_flight = transport.in_flight(index).flat_map(|payload| &mut payload.parts);
                in_flight.for_each(|part| io.allocator.move_out(part));
                send.outbox.move_out(&io.allocator);
            }
            let was_clogged = std::mem::replace(&mut send.is_clogged, is_clogged);
            if state.is_short && send.is_held_up() && std::mem::take(&mut send.waits_in_pool) {
                send.wake_all(io);
            } else if is_clogged && !was_clogged {
                state.wake_sender(io, index, true);
            }
            if has_woken || !(is_clogged || is_settled) {
                state.schedule_review(io);
            }
        }
    }
}
