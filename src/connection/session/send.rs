//! Taking messages from the program: a lone one is posted at once, and a burst is packed.

use super::{super::resources::Env, state::Session};
use crate::{
    Failed, Result,
    buffers::Gather,
    copy::copy_slice,
    proto::connection::{FRAME_SIZE, Frame, Header, Shape},
};
use std::collections::VecDeque;

/// A sender that never waits rings the doorbell after so many frames, and polls to hear of credits.
const FRAMES_A_POLL: u8 = 8;

/// Whether [`Session::pack_copy`] took the bytes.
pub(in crate::connection) enum Copied {
    Packed,
    /// They need a buffer of their own, for which the queue has room.
    NeedsBuffer,
}

impl Session {
    /// Whether a message would be taken now. If not, the future that is being polled waits for that.
    #[inline]
    pub fn ready(&mut self, env: &mut Env<'_>) -> Option<Result<()>> {
        if let Some(refusal) = self.sender.refusal() {
            return Some(Err(refusal.clone()));
        }
        if self.has_room(env) {
            return Some(Ok(()));
        }
        env.io.waiters.register_for(&mut self.room_waiters, 0);
        None
    }

    /// Takes the message in `slot`, if there is room or `forced`.
    #[inline]
    pub fn send<B: Gather>(
        &mut self,
        env: &mut Env<'_>,
        slot: &mut Option<B>,
        forced: bool,
    ) -> Option<Result<(), Failed<B>>> {
        let message = slot.as_ref().expect("a send is not polled after it was ready");
        let shape = match self.sender.measure(message) {
            Ok(shape) => shape,
            Err(error) => return Some(Err(Failed::new(error, slot.take()?))),
        };
        if let Some(room) = self.sender.pack_room(shape.len) {
            message.copy_to(room);
            *slot = None;
        } else {
            match self.ready(env) {
                None if !forced => {
                    self.relieve_pool_of(env, slot);
                    return None;
                }
                Some(Err(error)) => return Some(Err(Failed::new(error, slot.take()?))),
                _ => {}
            }
            let is_alone = self.is_alone(env);
            self.take_message(env, slot.take()?, shape, is_alone);
        }
        self.count_sent(1, shape.len);
        Some(Ok(()))
    }

    /// Takes messages from the front of `batch`, until it is empty or the queue is full.
    #[inline]
    pub fn send_batch<B: Gather>(
        &mut self,
        env: &mut Env<'_>,
        batch: &mut Vec<B>,
        is_alone: &mut Option<bool>,
    ) -> Option<Result<()>> {
        let is_alone = *is_alone.get_or_insert_with(|| self.is_alone(env));
        let is_single = is_alone && batch.len() == 1;
        // The same memory, from whose front messages go without moving the rest.
        let mut rest = VecDeque::from(std::mem::take(batch));
        // Those at the front that are `packed` are freed together.
        let (count, mut packed, mut bytes) = (rest.len(), 0, 0);
        let outcome = loop {
            let (more, more_bytes) = self.sender.pack_many(&rest.make_contiguous()[packed..]);
            (packed, bytes) = (packed + more, bytes + more_bytes);
            let Some(next) = rest.get(packed) else { break Some(Ok(())) };
            let Some(ready) = self.ready(env) else { break None };
            let shape = match ready.and_then(|()| self.sender.measure(next)) {
                Ok(shape) => shape,
                Err(error) => break Some(Err(error)),
            };
            bytes += shape.len;
            if !is_single && self.start_pack(env, next, shape) {
                packed += 1;
            } else {
                env.free(rest.drain(..std::mem::take(&mut packed)));
                self.take_message(env, rest.pop_front()?, shape, is_single);
            }
        };
        *batch = rest.into();
        env.free(batch.drain(..packed));
        self.count_sent(count - batch.len(), bytes);
        if outcome.is_none() {
            self.relieve_pool_of(env, batch);
        } else if is_alone {
            self.push(env);
        }
        outcome
    }

