//! Handing messages to the program.

use super::{super::resources::Env, state::Session};
use crate::{Result, buffers::Buffer, proto::connection::Next};

/// A reader that hands replies to other tasks lets them run after so many. Their next requests then
/// keep the peer busy while it goes on, where one large batch would have each end wait for the other.
const REPLIES_A_RUN: u64 = 32;

impl Session {
    /// Puts the next message into the empty `slot`, or leaves that empty at the end. Without an outcome,
    /// the future that is being polled waits.
    ///
    /// A buffer that is returned is moved several times, and each move of a value that was just written
    /// stalls the core.
    #[inline(always)]
    pub fn recv(&mut self, env: &mut Env<'_>, slot: &mut Option<Buffer>) -> Option<Result<()>> {
        if self.receiver.is_idle() {
            env.io.waiters.register(&mut self.readers);
            return None;
        }
        let Some(len) = self.receiver.take_at_hand(slot, env.budget(self.place)) else {
            return self.recv_other(env, slot);
        };
        self.on_message_read(env, len);
        Some(Ok(()))
    }

    #[inline(always)]
    fn on_message_read(&mut self, env: &mut Env<'_>, len: usize) {
        self.on_read(env, 1, len);
        if self.counters.messages_received.is_multiple_of(REPLIES_A_RUN) {
            self.end_run(env);
        }
    }

    #[inline(never)]
    fn end_run(&mut self, env: &mut Env<'_>) {
        let sent = self.counters.messages_sent;
        let is_conversation =
            sent - std::mem::replace(&mut self.sent_before_run, sent) >= REPLIES_A_RUN / 2;
        if is_conversation && self.sender.unsent() == 0 && !self.receiver.is_all_read() {
            env.io.spend_all_budget();
        }
    }

    #[inline(never)]
    fn recv_other(&mut self, env: &mut Env<'_>, slot: &mut Option<Buffer>) -> Option<Result<()>> {
        match self.receiver.take_other(env.budget(self.place)) {
            Next::Small(message) => self.on_message_read(env, slot.insert(message).len()),
            Next::Large(message) => {
                self.update_charges(env);
                let fetches = &self.receiver.fetches;
                if fetches.has_unstarted() && fetches.has_complete() {
                    self.run_soon(env);
                } else if fetches.has_unstarted() {
                    // Fetching goes on while the reader is busy with this one.
                    self.progress(env, false);
                }
                self.on_read(env, 1, slot.insert(message).len());
            }
            Next::End => return Some(Ok(())),
            Next::Broken => return self.failure.clone().map(Err),
            Next::Fetching => return self.wait(env, slot),
        }
        Some(Ok(()))
    }

    /// Waits for the rest of a large message.
    fn wait(&mut self, env: &mut Env<'_>, slot: &mut Option<Buffer>) -> Option<Result<()>> {
        env.io.waiters.register(&mut self.readers);
        let is_fetching = self.active.as_ref().is_some_and(|path| path.is_fetching());
        if is_fetching && !self.receiver.fetches.is_filling() {
            return None;
        }
        if self.failure.is_none() {
            self.progress(env, false);
        }
        // That may have read the socket.
        if self.receiver.fetches.has_complete() {
            return self.recv(env, slot);
        }
        self.failure.clone().map(Err)
    }

    /// Appends up to `limit` messages, and says how many: 0 at the end.
    #[inline]
    pub fn recv_batch(
        &mut self,
        env: &mut Env<'_>,
        messages: &mut Vec<Buffer>,
        limit: usize,
    ) -> Option<Result<usize>> {
        let before = messages.len();
        while let left @ 1.. = limit - (messages.len() - before) {
            let count = messages.len();
            if let Some(bytes) = self.receiver.take_packed(left, messages, env.budget(self.place)) {
                self.on_read(env, messages.len() - count, bytes);
                continue;
            }
            let mut slot = None;
            match (self.recv(env, &mut slot), slot) {
                (_, Some(message)) => messages.push(message),
                // An error or the end comes again in the next call.
                _ if count > before => break,
                (outcome, _) => return outcome.map(|end| end.map(|()| 0)),
            }
        }
        Some(Ok(messages.len() - before))
    }

    #[inline]
    fn on_read(&mut self, env: &mut Env<'_>, messages: usize, bytes: usize) {
        self.counters.messages_received += messages as u64;
        self.counters.bytes_received += bytes as u64;
        if self.receiver.owes_credits() {
            self.widen_window(env);
        }
    }

    #[inline(never)]
    fn widen_window(&mut self, env: &mut Env<'_>) {
        // Many connections say one thing and then lie idle.
        if self.counters.messages_received > 1 {
            self.receiver.window.widen(env.budget(self.place));
        }
        self.send_credits(env);
    }
}
