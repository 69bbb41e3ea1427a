//! All the synchronisation between the two ends of a link.
//!
//! Each end owns a *half*: control words and a ring, which only it writes. A driver also owns a
//! *bell*, which its peers ring. Memory is reached through [`Words`], so that loom can stand in.

#[cfg(all(test, verbline_loom))]
mod loom_tests;

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

/// Shared memory as atomic words, named by their offset in bytes.
pub(super) trait Words {
    /// The bytes in one lap of a ring: a power of two.
    const LAP: usize = LAP;

    fn load(&self, at: usize, order: Ordering) -> u64;
    fn store(&self, at: usize, value: u64, order: Ordering);
    fn swap(&self, at: usize, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, at: usize, value: u64, order: Ordering);
    fn fence(order: Ordering);
}

/// What is wrong with something that the peer wrote.
pub(super) type Fault = &'static str;

pub(super) const WORD: usize = 8;
pub(super) const LINE: usize = 64;
pub(super) const LAP: usize = 128 << 10;
/// A batch is published at this size, so that the peer starts on it while the next is written.
const USUAL_BATCH: usize = 4 << 10;
/// A batch never wraps: it runs past the end of the lap, by up to this much.
pub(super) const LARGEST_BATCH: usize = (16 << 10) + LINE;
pub(super) const HALF_LEN: usize = RING + LAP + LARGEST_BATCH;

// Words that change at different times lie two cache lines apart.
pub(super) const STATE: usize = 0;
const WATCH: usize = 8;
pub(super) const CONSUMED: usize = 128;
pub(super) const ACCEPTED: usize = 136;
pub(super) const CREDIT: usize = 256;
pub(super) const RING: usize = 512;

/// The high half of the header of a batch that starts at `position`.
#[inline]
fn tag(position: u64) -> u64 {
    (position / LINE as u64) & 0x7fff_ffff | 0x8000_0000
}

#[inline]
fn offset<W: Words>(position: u64) -> usize {
    RING + position as usize % W::LAP
}

/// The bytes that a batch with `len` bytes of records takes up.
#[inline]
fn lines(len: usize) -> u64 {
    ((WORD + len + LINE - 1) & !(LINE - 1)) as u64
}

/// Packs records into batches. A batch starts on a cache line, with a header that publishes it.
#[derive(Default)]
pub(super) struct Writer {
    /// The position of the open batch.
    start: u64,
    /// The bytes of records in it, and how many it may have.
    filled: usize,
    room: usize,
    /// How far the peer had read when last seen.
    consumed: u64,
    unannounced: bool,
}

impl Writer {
    /// The offset for a record of `len` bytes, a multiple of 8, unless the ring is full.
    #[inline]
    pub fn reserve<W: Words>(
        &mut self,
        own: &W,
        other: &W,
        len: usize,
    ) -> Result<Option<usize>, Fault> {
        if !self.has_room(own, other, len)? {
            return Ok(None);
        }
        let (at, _) = self.space::<W>();
        self.fill(len);
        Ok(Some(at))
    }

    /// The offset and the length of the room that is left in the open batch.
    #[inline]
    pub fn space<W: Words>(&self) -> (usize, usize) {
        (offset::<W>(self.start) + WORD + self.filled, self.room - self.filled)
    }

    /// Adds the first `len` bytes of that room to the batch.
    #[inline]
    pub fn fill(&mut self, len: usize) {
        self.filled += len;
    }

    #[inline]
    pub fn has_room<W: Words>(&mut self, own: &W, other: &W, len: usize) -> Result<bool, Fault> {
        Ok(self.filled + len <= self.room || self.make_room(own, other, len)?)
    }

    #[inline(never)]
    fn make_room<W: Words>(&mut self, own: &W, other: &W, len: usize) -> Result<bool, Fault> {
        self.publish(own);
        if self.free::<W>() < len {
            let consumed = other.load(CONSUMED, Acquire);
            if !(self.consumed..=self.start).contains(&consumed)
                || !consumed.is_multiple_of(LINE as u64)
            {
                return Err("it claims to have read what was not written");
            }
            self.consumed = consumed;
        }
        self.room = self.free::<W>().min(len.clamp(USUAL_BATCH - WORD, LARGEST_BATCH - WORD));
        Ok(len <= self.room)
    }

    /// Room for records, sparing this batch's header and the line of the next one's.
    #[inline]
    fn free<W: Words>(&self) -> usize {
        (W::LAP - (self.start - self.consumed) as usize).saturating_sub(LINE + WORD)
    }

    /// Publishes the open batch. [`Self::finish`] must follow.
    #[inline(always)]
    pub fn publish<W: Words>(&mut self, own: &W) {
        if self.filled == 0 {
            return;
        }
        let next = self.start + lines(self.filled);
        // The peer looks there next, and a payload of an earlier lap may resemble a header.
        if own.load(offset::<W>(next), Relaxed) >> 32 == tag(next) {
            own.store(offset::<W>(next), 0, Relaxed);
        }
        own.store(offset::<W>(self.start), tag(self.start) << 32 | self.filled as u64, Release);
        (self.start, self.filled, self.unannounced) = (next, 0, true);
        self.room = self.free::<W>().min(USUAL_BATCH - WORD);
    }

