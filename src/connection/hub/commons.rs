//! What the connections of one poller share, each part with a bound that follows from the pool's.

use super::{LinkKey, stock::Stock};
use crate::{
    Result,
    connection::protocol::{Budget, FRAME_SIZE},
    memory::{Buffer, Gather, Span},
    poller::{AgentKey, Engine, RingOwner, RingSettings, SharedKey},
};

/// Bytes that are in use, out of a limit for all connections and a lower one for each.
pub(super) struct Allowance {
    pub used: usize,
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
}

pub(super) struct Commons {
    pub agent: AgentKey,
    pub budget: Budget,
    /// Messages that wait to be sent.
    pub queued: Allowance,
    /// Large messages that were fetched before their reader asked.
    pub fetched: Allowance,
    pub shared: Option<Stock>,
    sharers: usize,
    /// Links to run in the next turn.
    pub due: Vec<LinkKey>,
    /// Links to run when memory has come back.
    pub starved: Vec<LinkKey>,
    /// The pool ran out, and nothing has come back since.
    pub dry: bool,
    /// Kept slices hold so many frames that small messages are copied out of theirs.
    pub compacting: bool,
    frames_until_count: usize,
    pool_frames: usize,
    /// Scratch space for freeing a batch.
    spans: Vec<Span>,
}

impl Commons {
    pub fn new(agent: AgentKey, pool_limit: usize) -> Self {
        let pool_frames = pool_limit / FRAME_SIZE;
        Self {
            agent,
            budget: Budget::new((pool_frames / 8).min(512)),
            queued: Allowance::of(pool_limit),
            fetched: Allowance::of(pool_limit),
            shared: None,
            sharers: 0,
            due: Vec::new(),
            starved: Vec::new(),
            dry: false,
            compacting: false,
            frames_until_count: 0,
            pool_frames,
            spans: Vec::new(),
        }
    }

    /// A ring of frames, of `depth` or as many as the pool can spare.
    pub fn ring(&self, depth: usize) -> RingSettings {
        let depth = depth.min((self.pool_frames / 4).max(3));
        RingSettings { size: FRAME_SIZE, depth, refill: None }
    }

    /// The shared receive queue, made for its first user.
    pub fn join_shared(&mut self, engine: &mut Engine, most: usize) -> Result<SharedKey> {
        let key = match self.shared {
            Some(Stock { ring: RingOwner::Shared(key), .. }) => key,
            _ => {
                let ring = self.ring(most.min(4096));
                let key = engine.create_shared(ring)?;
                self.shared = Some(Stock::new(RingOwner::Shared(key), ring.depth));
                key
            }
        };
        self.sharers += 1;
        Ok(key)
    }

    /// With the last connection, all frames go back to the pool.
    pub fn leave_shared(&mut self, engine: &mut Engine) {
        self.sharers -= 1;
        let unused = self.sharers == 0;
        if let Some(Stock { ring: RingOwner::Shared(key), .. }) = self.shared.take_if(|_| unused) {
            engine.close_shared(key);
        }
    }

    #[inline]
    pub fn refill_shared(&mut self, engine: &mut Engine) {
        if !self.dry && self.shared.as_mut().is_some_and(|stock| !stock.refill(engine, 0)) {
            self.run_dry(engine);
        }
    }

    #[cold]
    pub fn run_dry(&mut self, engine: &mut Engine) {
        self.dry = true;
        engine.wake_agent_on_notice(self.agent);
    }

    /// Counts now and then how much of the pool lies in frames.
    #[inline]
    pub fn note_frame_read(&mut self, engine: &Engine) {
        match self.frames_until_count.checked_sub(1) {
            Some(left) => self.frames_until_count = left,
            None => self.count_frames(engine),
        }
    }

    #[cold]
    fn count_frames(&mut self, engine: &Engine) {
        let compacting = engine.allocator().in_use_of(FRAME_SIZE) * 2 > self.pool_frames;
        if std::mem::replace(&mut self.compacting, compacting) != compacting {
            crate::log::debug!(compacting, "whether small messages are copied out of their frames");
        }
        self.frames_until_count = (self.pool_frames / 32).min(1024);
    }

    /// The message in a buffer of its own size, so that keeping it does not keep a whole frame.
    #[cold]
    pub fn compact(engine: &Engine, message: Buffer) -> Buffer {
        let small = message.len() <= FRAME_SIZE / 2;
        let Some(Ok(Some(mut copy))) = small.then(|| engine.allocator().take(message.len())) else {
            return message;
        };
        copy.extend_from_slice(&message);
        copy
    }
}

/// What a link works with.
pub(in crate::connection) struct Around<'a> {
    pub engine: &'a mut Engine,
    pub(super) commons: &'a mut Commons,
}

impl Around<'_> {
    /// Frees messages that have been copied.
    #[inline]
    pub(super) fn free(&mut self, messages: impl ExactSizeIterator<Item = impl Gather>) {
        if messages.len() > 0 {
            self.engine.allocator().free_lists(messages, &mut self.commons.spans);
        }
    }
}
