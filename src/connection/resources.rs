//! What the connections of one poller share. Each part has a bound that follows from the pool's.

use super::token::Token;
use crate::{
    Result,
    buffers::{Buffer, Gather, Span},
    poller::{Io, OwnerId},
    proto::connection::{Budget, FRAME_SIZE},
    qp::{RingSettings, SharedRing},
};

/// Bytes that are in use, out of a limit for all connections and a lower one for each.
pub(super) struct Allowance {
    used: usize,
    limit: usize,
    each: usize,
}

impl Allowance {
    fn of(pool_limit: usize) -> Self {
        let limit = (pool_limit / 4).min(256 << 20);
        Self { used: 0, limit, each: limit.min(4 << 20) }
    }

    /// Whether a connection that uses `own` bytes may have `more`.
    #[inline]
    pub fn allows(&self, own: usize, more: usize) -> bool {
        own + more <= self.each && self.used + more <= self.limit
    }

    /// Brings one connection's `charge` up to date.
    #[inline]
    pub fn update(&mut self, charge: &mut usize, bytes: usize) {
        self.used = self.used + bytes - std::mem::replace(charge, bytes);
    }
}

pub(super) struct Resources {
    pub owner: OwnerId,
    pub budget: Budget,
    /// Messages that wait to be sent.
    pub queued: Allowance,
    /// Large messages that were fetched before their reader asked.
    pub fetched: Allowance,
    /// It exists while there are connections, on a device that has shared receive queues.
    pub ring: Option<SharedRing>,
    /// Sessions to run in the next turn.
    pub due: Vec<u32>,
    /// Sessions to run when memory has come back.
    pub starved: Vec<u32>,
    /// Kept slices hold so many frames that small messages are copied out of theirs.
    pub compacting: bool,
    frames_until_count: usize,
    pool_frames: usize,
    /// Scratch space for freeing a batch.
    spans: Vec<Span>,
}

impl Resources {
    pub fn new(owner: OwnerId, pool_limit: usize) -> Self {
        let pool_frames = pool_limit / FRAME_SIZE;
        Self {
            owner,
            budget: Budget::new((pool_frames / 8).min(512)),
            queued: Allowance::of(pool_limit),
            fetched: Allowance::of(pool_limit),
            ring: None,
            due: Vec::new(),
            starved: Vec::new(),
            compacting: false,
            frames_until_count: 0,
            pool_frames,
            spans: Vec::new(),
        }
    }

    /// A ring of frames, of `depth` or as many as the pool can spare.
    pub fn ring_settings(&self, depth: usize) -> RingSettings {
        let depth = depth.min((self.pool_frames / 4).max(3));
        RingSettings { size: FRAME_SIZE, depth, refill: None }
    }

    /// The pool ran out, and nothing has come back since.
    #[inline]
    pub fn is_dry(&self) -> bool {
        !self.starved.is_empty()
    }
}

/// What a session works with, for the length of one call.
pub(super) struct Env<'a> {
    pub io: &'a mut Io,
    pub shared: &'a mut Resources,
}

impl Env<'_> {
    /// The shared receive queue, which is made for its first member.
    pub fn shared_ring(&mut self, settings: RingSettings) -> Result<&mut SharedRing> {
        let ring = match self.shared.ring.take() {
            Some(ring) => ring,
            None => {
                SharedRing::new(self.io, settings, Token::SharedRing.target(self.shared.owner))?
            }
        };
        Ok(self.shared.ring.insert(ring))
    }

    /// With the last member, all its frames go back to the pool.
    pub fn leave_shared_ring(&mut self, session: u32) {
        self.shared.ring.iter_mut().for_each(|ring| ring.leave(session));
        if let Some(ring) = self.shared.ring.take_if(|ring| !ring.has_members()) {
            ring.destroy(self.io);
        }
    }

    /// A buffer, if the pool has one now.
    pub fn try_alloc(&self, size: usize) -> Option<Buffer> {
        self.io.allocator.take(size).ok().flatten()
    }

    /// Frees messages that have been copied.
    #[inline]
    pub fn free(&mut self, messages: impl ExactSizeIterator<Item = impl Gather>) {
        if messages.len() > 0 {
            self.io.allocator.free_lists(messages, &mut self.shared.spans);
        }
    }

    /// Counts now and then how much of the pool lies in frames.
    pub fn note_frames_posted(&mut self, count: usize) {
        let shared = &mut *self.shared;
        if let Some(left) = shared.frames_until_count.checked_sub(count) {
            return shared.frames_until_count = left;
        }
        let compacting = !self.io.allocator.has_spare(0);
        if std::mem::replace(&mut shared.compacting, compacting) != compacting {
            crate::log::debug!(compacting, "whether small messages are copied out of their frames");
        }
        shared.frames_until_count = (shared.pool_frames / 32).min(1024);
    }

    /// The message in a buffer of its own size, so that keeping it does not keep a whole frame.
    #[cold]
    pub fn compact(&self, message: Buffer) -> Buffer {
        let is_small = message.len() <= FRAME_SIZE / 2;
        let Some(mut copy) = is_small.then(|| self.try_alloc(message.len())).flatten() else {
            return message;
        };
        copy.extend_from_slice(&message);
        copy
    }
}
