//! What the connections of one poller share. Each part has a bound that follows from the pool's.

use super::{counters::PathCounters, offers::Offers, token::Token};
use crate::{
    Result,
    buffers::{Allocator, Buffer, Gather, SharedBuffer, Span},
    poller::{Io, OwnerId},
    proto::connection::{Budget, FRAME_SIZE},
    qp::{RingSettings, SharedRing},
};
use std::{cmp::Reverse, collections::BinaryHeap, time::Instant};

/// The frames that are kept for sending what the device does not know, for when the pool has none.
const BOUNCE_RESERVE: usize = 4;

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

/// Where the frames of one member of the device land.
pub(super) struct Receives {
    pub budget: Budget,
    /// It exists while paths use it, on a device that has shared receive queues.
    pub ring: Option<SharedRing>,
}

/// The place of TCP among the [`Receives`]. It posts none, so its budget has no limit.
pub(super) const ON_STREAM: usize = 0;

pub(super) struct Resources {
    pub owner: OwnerId,
    pub receives: Vec<Receives>,
    pub offers: Offers,
    /// One for each card or fabric that a session has taken.
    pub paths: Vec<PathCounters>,
    /// When sessions have asked to be called.
    timers: BinaryHeap<Reverse<(Instant, u32)>>,
    /// Messages that wait to be sent.
    pub queued: Allowance,
    /// Large messages that were fetched before their reader asked.
    pub fetched: Allowance,
    /// Sessions to run in the next turn.
    pub due: Vec<u32>,
    /// Sessions to run when memory has come back.
    pub starved: Vec<u32>,
    /// One of them waits for a bounce frame, which comes back with a completion.
    pub lacks_bounce_frame: bool,
    /// The pool has nothing to spare, so messages are copied out of their frames as they arrive.
    pub is_short: bool,
    /// The next bounce frame, and whether it came from the reserve. A reserve frame is free again
    /// once no request holds a clone of it.
    bounce_frame: Option<(Buffer, bool)>,
    bounce_reserve: Vec<SharedBuffer>,
    frames_until_count: usize,
    pool_frames: usize,
    /// Scratch space for freeing a batch.
    spans: Vec<Span>,
}

impl Resources {
    pub fn new(owner: OwnerId, allocator: &Allocator) -> Self {
        let (pool_limit, pool_frames) = (allocator.limit(), allocator.limit() / FRAME_SIZE);
        let members = allocator.fabric().each_member().map(|_| (pool_frames / 8).min(512));
        let totals = std::iter::once(usize::MAX / 4).chain(members);
        Self {
            owner,
            receives: totals
                .map(|total| Receives { budget: Budget::new(total), ring: None })
                .collect(),
            offers: Offers::default(),
            paths: Vec::new(),
            timers: BinaryHeap::new(),
            queued: Allowance::of(pool_limit),
            fetched: Allowance::of(pool_limit),
            due: Vec::new(),
            starved: Vec::new(),
            lacks_bounce_frame: false,
            is_short: false,
            bounce_frame: None,
            bounce_reserve: Vec::new(),
            frames_until_count: 0,
            pool_frames,
            spans: Vec::new(),
        }
    }

    #[inline]
    pub fn receives_of(&mut self, member: u8) -> &mut Receives {
        &mut self.receives[1 + usize::from(member)]
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.peek().map(|Reverse((at, _))| *at)
    }

    /// A session whose time has come. It may be another by now, which then finds nothing due.
    #[inline]
    pub fn pop_timer(&mut self, now: Instant) -> Option<u32> {
        self.next_timer().filter(|&at| at <= now)?;
        self.timers.pop().map(|Reverse((_, session))| session)
    }

    /// A ring of frames, of `depth` or as many as the pool can spare.
    pub fn ring_settings(&self, depth: usize) -> RingSettings {
        let depth = depth.min((self.pool_frames / 4).max(3));
        RingSettings { size: FRAME_SIZE, depth, refill: None, is_vital: false }
    }

