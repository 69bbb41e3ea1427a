//! A connection's TCP socket. The ends meet on it, and it carries the frames if nothing better does.
//!
//! Its reader and its writer can be lent out, so that a future makes its system calls outside the
//! poller's lock.

mod reader;
mod writer;

pub(super) use reader::{Reader, lost};
pub(super) use writer::Writer;

use crate::{
    Error, ErrorKind, Result,
    buffers::{Allocator, Gathered, SharedBuffer},
    defer::Section,
    fabric::{CmAddresses, Interest, tcp::Socket},
    proto::{
        Parts,
        connection::{Header, Liveness},
    },
};
use reader::HEADER_LEN;
use rustix::io::Errno;
use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};
use writer::Piece;

/// A system call on a socket, with all that it needs.
pub(super) enum SocketCall {
    Read(Box<Reader>),
    Write(Box<Writer>),
}

impl SocketCall {
    #[inline]
    pub fn run(&mut self, allocator: &Allocator) {
        // A buffer's `Drop` may be the user's, and its panic must not take the writer with it.
        let _section = Section::enter();
        match self {
            Self::Read(reader) => reader.read(allocator),
            Self::Write(writer) => _ = writer.write(&[]),
        }
    }
}

pub(super) struct Stream {
    pub socket: Arc<Socket>,
    /// `None` while they are lent out.
    reader: Option<Box<Reader>>,
    writer: Option<Box<Writer>>,
    /// What was pushed meanwhile.
    later: VecDeque<Piece>,
    is_readable: bool,
    is_writable: bool,
    pub has_hung_up: bool,
    /// What it holds is to be written now, rather than in the next turn.
    pub is_due: bool,
    /// The bytes that it was given, and those that the kernel has taken. Likewise the frames.
    pub pushed: u64,
    pub written: u64,
    pub frames: u64,
    pub frames_written: u64,
    pub writes: u64,
    pub bytes_read: u64,
    read_at_last_look: u64,
    /// The bytes that the peer's kernel is known to have.
    delivered: u64,
    /// On this host, what has been sent has arrived.
    is_local: bool,
    /// Whether the kernel watches it while it is idle. `None` until that is asked for.
    keeps_alive: Option<bool>,
    unanswered_since: Option<Instant>,
}

/// Whether both ends of a socket are on this host.
pub(super) fn is_local(CmAddresses { local, peer }: CmAddresses) -> bool {
    local
        .zip(peer)
        .is_some_and(|(own, peer)| own.ip() == peer.ip() || peer.ip().to_canonical().is_loopback())
}

impl Stream {
    pub fn new(socket: Socket, max_message_size: usize) -> Self {
        let socket = Arc::new(socket);
        Self {
            reader: Some(Box::new(Reader::new(socket.clone(), max_message_size))),
            writer: Some(Box::new(Writer::new(socket.clone()))),
            socket,
            later: VecDeque::new(),
            is_readable: false,
            is_writable: true,
            has_hung_up: false,
            is_due: false,
            pushed: 0,
            written: 0,
            frames: 0,
            frames_written: 0,
            writes: 0,
            bytes_read: 0,
            read_at_last_look: 0,
            delivered: 0,
            is_local: false,
            keeps_alive: None,
            unanswered_since: None,
        }
    }

    /// The addresses of its ends, once it is connected.
    pub fn on_connected(&mut self) -> CmAddresses {
        let addresses = self.socket.addresses();
        self.is_local = is_local(addresses);
        addresses
    }

    pub fn on_ready(&mut self, flags: Interest) {
        let has_failed = flags.intersects(Interest::ERR | Interest::HUP);
        self.has_hung_up |= has_failed || flags.contains(Interest::RDHUP);
        self.is_readable |= self.has_hung_up || flags.contains(Interest::IN);
        self.is_writable |= has_failed || flags.contains(Interest::OUT);
    }

    /// The bytes that the kernel has yet to take.
    #[inline]
    pub fn unwritten(&self) -> usize {
        (self.pushed - self.written) as usize
    }

    #[inline]
    pub fn push(&mut self, header: Header, payload: Parts) {
        self.push_frame(header, payload.byte_len() as u64, payload);
    }

    #[inline]
    fn push_frame(&mut self, header: Header, len: u64, payload: Parts) {
        let pieces = self.writer.as_mut().map_or(&mut self.later, |writer| &mut writer.pieces);
        pieces.push_back(Piece::Header((len << 32 | u64::from(header.encode())).to_le_bytes(), 0));
        pieces.extend(payload.into_iter().map(Piece::Payload));
        (self.pushed, self.frames) = (self.pushed + HEADER_LEN as u64 + len, self.frames + 1);
    }

    #[inline]
    pub fn can_read(&self) -> bool {
        self.is_readable && self.reader.is_some()
    }

    #[inline]
    pub fn can_write(&self) -> bool {
        self.is_writable && self.writer.is_some()
    }

    /// Whether a frame is arriving, of which more has come since the last call.
    pub fn is_arriving(&mut self) -> bool {
        std::mem::replace(&mut self.read_at_last_look, self.bytes_read) != self.bytes_read
            && self.reader.as_ref().is_some_and(|reader| reader.partial.is_some())
    }

