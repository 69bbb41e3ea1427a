//! Sending and receiving for a protocol that has many exchanges on one connection, where a large
//! message must not hold up the small ones.

use super::{super::resources::Env, progress::MAX_QUEUED, state::Session};
use crate::{
    Result,
    buffers::{Buffer, Gather},
    proto::{Suffix, connection::FRAME_SIZE},
};
use std::any::Any;

/// Up to here, copying a body into one buffer with its suffix is cheaper than a list of two.
const JOINED_UP_TO: usize = 512;

/// When a message is to leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Departure {
    /// Within the call, and with all that waits.
    Now,
    /// In a pack, as others follow.
    Later,
    /// As any other message does: at once, unless it is part of a burst.
    Unknown,
}

impl Session {
    /// Whether a message of `len` bytes would be taken now. If not, the future that is being polled
    /// waits for that. A small one does not wait for the bytes of large ones.
    #[inline]
    pub fn has_room_for(&mut self, env: &mut Env<'_>, len: usize) -> bool {
        if len > FRAME_SIZE {
            return self.ready(env).is_some();
        }
        let has_room = self.sender.unsent() <= MAX_QUEUED || self.has_room(env);
        if !has_room {
            env.io.waiters.register(&mut self.watchers);
        }
        has_room
    }

    /// Copies `body` and `suffix` into the open pack as one message, if that takes them. The caller has
    /// checked their length.
    #[inline]
    pub fn pack_with_suffix(
        &mut self,
        env: &mut Env<'_>,
        body: &impl Gather,
        suffix: &impl Suffix,
    ) -> bool {
        let len = body.byte_len() + suffix.byte_len();
        let is_admitted = body.is_admitted_by(env.io.allocator.domain());
        let Some(room) = is_admitted.then(|| self.sender.pack_room(len)).flatten() else {
            return false;
        };
        join(body, suffix, room);
        self.count_sent(1, len);
        true
    }

    /// Sends them as one message, whether or not there is room. It leaves a body that it has copied.
    #[inline]
    pub fn send_with_suffix(
        &mut self,
        env: &mut Env<'_>,
        slot: &mut Option<impl Gather>,
        suffix: &impl Suffix,
        departure: Departure,
    ) -> Result<()> {
        let body = slot.as_mut().expect("a message is sent once");
        let len = self.sender.measure(body)?.len + suffix.byte_len();
        self.sender.check_len(len)?;
        if let Some(refusal) = self.sender.refusal() {
            return Err(refusal.clone());
        }
        let own = (body as &mut dyn Any).downcast_mut::<Buffer>();
        if let Some(buffer) = own.filter(|buffer| buffer.capacity() >= len) {
            suffix.write(buffer.grow(suffix.byte_len()));
            slot.take().map_or(Ok(()), |body| self.depart(env, body, departure))
        } else if body.byte_len() <= JOINED_UP_TO {
            let mut joined = env.io.allocator.take_for_copy(len)?;
            join(body, suffix, joined.grow(len));
            self.depart(env, joined, departure)
        } else {
            let mut end = env.io.allocator.take_for_copy(suffix.byte_len())?;
            suffix.write(end.grow(suffix.byte_len()));
            slot.take().map_or(Ok(()), |body| self.depart(env, (body, end), departure))
        }
    }

    #[inline]
    fn depart(
        &mut self,
        env: &mut Env<'_>,
        message: impl Gather,
        departure: Departure,
    ) -> Result<()> {
        let shape = self.sender.measure(&message)?;
        let is_alone = match departure {
            Departure::Unknown => self.is_alone(env),
            known => known == Departure::Now,
        };
        self.take_message(env, message, shape, is_alone);
        self.count_sent(1, shape.len);
        Ok(())
    }

    /// Like [`Self::recv_batch`], but small messages go ahead of large ones that are not whole yet.
    #[inline]
    pub fn recv_any(
        &mut self,
        env: &mut Env<'_>,
        messages: &mut Vec<Buffer>,
        limit: usize,
    ) -> Option<Result<usize>> {
        loop {
            let outcome = self.recv_batch(env, messages, limit);
            if matches!(outcome, Some(Ok(_))) || !self.receiver.overtake() {
                return outcome;
            }
        }
    }

    /// Whether large messages travel in one line with the small ones, as on TCP and iWARP.
    pub fn has_one_lane(&self) -> bool {
        self.active.as_ref().is_none_or(|path| path.is_plain)
    }

    pub fn max_recv_size(&self) -> usize {
        self.receiver.max_message_size()
    }
}

#[inline]
fn join(body: &impl Gather, suffix: &impl Suffix, room: &mut [u8]) {
    let (front, back) = room.split_at_mut(body.byte_len());
    body.copy_to(front);
    suffix.write(back);
}
