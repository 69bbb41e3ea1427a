//! From a socket to frames.
//!
//! Small frames are read many at a time into one buffer, and are slices of it. A frame that is not
//! whole by then gets a buffer of its own, into which the rest of it is read.

use crate::{
    Error, ErrorKind, Result,
    buffers::{Allocator, Buffer},
    fabric::tcp::Socket,
    proto::{
        connection::{FRAME_SIZE, Frame, Header, Violation},
        transfer,
    },
};
use bytes::Buf;
use rustix::io::Errno;
use std::{collections::VecDeque, sync::Arc};

/// A header's 32 bits, and the length of the payload.
pub const HEADER_LEN: usize = 8;
/// What is read at once from a busy socket. Otherwise it is a frame's size, as a message that is
/// kept keeps all of its buffer.
const CHUNK: usize = 64 << 10;

pub struct Reader {
    socket: Arc<Socket>,
    longest: usize,
    header: [u8; HEADER_LEN],
    header_len: usize,
    /// The frame that is arriving. Its buffer's capacity is its length.
    pub partial: Option<(u32, Buffer)>,
    pub frames: VecDeque<(u32, Buffer)>,
    chunk_size: usize,
    last_len: usize,
    /// Of the last read: the bytes that it got, and whether it left the socket empty.
    pub got: usize,
    pub is_drained: bool,
    /// Why nothing more can be read.
    pub end: Option<Error>,
}

impl Reader {
    pub fn new(socket: Arc<Socket>, max_message_size: usize) -> Self {
        let (header, header_len, partial, frames, got, is_drained, end) = Default::default();
        let (longest, chunk_size, last_len) = (max_message_size.max(FRAME_SIZE), FRAME_SIZE, 0);
        Self {
            socket,
            longest,
            header,
            header_len,
            partial,
            frames,
            chunk_size,
            last_len,
            got,
            is_drained,
            end,
        }
    }

    /// Makes one system call.
    #[inline]
    pub fn read(&mut self, allocator: &Allocator) {
        self.end = self.try_read(allocator).err();
    }

    fn try_read(&mut self, allocator: &Allocator) -> Result<()> {
        let mut chunk = allocator.take_for_copy(self.chunk_size)?;
        let rest =
            self.partial.as_mut().map(|(_, frame)| frame.grow(frame.capacity() - frame.len()));
        let rest = rest.unwrap_or_default();
        let (missing, outcome) = (rest.len(), self.socket.recv(rest, chunk.grow(self.chunk_size)));
        let len = outcome.unwrap_or(0);
        if let Some((_, frame)) = &mut self.partial {
            frame.truncate(frame.capacity() - missing.saturating_sub(len));
        }
        (self.got, self.is_drained) = (len, len < missing + self.chunk_size);
        match outcome {
            Ok(1..) => {}
            Err(Errno::AGAIN) => return Ok(()),
            ended => return Err(lost(ended.err())),
        }
        self.frames.extend(self.partial.take_if(|_| len >= missing));
        chunk.truncate(len.saturating_sub(missing));
        self.parse(chunk, allocator)?;
        // The start of a frame that a chunk cannot hold would have to be copied.
        let is_busy = len.max(self.last_len) >= FRAME_SIZE && self.last_len < CHUNK * 3 / 4;
        self.chunk_size = if is_busy { CHUNK } else { FRAME_SIZE };
        Ok(())
    }

    fn parse(&mut self, mut chunk: Buffer, allocator: &Allocator) -> Result<()> {
        while !chunk.is_empty() {
            let more = chunk.len().min(HEADER_LEN - self.header_len);
            self.header[self.header_len..][..more].copy_from_slice(&chunk[..more]);
            chunk.advance(more);
            self.header_len = (self.header_len + more) % HEADER_LEN;
            if self.header_len > 0 {
                break;
            }
            let header = u64::from_le_bytes(self.header);
            let (bits, len) = (header as u32, (header >> 32) as usize);
            self.last_len = if len > 0 { len } else { self.last_len };
            let is_transfer = || Header::decode(bits).is_ok_and(|it| it.frame == Frame::Transfer);
            if len > FRAME_SIZE
                && len > if is_transfer() { transfer::Frame::MAX_LEN } else { self.longest }
            {
                return Err(Violation("a message above the agreed limit").into());
            } else if len == chunk.len() {
                self.frames.push_back((bits, chunk));
                break;
            } else if len > chunk.len() {
                let mut frame = allocator.take_for_copy(len)?;
                frame.extend_from_slice(&chunk);
                self.partial = Some((bits, frame));
                break;
            }
            self.frames.push_back((bits, chunk.split_to(len)));
        }
        Ok(())
    }
}

#[cold]
pub fn lost(cause: Option<Errno>) -> Error {
    let message = match cause {
        None | Some(Errno::CONNRESET | Errno::PIPE) => {
            "the peer went away without closing the connection: it died, or gave up on this end"
                .into()
        }
        Some(cause) => format!("the connection to the peer is lost: {cause}"),
    };
    Error::new(ErrorKind::PeerLost, message)
}