    /// Packs a copy of `bytes` if a pack is open and has room.
    #[inline]
    pub fn pack_copy(&mut self, env: &mut Env<'_>, bytes: &[u8]) -> Option<Result<Copied>> {
        if let Err(error) = self.sender.check_len(bytes.len()) {
            return Some(Err(error));
        }
        let Some(room) = self.sender.pack_room(bytes.len()) else {
            return Some(self.ready(env)?.map(|()| Copied::NeedsBuffer));
        };
        copy_slice(bytes, room);
        self.count_sent(1, bytes.len());
        Some(Ok(Copied::Packed))
    }

    /// Sends a copy of `bytes`, which is made under the poller's lock.
    #[inline]
    pub fn send_copy(&mut self, env: &mut Env<'_>, bytes: &[u8]) -> Option<Result<()>> {
        let buffer = match self.pack_copy(env, bytes)? {
            Ok(Copied::Packed) => return Some(Ok(())),
            Ok(Copied::NeedsBuffer) => {
                let is_small = bytes.len() <= FRAME_SIZE && !env.shared.is_short;
                let pooled = is_small.then(|| env.try_alloc(bytes.len())).flatten();
                pooled.map_or_else(|| env.io.allocator.take_spare_or_overflow(bytes.len()), Ok)
            }
            Err(error) => Err(error),
        };
        Some(buffer.and_then(|mut buffer| {
            buffer.extend_from_slice(bytes);
            Ok(self.send(env, &mut Some(buffer), true).expect("a forced send does not wait")?)
        }))
    }

    /// Sends all that has a credit within this call, the open pack too.
    pub fn push(&mut self, env: &mut Env<'_>) {
        if self.failure.is_none() {
            self.transmit(env, true);
            self.path.main.ring_doorbell(env.io);
            self.burst.resume();
            // Credits or completions that are there already would let the rest go.
            env.io.wants_poll |= self.sender.unsent() > 0 || self.path.main.sends.room() == 0;
        }
    }

    #[inline]
    fn count_sent(&mut self, messages: usize, bytes: usize) {
        self.counters.messages_sent += messages as u64;
        self.counters.bytes_sent += bytes as u64;
    }

    /// Whether the next message has no company in sight, and so should leave within its call.
    #[inline]
    fn is_alone(&mut self, env: &Env<'_>) -> bool {
        self.sender.unsent() == 0 && self.burst.is_alone(env.io.turns())
    }

    #[inline]
    fn take_message(
        &mut self,
        env: &mut Env<'_>,
        message: impl Gather,
        shape: Shape,
        is_alone: bool,
    ) {
        let fits = shape.whole && shape.is_registered && !env.shared.is_short;
        if is_alone && fits && self.path.has_room() && self.sender.try_send_alone() {
            let header = Header { frame: Frame::Message, credits: self.grant(env) };
            self.mark_next_request_as_data();
            self.path.post_now(env.io, header, message);
            self.burst.resume();
        } else {
            self.enqueue(env, message, shape, is_alone);
        }
    }

    #[inline(never)]
    fn enqueue(
        &mut self,
        env: &mut Env<'_>,
        mut message: impl Gather,
        shape: Shape,
        is_alone: bool,
    ) {
        if !self.start_pack(env, &message, shape) {
            if self.avoids_pool(env) {
                env.io.allocator.move_out(&mut message);
            }
            self.sender.push(message, shape);
            self.on_queued(env);
        }
        if is_alone {
            self.push(env);
        }
    }

    /// Starts a new pack with a copy of `message`, unless that is large.
    #[inline(never)]
    fn start_pack(&mut self, env: &mut Env<'_>, message: &impl Gather, shape: Shape) -> bool {
        let Some(size) = self.sender.pack_size_for(shape) else { return false };
        let is_open = !self.avoids_pool(env) && !env.shared.is_dry();
        let pooled = is_open.then(|| env.try_alloc(size)).flatten();
        let Some(frame) = pooled.or_else(|| env.io.allocator.overflow(size).ok()) else {
            return false;
        };
        message.copy_to(self.sender.start_pack(frame, shape.len));
        self.on_queued(env);
        true
    }

    fn on_queued(&mut self, env: &mut Env<'_>) {
        self.transmit(env, false);
        self.run_soon(env);
        self.frames_since_poll = (self.frames_since_poll + 1) % FRAMES_A_POLL;
        if self.frames_since_poll == 0 {
            self.path.main.ring_doorbell(env.io);
            env.io.wants_poll = true;
        }
    }
}