    /// Where the published batches end.
    #[inline]
    pub fn position(&self) -> u64 {
        self.start
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.filled > 0 || self.unannounced
    }

    /// Publishes the open batch. True if there is news since the last call: see [`is_awaited`].
    #[inline]
    pub fn finish<W: Words>(&mut self, own: &W) -> bool {
        self.publish(own);
        std::mem::take(&mut self.unannounced)
    }
}

/// Walks the records of the peer's ring.
#[derive(Clone, Copy, Default)]
pub(super) struct Reader {
    /// The position of the batch that is being read or awaited.
    start: u64,
    /// Its length, and the bytes of it that are left; 0 while it is awaited.
    len: usize,
    left: usize,
}

impl Reader {
    /// The offset of the next record and the bytes from there to its batch's end, if there is one.
    #[inline(always)]
    pub fn peek<W: Words>(&mut self, other: &W) -> Result<Option<(usize, usize)>, Fault> {
        let at = offset::<W>(self.start);
        if self.left == 0 {
            let header = other.load(at, Acquire);
            if header >> 32 != tag(self.start) {
                return Ok(None);
            }
            let len = header as u32 as usize;
            if len == 0 || len > LARGEST_BATCH - WORD || !len.is_multiple_of(WORD) {
                return Err("a batch has an impossible length");
            }
            (self.len, self.left) = (len, len);
        }
        Ok(Some((at + WORD + self.len - self.left, self.left)))
    }

    /// Steps over a record, which is no longer than what [`Self::peek`] said was left.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.left -= len;
        if self.left == 0 {
            self.start += lines(self.len);
        }
    }

    /// Where the batches that are read end.
    #[inline]
    pub fn position(&self) -> u64 {
        self.start
    }

    /// Gives those batches back to the peer.
    #[inline]
    pub fn release(&self, own: &impl Words) {
        own.store(CONSUMED, self.start, Release);
    }
}

/// News that an end which has stopped looking at a link wants its bell rung for.
pub(super) mod news {
    pub const CLOSING: u64 = 1;
    pub const MESSAGES: u64 = 2;
    /// Room, credits or acknowledgements.
    pub const PROGRESS: u64 = 4;
}

/// Asks to be rung for some [`news`], or for none. What a later look misses will be rung for.
#[inline]
pub(super) fn watch<W: Words>(own: &W, news: u64) {
    own.store(WATCH, news, Relaxed);
    if news != 0 {
        W::fence(SeqCst);
    }
}

/// Whether the peer must be rung for `news` that has just been written. It is also a full fence.
#[inline]
pub(super) fn is_awaited<W: Words>(other: &W, news: u64) -> bool {
    W::fence(SeqCst);
    other.load(WATCH, Relaxed) & news != 0
}

/// A bit for each link, a summary bit for each word of those, and the number of the driver's sleep.
pub(super) mod bell {
    use super::*;

    /// Links whose slots differ by this share a bit.
    pub const SLOTS: usize = 64 * 64;
    pub const LEN: usize = BITS + SLOTS / 8;
    pub const AWAKE: u64 = 0;
    const SUMMARY: usize = 0;
    const SLEEP: usize = 8;
    const BITS: usize = LINE;

    /// Flags a link, and returns the sleep that its driver must be woken from, or [`AWAKE`].
    ///
    /// No peer may leave the waking to another, which could be stopped before it gets to it.
    pub fn ring<W: Words>(bell: &W, slot: usize) -> u64 {
        let word = slot % SLOTS / 64;
        bell.fetch_or(BITS + word * WORD, 1 << (slot % 64), Release);
        bell.fetch_or(SUMMARY, 1 << word, Release);
        W::fence(SeqCst);
        bell.load(SLEEP, Relaxed)
    }

    /// Unless `sleep` is [`AWAKE`], a ring that a later [`answer`] misses wakes the driver.
    pub fn set_sleep<W: Words>(bell: &W, sleep: u64) {
        bell.store(SLEEP, sleep, Relaxed);
        W::fence(SeqCst);
    }

    #[inline]
    pub fn has_rung(bell: &impl Words) -> bool {
        bell.load(SUMMARY, Relaxed) != 0
    }

    /// Takes the flagged slots.
    pub fn answer(bell: &impl Words, mut flagged: impl FnMut(usize)) {
        for word in ones(bell.swap(SUMMARY, 0, Acquire)) {
            ones(bell.swap(BITS + word * WORD, 0, Acquire))
                .for_each(|bit| flagged(word * 64 + bit));
        }
    }

    fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
            bits &= bits.wrapping_sub(1);
            lowest
        })
    }
}
