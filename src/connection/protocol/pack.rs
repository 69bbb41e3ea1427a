//! Several small messages in one frame: runs of equal length, each under a four-byte heading.

use super::Violation;
use crate::{copy::copy_slice, memory::Buffer};

const HEADING: usize = 4;
/// Without it, a frame of empty messages would never fill.
const MAX_MESSAGES: usize = 4096;

/// A pack that is being filled.
pub(crate) struct Packer {
    frame: Buffer,
    /// Where the last run's heading is, and what it will say.
    heading: usize,
    run_len: usize,
    run_count: u16,
    messages: usize,
}

impl Packer {
    /// The longest message that an empty pack of `capacity` bytes takes.
    pub const fn longest(capacity: usize) -> usize {
        capacity - HEADING
    }

    pub fn new(frame: Buffer) -> Self {
        Self { frame, heading: 0, run_len: usize::MAX, run_count: 0, messages: 0 }
    }

    /// Adds a message of `len` bytes, which the caller then writes, unless the pack is full.
    #[inline]
    pub fn add(&mut self, len: usize) -> Option<&mut [u8]> {
        let room = self.frame.capacity() - self.frame.len();
        if len > room || self.messages == MAX_MESSAGES {
            return None;
        }
        if len != self.run_len {
            if len + HEADING > room {
                return None;
            }
            self.end_run();
            (self.heading, self.run_len, self.run_count) = (self.frame.len(), len, 0);
            self.frame.grow(HEADING);
        }
        self.run_count += 1;
        self.messages += 1;
        Some(self.frame.grow(len))
    }

    /// Adds as many of `messages` as fit, while they have bytes, and as many as the last one had.
    /// Says how many that were.
    // On its own it has the registers for a tight loop.
    #[inline(never)]
    pub fn repeat<T>(&mut self, messages: &[T], bytes_of: impl Fn(&T) -> Option<&[u8]>) -> usize {
        let (len, start) = (self.run_len, self.frame.len());
        let mut room = self.frame.grow(self.frame.capacity() - start);
        let mut count = 0;
        for message in messages.iter().take(MAX_MESSAGES - self.messages) {
            let Some(bytes) = bytes_of(message).filter(|bytes| bytes.len() == len) else { break };
            let Some(place) = room.split_off_mut(..len) else { break };
            copy_slice(bytes, place);
            count += 1;
        }
        self.frame.truncate(start + count * len);
        self.run_count += count as u16;
        self.messages += count;
        count
    }

    #[inline]
    fn end_run(&mut self) {
        if self.run_count > 0 {
            let heading = self.run_len as u32 | u32::from(self.run_count) << 16;
            self.frame[self.heading..][..HEADING].copy_from_slice(&heading.to_le_bytes());
        }
    }

    pub fn finish(mut self) -> Buffer {
        self.end_run();
        self.frame
    }
}

/// The length and count of the run at the front.
#[inline]
fn heading(bytes: &[u8]) -> Option<(u16, u16)> {
    let heading = u32::from_le_bytes(*bytes.first_chunk()?);
    Some((heading as u16, (heading >> 16) as u16))
}

/// Checks a pack, and says how many messages it holds.
fn count_messages(mut pack: &[u8], longest: usize) -> Result<usize, Violation> {
    let mut messages = 0;
    loop {
        let (len, count) = heading(pack).ok_or(Violation("a pack that is cut short"))?;
        let (len, count) = (usize::from(len), usize::from(count));
        messages += count;
        if count == 0 || messages > MAX_MESSAGES || len > longest {
            return Err(Violation("a pack with a count or a length out of range"));
        }
        pack = pack[HEADING..].get(len * count..).ok_or(Violation("a pack that is cut short"))?;
        if pack.is_empty() {
            return Ok(messages);
        }
    }
}

/// A checked pack that is being read.
pub(crate) struct Unpacker {
    rest: Buffer,
    run_len: u16,
    run_left: u16,
}

impl Unpacker {
    pub fn new(pack: Buffer, longest: usize) -> Result<Self, Violation> {
        count_messages(&pack, longest)?;
        let mut this = Self { rest: pack, run_len: 0, run_left: 0 };
        this.note_taken(0);
        Ok(this)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.run_left == 0
    }

    #[inline]
    fn note_taken(&mut self, count: u16) {
        self.run_left -= count;
        if self.run_left == 0
            && let Some(run) = heading(&self.rest)
        {
            (self.run_len, self.run_left) = run;
            self.rest.skip(HEADING);
        }
    }

    /// The next message of a pack that is not empty.
    #[inline]
    pub fn take(&mut self) -> Buffer {
        let message = self.rest.split_to(self.run_len.into());
        self.note_taken(1);
        message
    }

    /// Appends up to `limit` messages, and says how many bytes they hold.
    #[inline]
    pub fn take_many(&mut self, mut limit: usize, messages: &mut Vec<Buffer>) -> usize {
        let mut bytes = 0;
        while limit > 0 && !self.is_empty() {
            let count = limit.min(self.run_left.into());
            messages.extend(self.rest.split_run(self.run_len.into(), count as u16));
            bytes += count * usize::from(self.run_len);
            limit -= count;
            self.note_taken(count as u16);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_packed_comes_out_alike_and_frees_its_frame() {
        let device = crate::Device::open("shm").unwrap();
        let mut random = fastrand::Rng::with_seed(2);
        for longest in [0, 1, 3, 64, 2000].repeat(8) {
            let mut packer = Packer::new(device.pool().try_alloc(8192).unwrap());
            let mut sent = Vec::new();
            while let Some(room) = packer.add(random.usize(..=longest)) {
                random.fill(room);
                sent.push(room.to_vec());
                let lengths = [room.len(), room.len(), random.usize(..=longest)];
                let more = lengths.map(|len| vec![random.u8(..); len]);
                sent.extend_from_slice(&more[..packer.repeat(&more, |bytes| Some(bytes))]);
            }
            let pack = packer.finish();
            assert_eq!(count_messages(&pack, longest), Ok(sent.len()));
            let (mut unpacker, mut got) = (Unpacker::new(pack, longest).unwrap(), Vec::new());
            while !unpacker.is_empty() {
                match random.usize(..9) {
                    0 => got.push(unpacker.take()),
                    limit => _ = unpacker.take_many(limit, &mut got),
                }
            }
            assert_eq!(got, sent);
            drop(unpacker);
            device.pool().free_batch(&mut got);
            assert_eq!(device.pool().usage().in_use, 0);
        }
    }

    #[test]
    fn a_pack_that_is_cut_padded_or_over_a_limit_is_refused() {
        let pack = [2, 0, 2, 0, 1, 2, 3, 4];
        assert_eq!(count_messages(&pack, 2), Ok(2));
        assert!(count_messages(&pack, 1).is_err());
        assert!((0..pack.len()).all(|len| count_messages(&pack[..len], 2).is_err()));
        assert!(count_messages(&[&pack[..], &[0; 4]].concat(), 2).is_err());
        assert!(count_messages(&[0, 0, 0xff, 0xff], 2).is_err());
    }
}
