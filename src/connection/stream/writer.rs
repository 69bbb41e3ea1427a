//! From frames to a socket, gathered from where their bytes lie.

use super::reader::HEADER_LEN;
use crate::{
    buffers::{Allocator, SharedBuffer},
    copy::RawSlice,
    defer::Section,
    fabric::tcp::Socket,
};
use bytes::Buf;
use rustix::io::Errno;
use smallvec::SmallVec;
use std::{collections::VecDeque, io::IoSlice, sync::Arc};

const MOST_PIECES: usize = 64;
/// Up to here, a copy is cheaper than a list for the kernel to walk.
const COPIED_UP_TO: usize = 256;

pub enum Piece {
    /// With how much of it has been written.
    Header([u8; HEADER_LEN], u8),
    Payload(SharedBuffer),
}

impl Piece {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Header(header, written) => &header[usize::from(*written)..],
            Self::Payload(payload) => payload,
        }
    }
}

pub struct Writer {
    socket: Arc<Socket>,
    pub pieces: VecDeque<Piece>,
    headers_written: u64,
    /// Of the last write: the bytes that the socket took, and whether it had room for all.
    pub outcome: Result<usize, Errno>,
    pub is_full: bool,
}

impl Writer {
    pub fn new(socket: Arc<Socket>) -> Self {
        Self { socket, pieces: VecDeque::new(), headers_written: 0, outcome: Ok(0), is_full: false }
    }

    /// The frames that the kernel has whole.
    pub fn frames_written(&self) -> u64 {
        self.headers_written - u64::from(matches!(self.pieces.front(), Some(Piece::Payload(_))))
    }

    /// Writes `payload` behind its pieces, and keeps a copy of what the socket does not take.
    pub fn write_from(&mut self, payload: &[u8], allocator: &Allocator) {
        let _section = Section::enter();
        let rest = &payload[self.write(payload)..];
        if rest.is_empty() {
            return;
        }
        match allocator.take_for_copy(rest.len()) {
            Ok(mut copy) => {
                copy.extend_from_slice(rest);
                self.pieces.push_back(Piece::Payload(copy.freeze()));
            }
            Err(_) => self.outcome = Err(Errno::NOMEM),
        }
    }

    /// Like [`Self::write_from`] for the payload of its only piece, a header. The first of `slices` is
    /// a place for that.
    ///
    /// # Safety
    /// The other slices are readable.
    pub unsafe fn write_raw(&mut self, slices: &mut [RawSlice], allocator: &Allocator) {
        let Some(Piece::Header(header, _)) = self.pieces.pop_back() else { return };
        slices[0] = RawSlice::new(header.as_ptr(), HEADER_LEN);
        // SAFETY: the caller's promise.
        self.outcome = unsafe { self.socket.send_raw(slices) };
        let (written, len) = (self.outcome.unwrap_or(0), RawSlice::total_len(slices));
        self.is_full = written < len;
        match written < HEADER_LEN {
            true => self.pieces.push_back(Piece::Header(header, written as u8)),
            false => self.headers_written += 1,
        }
        if let rest @ 1.. = len - written.max(HEADER_LEN) {
            let Ok(mut copy) = allocator.take_for_copy(rest) else {
                return self.outcome = Err(Errno::NOMEM);
            };
            // SAFETY: the caller's promise.
            unsafe { RawSlice::copy_end(slices, copy.grow(rest)) };
            self.pieces.push_back(Piece::Payload(copy.freeze()));
        }
    }

    /// Makes one system call. Says how much of `more`, which follows its pieces, that has written.
    pub fn write(&mut self, more: &[u8]) -> usize {
        let mut slices = SmallVec::<[_; MOST_PIECES]>::new();
        self.pieces
            .iter()
            .take(MOST_PIECES)
            .for_each(|piece| slices.push(IoSlice::new(piece.bytes())));
        if !more.is_empty() && slices.len() < MOST_PIECES {
            slices.push(IoSlice::new(more));
        }
        let offered = slices.iter().map(|slice| slice.len()).sum();
        self.outcome = if offered <= COPIED_UP_TO {
            let mut joined = SmallVec::<[u8; COPIED_UP_TO]>::new();
            slices.iter().for_each(|slice| joined.extend_from_slice(slice));
            self.socket.send(&[IoSlice::new(&joined)])
        } else {
            self.socket.send(&slices)
        };
        drop(slices);
        let mut left = self.outcome.unwrap_or(0);
        self.is_full = left < offered;
        while let Some(piece) = self.pieces.front_mut() {
            let Some(beyond) = left.checked_sub(piece.bytes().len()) else {
                match piece {
                    Piece::Header(_, written) => *written += left as u8,
                    Piece::Payload(payload) => payload.advance(left),
                }
                return 0;
            };
            left = beyond;
            self.headers_written +=
                u64::from(matches!(self.pieces.pop_front(), Some(Piece::Header(..))));
        }
        left
    }
}
