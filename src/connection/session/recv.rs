//! Handing messages to the program.

use super::{super::resources::Env, state::Session};
use crate::{Result, buffers::Buffer, proto::connection::Next};

/// A reader that hands replies to other tasks lets them run after so many. Their next requests then
/// keep the peer busy while it goes on, where one large batch would have each end wait for the other.
const REPLIES_A_RUN: u64 = 32;

impl Session {
    /// The next message, or `None` at the end. Without an outcome, the future that is being polled
    /// waits.
    #[inline(always)]
    pub fn recv(&mut self, env: &mut Env<'_>) -> Option<Result<Option<Buffer>>> {
        let message = match self.receiver.next(env.budget(self.place)) {
            Next::Message(message) => message,
            Next::Nothing => {
                env.io.waiters.register(&mut self.readers);
                return None;
            }
            other => return self.recv_other(env, other),
        };
        self.on_read(env, 1, message.len());
        self.check_run(env);
        Some(Ok(Some(message)))
    }

    #[inline]
    pub fn is_amid_pack(&mut self) -> bool {
        self.receiver.open_pack().is_some()
    }

    /// The next message, if it [is amid a pack](Self::is_amid_pack).
    #[inline(always)]
    pub fn recv_packed(&mut self, env: &mut Env<'_>) -> Option<Buffer> {
        let message = self.receiver.open_pack()?.take();
        self.counters.messages_received += 1;
        self.counters.bytes_received += message.len() as u64;
        self.check_run(env);
        Some(message)
    }

    #[inline]
    fn check_run(&mut self, env: &mut Env<'_>) {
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
    fn recv_other(&mut self, env: &mut Env<'_>, next: Next) -> Option<Result<Option<Buffer>>> {
        let message = match next {
            Next::Message(message) => message,
            Next::Large(message) => {
                self.update_charges(env);
                let fetches = &self.receiver.fetches;
                if fetches.has_unstarted() && fetches.has_complete() {
                    self.run_soon(env);
                } else if fetches.has_unstarted() {
                    // Fetching goes on while the reader is busy with this one.
                    self.progress(env, false);
                }
                message
            }
            Next::End => return Some(Ok(None)),
            Next::Broken => return self.failure.clone().map(Err),
            Next::Fetching | Next::Nothing => return self.wait(env),
        };
        self.on_read(env, 1, message.len());
        Some(Ok(Some(message)))
    }

    /// Waits for the rest of a large message.
    fn wait(&mut self, env: &mut Env<'_>) -> Option<Result<Option<Buffer>>> {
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
            return self.recv(env);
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
            match self.recv(env) {
                Some(Ok(Some(message))) => messages.push(message),
                // An error or the end comes again in the next call.
                _ if count > before => break,
                outcome => return outcome.map(|end| end.map(|_| 0)),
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
