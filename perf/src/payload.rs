//! What messages hold, and how `--verify` checks it.

use anyhow::{Context, Result, bail};
use std::sync::LazyLock;
use verbline::memory::{Buffer, Pool, SharedBuffer};

/// A prime, so that a block which lands a power of two from its place does not match.
const PERIOD: usize = 65521;
const STAMP_LEN: usize = 8;

/// Two periods of noise, so that one period can be sliced from any offset.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let step = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let bytes = std::iter::successors(Some(1), step).map(|state| (state >> 24) as u8);
    bytes.take(PERIOD).collect::<Vec<_>>().repeat(2)
});

/// The bytes that one message of one lane has: a stamp that names it, then noise that depends on it.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub lane: usize,
    pub number: u64,
}

impl Pattern {
    /// Visits the first `len` bytes in pieces, each with its offset.
    fn each_piece(self, len: usize, mut visit: impl FnMut(usize, &[u8])) {
        let stamp = self.number ^ (self.lane as u64) << 48;
        visit(0, &stamp.to_le_bytes()[..len.min(STAMP_LEN)]);
        let start = (stamp % PERIOD as u64) as usize;
        for offset in (STAMP_LEN..len).step_by(PERIOD) {
            visit(offset, &NOISE[start..][..PERIOD.min(len - offset)]);
        }
    }

    /// Appends `len` bytes.
    pub fn fill(self, buffer: &mut Buffer, len: usize) {
        self.each_piece(len, |_, piece| buffer.extend_from_slice(piece));
    }

    pub fn to_vec(self, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        self.each_piece(len, |_, piece| bytes.extend_from_slice(piece));
        bytes
    }

    pub fn check(self, bytes: &[u8]) -> Result<()> {
        let mut wrong = None;
        self.each_piece(bytes.len(), |offset, piece| {
            let found = &bytes[offset..][..piece.len()];
            if wrong.is_none() && found != piece {
                wrong = found.iter().zip(piece).position(|(a, b)| a != b).map(|at| offset + at);
            }
        });
        let (Self { lane, number }, len) = (self, bytes.len());
        match wrong {
            None => Ok(()),
            Some(..STAMP_LEN) => {
                bail!("another message came in place of number {number} on lane {lane}")
            }
            Some(at) => {
                bail!("message {number} on lane {lane} is wrong at byte {at} of {len}")
            }
        }
    }
}

/// The messages of one size. Unless they are verified, all are the same buffer, as in perftest.
#[derive(Debug)]
pub struct Payloads {
    pool: Pool,
    size: usize,
    /// One for all lanes, one for each, or none if each message is made anew.
    constants: Vec<SharedBuffer>,
}

impl Payloads {
    pub async fn new(pool: &Pool, size: usize, verify: bool) -> Result<Self> {
        let mut payloads = Self { pool: pool.clone(), size, constants: Vec::new() };
        if !verify {
            payloads.constants = vec![payloads.message(Pattern { lane: 0, number: 0 }).await?];
        }
        Ok(payloads)
    }

    /// Has each lane send from its own one of these empty buffers.
    pub fn move_to(&mut self, sources: impl Iterator<Item = Buffer>) {
        let filled = sources.map(|mut source| {
            self.fill(Pattern { lane: 0, number: 0 }, &mut source);
            source.freeze()
        });
        self.constants = filled.collect();
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn are_verified(&self) -> bool {
        self.constants.is_empty()
    }

    #[inline]
    pub async fn message(&self, pattern: Pattern) -> Result<SharedBuffer> {
        match self.constants.get(pattern.lane).or(self.constants.first()) {
            Some(constant) => Ok(constant.clone()),
            None => Ok(self.buffer(pattern).await?.freeze()),
        }
    }

    /// Writes a message into an empty buffer.
    #[inline]
    pub fn fill(&self, pattern: Pattern, buffer: &mut Buffer) {
        match self.constants.first() {
            Some(constant) => buffer.extend_from_slice(constant),
            None => pattern.fill(buffer, self.size),
        }
    }

    /// A buffer of its own that holds `pattern`.
    pub async fn buffer(&self, pattern: Pattern) -> Result<Buffer> {
        let mut buffer = self.pool.alloc(self.size).await?;
        pattern.fill(&mut buffer, self.size);
        Ok(buffer)
    }

    /// Checks the length always, and the bytes if they are verified.
    #[inline]
    pub fn check(&self, pattern: Pattern, bytes: &[u8]) -> Result<()> {
        if bytes.len() != self.size {
            return Err(self.wrong_length(bytes.len()));
        }
        if self.are_verified() { pattern.check(bytes).context("--verify") } else { Ok(()) }
    }

    #[cold]
    fn wrong_length(&self, len: usize) -> anyhow::Error {
        anyhow::anyhow!("a message has {len} bytes, not {}: do both ends have one -s?", self.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATTERN: Pattern = Pattern { lane: 3, number: 70_000 };

    #[test]
    fn a_pattern_of_any_length_passes_its_own_check() {
        for len in [0, 1, 8, 9, PERIOD + 8, PERIOD + 9, 200_000] {
            let bytes = PATTERN.to_vec(len);
            assert_eq!(bytes.len(), len);
            PATTERN.check(&bytes).unwrap();
        }
    }

    #[test]
    fn a_flipped_bit_is_found_where_it_is() {
        for at in [8, PERIOD + 7, PERIOD + 8, 199_999] {
            let mut bytes = PATTERN.to_vec(200_000);
            bytes[at] ^= 1;
            let error = PATTERN.check(&bytes).unwrap_err().to_string();
            assert!(error.contains(&format!("byte {at} ")), "{error}");
        }
    }

    #[test]
    fn the_next_message_or_another_lanes_does_not_pass() {
        assert!(PATTERN.check(&Pattern { number: 70_001, ..PATTERN }.to_vec(1)).is_err());
        assert!(PATTERN.check(&Pattern { lane: 2, ..PATTERN }.to_vec(8)).is_err());
    }
}
