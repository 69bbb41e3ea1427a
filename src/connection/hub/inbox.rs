//! The receiving side of a link: frames wait here, each holding its credit, until they are read.

use super::{Around, Link, commons::Commons};
use crate::{
    Result,
    connection::protocol::{FRAME_SIZE, Frame, Unpacker, Violation},
    memory::Buffer,
    poller::WaitList,
};
use std::collections::VecDeque;

enum Unread {
    Message(Buffer),
    Pack(Unpacker),
    /// The lane has it.
    Large,
    /// A large message of this length follows in pieces.
    Pieces(usize),
    Piece(Buffer),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The peer has sent its last message.
    Finished,
    /// The link failed before that.
    Broken,
    /// The reader is gone.
    Stopped,
}

pub(super) struct Inbox {
    frames: VecDeque<Unread>,
    state: State,
    pub max_message_size: usize,
    pub data_frames: u64,
    /// The bytes that are still to arrive of a message in pieces.
    pieces_due: usize,
    /// The message that pieces are copied into.
    assembly: Option<Buffer>,
    pub readers: WaitList,
}

impl Inbox {
    pub fn new(max_message_size: usize) -> Self {
        let (frames, data_frames, pieces_due, assembly, readers) = Default::default();
        let state = State::Open;
        Self { frames, state, max_message_size, data_frames, pieces_due, assembly, readers }
    }

    /// Whether more messages may arrive and be read.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub fn is_stopped(&self) -> bool {
        self.state == State::Stopped
    }

    pub fn is_all_read(&self) -> bool {
        self.frames.is_empty() && self.assembly.is_none()
    }

    pub fn pool_bytes(&self) -> usize {
        let holds_frame = |unread: &&Unread| !matches!(unread, Unread::Large | Unread::Pieces(_));
        let frames = self.frames.iter().filter(holds_frame).count();
        frames * FRAME_SIZE + self.assembly.as_ref().map_or(0, Buffer::capacity)
    }

    pub fn abort(&mut self) {
        (self.state, self.frames, self.assembly) = (State::Broken, VecDeque::new(), None);
    }

    pub fn rest(&mut self) {
        if self.frames.is_empty() && self.frames.capacity() > 8 {
            self.frames.shrink_to(4);
        }
    }
}

impl Link {
    #[inline(always)]
    pub(super) fn on_data(
        &mut self,
        around: &mut Around<'_>,
        frame: Frame,
        payload: Buffer,
    ) -> Result<(), Violation> {
        let inbox = &mut self.inbox;
        match inbox.state {
            State::Open => {}
            State::Stopped => return Ok(()),
            _ => return Err(Violation("a message after its last")),
        }
        let limit = inbox.max_message_size;
        let unread = match frame {
            Frame::Message if inbox.pieces_due == 0 && payload.len() <= limit => {
                Unread::Message(payload)
            }
            Frame::Pack if inbox.pieces_due == 0 => Unread::Pack(Unpacker::new(payload, limit)?),
            _ => self.check_large(frame, payload)?,
        };
        self.window.on_arrival(&mut around.commons.budget)?;
        self.redeem(around, 1);
        if let (Unread::Large, Frame::Large { len, in_parts }) = (&unread, frame) {
            self.lane.expect(len as usize, in_parts);
        }
        self.inbox.frames.push_back(unread);
        self.inbox.data_frames += 1;
        around.engine.notify(&mut self.inbox.readers);
        Ok(())
    }

    #[inline(never)]
    fn check_large(&mut self, frame: Frame, payload: Buffer) -> Result<Unread, Violation> {
        let inbox = &mut self.inbox;
        match frame {
            Frame::Piece if (1..=inbox.pieces_due).contains(&payload.len()) => {
                inbox.pieces_due -= payload.len();
                Ok(Unread::Piece(payload))
            }
            Frame::Piece => Err(Violation("a piece of no message")),
            _ if inbox.pieces_due > 0 => Err(Violation("a message inside another")),
            Frame::Large { .. } if !payload.is_empty() => {
                Err(Violation("a malformed announcement"))
            }
            Frame::Large { len, .. } if len as usize <= inbox.max_message_size => {
                inbox.pieces_due = if self.plain { len as usize } else { 0 };
                Ok(if self.plain { Unread::Pieces(len as usize) } else { Unread::Large })
            }
            _ => Err(Violation("a message above the agreed limit")),
        }
    }

    pub(super) fn on_finish(&mut self, around: &mut Around<'_>) -> Result<(), Violation> {
        if self.inbox.is_open() && (self.inbox.pieces_due > 0 || self.lane.has_unfetched()) {
            return Err(Violation("the end of its stream inside a message"));
        }
        self.close_inbox(around, State::Finished);
        Ok(())
    }

