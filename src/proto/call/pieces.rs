//! A long body on a path with one lane goes in pieces, between which other messages pass.

use crate::{
    Result,
    buffers::{Allocator, Buffer},
    proto::connection::Violation,
};

/// What holds others up for no longer than a socket's buffer does, and so goes whole.
pub(crate) const WHOLE_UP_TO: usize = 2 << 20;
const LONGEST_PIECE: usize = 1 << 20;

/// The length of the pieces of a body. They are of about one length, so that even the last is a large
/// message: a small one could overtake the others.
pub(crate) fn piece_len(body_len: usize) -> usize {
    body_len.div_ceil(body_len.div_ceil(LONGEST_PIECE))
}

/// The pieces of one body that have arrived.
#[derive(Default)]
pub(crate) struct Joiner(Option<Buffer>);

impl Joiner {
    /// Adds a piece of a body of `total` bytes, which may be at most `limit`.
    pub fn add(&mut self, piece: &[u8], total: u32, limit: usize, pool: &Allocator) -> Result<()> {
        let total = Some(total as usize).filter(|&total| total <= limit);
        let total = total.ok_or(Violation("a body above the agreed limit"))?;
        let body = self.0.take().map_or_else(|| pool.take_spare_or_overflow(total), Ok)?;
        if body.capacity() != total || piece.len() > total - body.len() {
            return Err(Violation("a piece that does not fit its body").into());
        }
        self.0.insert(body).extend_from_slice(piece);
        Ok(())
    }

    /// Ends the body with `last`, and gives all of it, if any piece has come before.
    #[inline]
    pub fn finish(&mut self, last: &[u8]) -> Result<Option<Buffer>, Violation> {
        let Some(mut body) = self.0.take() else { return Ok(None) };
        if body.len() + last.len() != body.capacity() {
            return Err(Violation("pieces that do not add up to their body"));
        }
        body.extend_from_slice(last);
        Ok(Some(body))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::connection::FRAME_SIZE;

    #[test]
    fn no_piece_is_small_enough_to_overtake_another() {
        let mut random = fastrand::Rng::with_seed(1);
        let edges = (2..1024).flat_map(|count| [count << 20, (count << 20) + 1]);
        for len in edges.chain((0..1000).map(|_| random.usize(WHOLE_UP_TO..=1 << 30))) {
            let (piece, last) = (piece_len(len), (len - 1) % piece_len(len) + 1);
            assert!(piece <= LONGEST_PIECE && last > FRAME_SIZE, "{len}: {piece} and {last}");
        }
    }
}
