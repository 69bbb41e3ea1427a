//! Copies to and from a window, whose owner may be using it on another thread.
//!
//! Racing atomics must be of one size. As in `Window`, each byte is reached by its aligned word if
//! all of that is inside the window, and else alone.

use std::{
    mem::MaybeUninit,
    ops::Range,
    sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed},
};

const WORD: usize = 8;

/// A window's bytes.
pub(super) struct AtomicBytes<'a> {
    head: &'a [AtomicU8],
    words: &'a [AtomicU64],
    tail: &'a [AtomicU8],
}

enum Piece<'a> {
    Byte(&'a AtomicU8),
    Part(&'a AtomicU64, Range<usize>),
    Words(&'a [AtomicU64]),
}

impl<'a> AtomicBytes<'a> {
    /// # Safety
    /// The bytes are a whole window, which stays open for `'a`.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        let head = (start.addr().wrapping_neg() % WORD).min(len);
        let (words, tail) = ((len - head) / WORD, (len - head) % WORD);
        // SAFETY: the three lie side by side in the window, and any words are aligned.
        unsafe {
            use std::slice::from_raw_parts;
            Self {
                head: from_raw_parts(start.cast(), head),
                words: if words == 0 { &[] } else { from_raw_parts(start.add(head).cast(), words) },
                tail: from_raw_parts(start.add(len - tail).cast(), tail),
            }
        }
    }

    /// The access that starts at offset `at` and covers up to `len` bytes, and how many it covers.
    #[inline]
    fn piece(&self, at: usize, len: usize) -> (Piece<'a>, usize) {
        let Some(at) = at.checked_sub(self.head.len()) else {
            return (Piece::Byte(&self.head[at]), 1);
        };
        let (index, within) = (at / WORD, at % WORD);
        let Some(word) = self.words.get(index) else {
            return (Piece::Byte(&self.tail[at - self.words.len() * WORD]), 1);
        };
        if within == 0 && len >= WORD {
            let count = (len / WORD).min(self.words.len() - index);
            return (Piece::Words(&self.words[index..][..count]), count * WORD);
        }
        let len = len.min(WORD - within);
        (Piece::Part(word, within..within + len), len)
    }

    pub fn write(&self, mut at: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (piece, len) = self.piece(at, bytes.len());
            let (from, rest) = bytes.split_at(len);
            match piece {
                Piece::Byte(byte) => byte.store(from[0], Relaxed),
                Piece::Part(word, part) => drop(word.fetch_update(Relaxed, Relaxed, |old| {
                    let mut new = old.to_ne_bytes();
                    new[part.clone()].copy_from_slice(from);
                    Some(u64::from_ne_bytes(new))
                })),
                Piece::Words(words) => {
                    for (word, from) in words.iter().zip(from.as_chunks().0) {
                        word.store(u64::from_ne_bytes(*from), Relaxed);
                    }
                }
            }
            (at, bytes) = (at + len, rest);
        }
    }

    /// Appends `len` bytes from offset `at` to `to`.
    pub fn read(&self, mut at: usize, len: usize, to: &mut Vec<u8>) {
        to.reserve(len);
        let end = at + len;
        while at < end {
            let (piece, len) = self.piece(at, end - at);
            match piece {
                Piece::Byte(byte) => to.push(byte.load(Relaxed)),
                Piece::Part(word, part) => to.extend(&word.load(Relaxed).to_ne_bytes()[part]),
                Piece::Words(words) => {
                    let room = to.spare_capacity_mut()[..len].as_chunks_mut().0;
                    for (word, to) in words.iter().zip(room) {
                        *to = word.load(Relaxed).to_ne_bytes().map(MaybeUninit::new);
                    }
                    // SAFETY: the loop has filled so many bytes.
                    unsafe { to.set_len(to.len() + len) };
                }
            }
            at += len;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_stretch_of_any_window_is_copied_exactly_and_by_the_owners_sizes() {
        let source: Vec<u8> = (1..=32).collect();
        for (skew, size) in (0..8).flat_map(|skew| (1..=32).map(move |size| (skew, size))) {
            for (at, len) in (0..size).flat_map(|at| (1..=size - at).map(move |len| (at, len))) {
                let mut memory = [0u64; 5];
                // SAFETY: the window lies in `memory`, which is next used after it.
                let window =
                    unsafe { AtomicBytes::new(memory.as_mut_ptr().cast::<u8>().add(skew), size) };
                let word = (skew + at) / WORD * WORD;
                let is_inside = word >= skew && word + WORD <= skew + size;
                assert_eq!(!matches!(window.piece(at, len).0, Piece::Byte(_)), is_inside);

                window.write(at, &source[..len]);
                let mut back = Vec::new();
                window.read(at, len, &mut back);
                assert_eq!(back, source[..len]);
                let mut expected = [0; 40];
                expected[skew + at..][..len].copy_from_slice(&back);
                assert_eq!(memory.map(u64::to_ne_bytes).concat(), expected);
            }
        }
    }
}