    pub(super) fn break_inbox(&mut self, around: &mut Around<'_>) {
        self.close_inbox(around, State::Broken);
    }

    fn close_inbox(&mut self, around: &mut Around<'_>, state: State) {
        if self.inbox.is_open() {
            self.inbox.state = state;
            let void = self.window.close(&mut around.commons.budget);
            self.redeem(around, void);
        }
        around.engine.notify(&mut self.inbox.readers);
    }

    /// Drops what is unread, and all that still comes.
    pub(super) fn discard_inbox(&mut self, around: &mut Around<'_>) {
        self.close_inbox(around, State::Stopped);
        (0..self.window.unread()).for_each(|_| self.window.on_read(&mut around.commons.budget));
        (self.inbox.state, self.inbox.frames, self.inbox.assembly) =
            (State::Stopped, VecDeque::new(), None);
        around.commons.fetched.used -= std::mem::take(&mut self.lane.fetched_bytes);
    }

    /// The next message, or `None` at the end. Without an outcome, the future that is parking waits.
    #[inline]
    pub fn recv(&mut self, around: &mut Around<'_>) -> Option<Result<Option<Buffer>>> {
        let Some(next) = self.next_message(around) else {
            around.engine.enlist(&mut self.inbox.readers);
            return match self.inbox.state {
                State::Open => None,
                _ if !self.inbox.frames.is_empty() => None,
                State::Broken => self.failure.clone().map(Err),
                State::Finished | State::Stopped => Some(Ok(None)),
            };
        };
        Some(next.map(|message| {
            self.counters.messages_received += 1;
            self.counters.bytes_received += message.len() as u64;
            Some(message)
        }))
    }

    /// Appends up to `limit` messages, and says how many: 0 at the end.
    #[inline]
    pub fn recv_batch(
        &mut self,
        around: &mut Around<'_>,
        messages: &mut Vec<Buffer>,
        limit: usize,
    ) -> Option<Result<usize>> {
        let before = messages.len();
        while let left @ 1.. = limit - (messages.len() - before) {
            if let Some(Unread::Pack(pack)) = self.inbox.frames.front_mut()
                && !around.commons.compacting
            {
                let count = messages.len();
                self.counters.bytes_received += pack.take_many(left, messages) as u64;
                self.counters.messages_received += (messages.len() - count) as u64;
                if pack.is_empty() {
                    self.pop_frame(around);
                }
                continue;
            }
            match self.recv(around) {
                Some(Ok(Some(message))) => messages.push(message),
                // An error or the end comes again in the next call.
                _ if messages.len() > before => break,
                outcome => return outcome.map(|end| end.map(|_| 0)),
            }
        }
        Some(Ok(messages.len() - before))
    }

    #[inline]
    fn next_message(&mut self, around: &mut Around<'_>) -> Option<Result<Buffer>> {
        let message = match self.inbox.frames.front_mut()? {
            Unread::Message(_) => match self.pop_frame(around) {
                Some(Unread::Message(message)) => message,
                _ => return None,
            },
            Unread::Pack(pack) => {
                let message = pack.take();
                if pack.is_empty() {
                    self.pop_frame(around);
                }
                message
            }
            _ => return self.next_large(around),
        };
        Some(Ok(match around.commons.compacting {
            true => Commons::compact(around.engine, message),
            false => message,
        }))
    }

    #[inline(never)]
    fn next_large(&mut self, around: &mut Around<'_>) -> Option<Result<Buffer>> {
        loop {
            match self.inbox.frames.front()? {
                &Unread::Pieces(len) => match around.engine.allocator().take(len).transpose() {
                    Some(Ok(buffer)) => self.inbox.assembly = Some(buffer),
                    Some(Err(error)) => return Some(Err(error)),
                    None => {
                        around.engine.enlist_for_notice();
                        return None;
                    }
                },
                Unread::Piece(piece) => self.inbox.assembly.as_mut()?.extend_from_slice(piece),
                _ => {
                    let message = self.take_large(around)?;
                    return Some(message.inspect(|_| _ = self.pop_frame(around)));
                }
            }
            self.pop_frame(around);
            if let Some(whole) =
                self.inbox.assembly.take_if(|so_far| so_far.len() == so_far.capacity())
            {
                return Some(Ok(whole));
            }
        }
    }

    /// Takes the first frame off, which frees its credit.
    #[inline]
    fn pop_frame(&mut self, around: &mut Around<'_>) -> Option<Unread> {
        let frame = self.inbox.frames.pop_front();
        self.window.on_read(&mut around.commons.budget);
        around.commons.note_frame_read(around.engine);
        if self.window.is_urgent() && self.inbox.is_open() {
            self.window.widen(&mut around.commons.budget);
            self.wants_turn |= self.send_credits(around);
        }
        frame
    }
}