    /// Has the kernel acknowledge what has come without delay.
    pub fn acknowledge(&self) {
        if !self.is_local {
            self.socket.acknowledge_now();
        }
    }

    /// An edge that comes while the call is made is noted anew.
    #[inline]
    pub fn lend_reader(&mut self) -> Option<SocketCall> {
        let reader = self.reader.take_if(|_| self.is_readable)?;
        self.is_readable = false;
        Some(SocketCall::Read(reader))
    }

    #[inline]
    pub fn lend_writer(&mut self) -> Option<SocketCall> {
        let writer = self.writer.take_if(|writer| self.is_writable && !writer.pieces.is_empty())?;
        (self.is_writable, self.is_due) = (false, false);
        Some(SocketCall::Write(writer))
    }

    /// The write that is due, or else for a future that `is_waiting` a read.
    #[inline(never)]
    pub fn lend_call(&mut self, is_waiting: bool) -> Option<SocketCall> {
        let write = self.is_due.then(|| self.lend_writer()).flatten();
        write.or_else(|| is_waiting.then(|| self.lend_reader())?)
    }

    /// Lends it with the header of a frame whose `len` bytes the caller has.
    pub fn lend_writer_for(&mut self, header: Header, len: usize) -> Option<Box<Writer>> {
        self.push_frame(header, len as u64, Parts::new());
        (self.is_writable, self.is_due) = (false, false);
        self.writer.take()
    }

    #[inline]
    pub fn take_back_reader(&mut self, reader: Box<Reader>) {
        // An end that came with the last bytes has no edge of its own.
        self.is_readable |= !reader.is_drained || (self.has_hung_up && reader.got > 0);
        self.bytes_read += reader.got as u64;
        self.reader = Some(reader);
    }

    #[inline]
    pub fn take_back_writer(&mut self, mut writer: Box<Writer>) -> Result<()> {
        self.frames_written = writer.frames_written();
        writer.pieces.append(&mut self.later);
        self.is_writable |= !writer.is_full;
        match writer.outcome {
            Ok(len) => (self.written, self.writes) = (self.written + len as u64, self.writes + 1),
            Err(Errno::AGAIN) => {}
            // The peer is gone, but what it sent first is still to be read, and then the end.
            Err(Errno::PIPE | Errno::CONNRESET) => {
                (self.is_writable, self.is_readable, self.has_hung_up) = (false, true, true);
            }
            Err(cause) => return Err(lost(Some(cause))),
        }
        self.writer = Some(writer);
        Ok(())
    }

    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut SharedBuffer> {
        self.writer.iter_mut().flat_map(|writer| &mut writer.pieces).filter_map(|piece| match piece
        {
            Piece::Payload(payload) => Some(payload),
            Piece::Header(..) => None,
        })
    }

    /// The bytes that the peer's kernel has, as last asked.
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Asks the kernel about that, and says whether it is all that was written.
    pub fn check_delivery(&mut self) -> bool {
        if self.delivered < self.written {
            let info = self.socket.info();
            if info.is_established() && (self.is_local || info.is_drained()) {
                self.delivered =
                    self.delivered.max(self.written.saturating_sub(info.unsent_bytes.into()));
            }
        }
        self.delivered == self.written
    }

    /// Has the kernel watch it, and says whether that takes heartbeats instead.
    pub fn needs_heartbeats(&mut self, peer_timeout: Duration) -> bool {
        !*self.keeps_alive.get_or_insert_with(|| self.socket.keep_alive_within(peer_timeout))
    }

    /// Another path is watched instead, so the socket may outlast a long cut.
    pub fn stand_by(&mut self) {
        self.unanswered_since = None;
        if self.keeps_alive.take() == Some(true) {
            self.socket.stop_keeping_alive();
        }
    }

    /// Fails if the peer's kernel has stopped answering. Another path last reached it at `heard_at`.
    pub fn check_peer(
        &mut self,
        liveness: Liveness,
        heard_at: Instant,
        now: Instant,
    ) -> Result<()> {
        if self.delivered == self.written {
            self.unanswered_since = None;
            return Ok(());
        }
        let info = self.socket.info();
        if info.is_established() && info.is_drained() {
            self.delivered = self.written;
        }
        let since =
            self.unanswered_since.filter(|&since| now - since <= info.silence()).unwrap_or(now);
        self.unanswered_since = info.is_unanswered().then_some(since);
        let silence = info.silence().min(now - heard_at);
        if info.is_unanswered() && now - since >= liveness.grace && silence >= liveness.silence {
            let message = format!(
                "the peer has not answered for {silence:.1?}: its host is down or out of reach"
            );
            return Err(Error::new(ErrorKind::PeerLost, message));
        }
        Ok(())
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        self.later.shrink_to_fit();
        self.writer.iter_mut().for_each(|writer| writer.pieces.shrink_to(4));
        self.reader.iter_mut().for_each(|reader| reader.frames.shrink_to(4));
    }
}
