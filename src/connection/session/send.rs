//! Taking messages from the program: a lone one is posted at once, and a burst is packed.

use super::{
    super::{queue_path::QueuePath, resources::Env, stream::Writer},
    state::{Carrier, Session},
};
use crate::{
    Result,
    buffers::Gather,
    copy::copy_slice,
    proto::connection::{Frame, Header, Shape},
};
use std::collections::VecDeque;

/// A sender that never waits rings the doorbell after so many frames, and polls to hear of credits.
const FRAMES_A_POLL: u8 = 8;
/// And it writes its socket when it has this much.
const WRITE_SIZE: usize = 64 << 10;

/// Where the caller is to copy a long message to, outside the lock.
pub(in crate::connection) enum LongCopy {
    /// The queue has room for it.
    IntoBuffer,
    /// This has its header.
    IntoSocket(Box<Writer>),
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

    /// Takes the message in `slot`, if there is room or `forced`. One that it refuses stays there.
    #[inline(always)]
    pub fn send(
        &mut self,
        env: &mut Env<'_>,
        slot: &mut Option<impl Gather>,
        forced: bool,
    ) -> Option<Result<()>> {
        let message = slot.as_ref().expect("a send is not polled after it was ready");
        let shape = match self.sender.measure(message) {
            Ok(shape) => shape,
            Err(error) => return Some(Err(error)),
        };
        if let Some(room) = self.sender.pack_room(shape.len) {
            message.copy_to(room);
            *slot = None;
        } else if !self.may_post(env, shape) {
            return self.send_through_backlog(env, slot, shape, forced);
        } else if self.burst.is_alone(env.io.turns()) {
            self.post(env, slot);
        } else {
            self.enqueue(env, slot.take()?, shape, false);
        }
        self.count_sent(1, shape.len);
        Some(Ok(()))
    }