    /// Gives all back to the pool, once there is no connection.
    pub fn release(&mut self) {
        (self.bounce_frame, self.bounce_reserve) = Default::default();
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
    pub fn set_timer(&mut self, session: u32, at: Instant) {
        self.shared.timers.push(Reverse((at, session)));
        self.io.run_by(self.shared.owner, at);
    }

    #[inline]
    pub fn budget(&mut self, place: usize) -> &mut Budget {
        &mut self.shared.receives[place].budget
    }

    /// A member's shared receive queue, which is made for its first queue pair.
    pub fn shared_ring(&mut self, member: u8, settings: RingSettings) -> Result<&mut SharedRing> {
        let target = Token::SharedRing(member).target(self.shared.owner);
        let place = &mut self.shared.receives_of(member).ring;
        let ring = match place.take() {
            Some(ring) => ring,
            None => self.io.with_member(member, |io| SharedRing::new(io, settings, target))?,
        };
        let ring = place.insert(ring);
        ring.failure().map_or(Ok(ring), Err)
    }

    /// With the last queue pair, all its frames go back to the pool.
    pub fn leave_shared_ring(&mut self, member: u8, token: Token) {
        let ring = &mut self.shared.receives_of(member).ring;
        ring.iter_mut().for_each(|ring| ring.leave(token.encode()));
        if let Some(ring) = ring.take_if(|ring| !ring.has_members()) {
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

    /// Looks at the pool now and then.
    pub fn note_frames_posted(&mut self, count: usize) {
        match self.shared.frames_until_count.checked_sub(count) {
            Some(left) => self.shared.frames_until_count = left,
            None => _ = self.check_pool(),
        }
    }

    /// Whether the pool is short now.
    pub fn check_pool(&mut self) -> bool {
        self.shared.frames_until_count = (self.shared.pool_frames / 32).min(1024);
        self.shared.is_short = self.shared.is_dry() || !self.io.allocator.has_spare(0);
        self.shared.is_short
    }

    /// One of the few frames that progress depends on, so it is registered beside a spent pool.
    pub fn vital_frame(&self) -> Option<Buffer> {
        self.io.allocator.take_vital(FRAME_SIZE).ok()
    }

    pub fn fill_bounce_reserve(&mut self) {
        while self.shared.bounce_reserve.len() < BOUNCE_RESERVE
            && let Some(frame) = self.vital_frame()
        {
            self.shared.bounce_reserve.push(frame.freeze());
        }
    }

    /// Whether [`Self::bounce`] may be called.
    pub fn has_bounce_frame(&mut self) -> bool {
        if self.shared.bounce_frame.is_none() {
            let is_open = !self.shared.is_dry() && !self.io.allocator.has_waiters();
            let pooled = is_open.then(|| self.try_alloc(FRAME_SIZE)).flatten();
            self.shared.bounce_frame = pooled.map(|frame| (frame, false)).or_else(|| {
                self.fill_bounce_reserve();
                let reserve = &mut self.shared.bounce_reserve;
                let free = reserve.iter().position(|frame| frame.0.is_unique())?;
                Some((reserve.swap_remove(free).try_into_mut().ok()?, true))
            });
        }
        self.shared.lacks_bounce_frame |= self.shared.bounce_frame.is_none();
        self.shared.bounce_frame.is_some()
    }

    /// A copy of one frame's bytes in registered memory.
    pub fn bounce<'a>(&mut self, parts: impl IntoIterator<Item = &'a [u8]>) -> SharedBuffer {
        let (mut frame, is_reserve) =
            self.shared.bounce_frame.take().expect("it was asked for first");
        frame.clear();
        parts.into_iter().for_each(|part| frame.extend_from_slice(part));
        let frame = frame.freeze();
        self.shared.bounce_reserve.extend(is_reserve.then(|| frame.clone()));
        frame
    }
}