    #[cold]
    fn send_through_backlog(
        &mut self,
        env: &mut Env<'_>,
        slot: &mut Option<impl Gather>,
        shape: Shape,
        forced: bool,
    ) -> Option<Result<()>> {
        match self.ready(env) {
            None if !forced => {
                self.relieve_pool_of(env, slot);
                return None;
            }
            refused @ Some(Err(_)) => return refused,
            _ => {}
        }
        let is_alone = self.is_alone(env);
        self.enqueue(env, slot.take()?, shape, is_alone);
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
                self.on_queued(env);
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

    /// Sends a copy of at most a frame's bytes, which is made under the poller's lock.
    #[inline]
    pub fn send_copy(&mut self, env: &mut Env<'_>, bytes: &[u8]) -> Option<Result<()>> {
        if let Err(error) = self.sender.check_len(bytes.len()) {
            return Some(Err(error));
        }
        let Some(room) = self.sender.pack_room(bytes.len()) else {
            return self.send_own_copy(env, bytes);
        };
        copy_slice(bytes, room);
        self.count_sent(1, bytes.len());
        Some(Ok(()))
    }

    #[inline(never)]
    fn send_own_copy(&mut self, env: &mut Env<'_>, bytes: &[u8]) -> Option<Result<()>> {
        let buffer = self.ready(env)?.and_then(|()| {
            let pooled = (!env.shared.is_short).then(|| env.try_alloc(bytes.len())).flatten();
            pooled.map_or_else(|| env.io.allocator.take_spare_or_overflow(bytes.len()), Ok)
        });
        Some(buffer.and_then(|mut buffer| {
            buffer.extend_from_slice(bytes);
            self.send(env, &mut Some(buffer), true).expect("a forced send does not wait")
        }))
    }

    /// Makes room for `len` bytes that are too many to copy under the lock.
    pub fn admit_copy(&mut self, env: &mut Env<'_>, len: usize) -> Option<Result<LongCopy>> {
        let ready =
            self.sender.check_len(len).map_or_else(|error| Some(Err(error)), |()| self.ready(env));
        if let Err(error) = ready? {
            return Some(Err(error));
        }
        if self.carrier != Carrier::Stream || (len < WRITE_SIZE && !self.is_alone(env)) {
            return Some(Ok(LongCopy::IntoBuffer));
        }
        self.transmit(env, true);
        let is_backed_up = self.unsent_bytes() > 0;
        if is_backed_up
            && self.sent_with_long_copy == self.counters.messages_sent
            && !self.stall.of_sending
        {
            // To queue a copy behind the last would only cost the time to make it.
            self.ring_doorbell(env);
            self.watch_for_stall(env);
            env.io.waiters.register(&mut self.watchers);
            return None;
        }
        self.sent_with_long_copy = self.counters.messages_sent + 1;
        let stream =
            self.stream.as_ref().filter(|it| it.can_write() && it.unwritten() < WRITE_SIZE);
        if !stream.is_some_and(|stream| self.sender.try_write_alone(stream.frames + 1, len)) {
            return Some(Ok(LongCopy::IntoBuffer));
        }
        let header = Header { frame: Frame::Message, credits: self.grant(env) };
        self.count_sent(1, len);
        let writer = self.stream.as_mut().and_then(|stream| stream.lend_writer_for(header, len));
        Some(Ok(LongCopy::IntoSocket(writer.expect("the stream can write"))))
    }

    /// Sends all that has a credit within this call, the open pack too.
    pub fn push(&mut self, env: &mut Env<'_>) {
        if self.failure.is_none() {
            self.transmit(env, true);
            self.ring_doorbell(env);
            self.burst.resume();
            // Credits or completions that are there already would let the rest go.
            let is_full =
                |path: &QueuePath| self.sender.unsent() > 0 || path.main.sends.room() == 0;
            env.io.wants_poll |= self.active.as_ref().is_some_and(is_full);
        }
    }

    #[inline]
    pub(super) fn count_sent(&mut self, messages: usize, bytes: usize) {
        self.counters.messages_sent += messages as u64;
        self.counters.bytes_sent += bytes as u64;
    }

    /// Whether the next message has no company in sight, and so should leave within its call.
    #[inline]
    pub(super) fn is_alone(&mut self, env: &Env<'_>) -> bool {
        self.sender.unsent() == 0
            && match self.carrier {
                Carrier::Stream => {
                    self.burst.is_alone_on_stream(env.io.turns(), self.counters.messages_sent)
                }
                _ => self.burst.is_alone(env.io.turns()),
            }
    }

    #[inline]
    pub(super) fn take_message(
        &mut self,
        env: &mut Env<'_>,
        message: impl Gather,
        shape: Shape,
        is_alone: bool,
    ) {
        match is_alone && self.may_post(env, shape) {
            true => self.post(env, &mut Some(message)),
            false => self.enqueue(env, message, shape, is_alone),
        }
    }

    /// Whether a message could go to a queue pair as it is, with a credit and nothing ahead of it.
    #[inline(always)]
    fn may_post(&self, env: &Env<'_>, shape: Shape) -> bool {
        self.carrier == Carrier::Queue
            && self.sender.may_send_alone()
            && self.active.as_ref().is_some_and(QueuePath::has_room)
            && (shape.whole && shape.is_registered && !env.shared.is_short)
    }

    #[inline(always)]
    fn post(&mut self, env: &mut Env<'_>, slot: &mut Option<impl Gather>) {
        let header = Header { frame: Frame::Message, credits: self.grant(env) };
        let (Some(path), Some(message)) = (&mut self.active, &*slot) else { return };
        let request = path.main.sends.queued() + 1;
        self.sender.send_alone(request, message);
        if let Some(message) = slot.take() {
            path.post_now(env.io, header, message);
        }
        self.sender.on_sent_alone(request, path.main.sends.succeeded());
        self.burst.resume();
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
        }
        if !is_alone {
            return self.on_queued(env);
        }
        self.push(env);
        if self.sender.is_busy() || self.sender.has_large() {
            self.run_soon(env);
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
        true
    }

    fn on_queued(&mut self, env: &mut Env<'_>) {
        self.transmit(env, false);
        self.run_soon(env);
        let Some(path) = &mut self.active else {
            return self.stream.iter_mut().for_each(|it| it.is_due |= it.unwritten() >= WRITE_SIZE);
        };
        self.frames_since_poll = (self.frames_since_poll + 1) % FRAMES_A_POLL;
        if self.frames_since_poll == 0 {
            path.main.ring_doorbell(env.io);
            env.io.wants_poll = true;
        }
    }
}
