//! Sending a request or a reply: at once if there is room, and otherwise over several polls.

use crate::{
    Connection, Error, ErrorKind, Result,
    buffers::{Gather, Gathered},
    connection::{Departure, Flush, Locked},
    error::ByteSize,
    poller::{PollerRef, Waiting},
    proto::{
        Parts, Remainder, Suffix,
        call::{CallId, Kind, Trailer, WHOLE_UP_TO, piece_len},
    },
};
use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

/// How a request or an answer is to go.
#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    pub connection: &'a Connection,
    pub id: CallId,
    pub departure: Departure,
}

impl Route<'_> {
    /// Takes `body`, and sends it within this call if it can. Otherwise it gives what goes on with that.
    #[inline]
    pub fn send(
        self,
        slot: &mut Option<impl Gather>,
        suffix: &impl Suffix,
    ) -> Result<Option<Box<Outgoing>>> {
        let len = slot.as_ref().map_or(0, Gathered::byte_len);
        self.check_len(len, suffix.byte_len())?;
        let mut is_cut = false;
        let is_sent = self.connection.with_lock(|locked| {
            if slot.as_ref().is_some_and(|body| locked.pack(body, suffix)) {
                if self.departure == Departure::Now {
                    locked.push();
                }
                return Ok(true);
            }
            is_cut = len > WHOLE_UP_TO && locked.has_one_lane();
            if is_cut || !locked.has_room_for(len + suffix.byte_len()) {
                return Ok(false);
            }
            locked.send(slot, suffix, self.departure).map(|()| true)
        })?;
        if is_sent {
            *slot = None;
            return Ok(None);
        }
        slot.take().map(|body| Outgoing::new(self, body, suffix.to_vec(), is_cut)).transpose()
    }

    #[inline]
    pub fn check_len(self, body: usize, suffix: usize) -> Result<()> {
        let limit = self.connection.max_send_size().saturating_sub(suffix);
        if body > limit { Err(too_large(body, limit)) } else { Ok(()) }
    }
}

/// A message that waits for room, or goes in pieces.
pub(super) struct Outgoing {
    waiting: Waiting<Arc<PollerRef>>,
    left: Unsent,
}

struct Unsent {
    next: Parts,
    rest: Remainder,
    piece_len: usize,
    /// That of each piece but the last, and that of the last.
    suffixes: [Vec<u8>; 2],
    flush: Option<Option<Flush>>,
    messages_sent: u32,
}

impl Outgoing {
    #[cold]
    fn new(
        Route { connection, id, .. }: Route<'_>,
        body: impl Gather,
        suffix: Vec<u8>,
        is_cut: bool,
    ) -> Result<Box<Self>> {
        // Found out at a later piece, this would leave the peer with half a body.
        if !body.is_admitted_by(connection.device().pool().allocator.domain()) {
            return Err(Error::foreign_buffer());
        }
        let len = body.byte_len();
        let (mut rest, piece_len) =
            (Remainder::of(body), if is_cut { piece_len(len) } else { len });
        let piece = Trailer { id, kind: Kind::Piece { total: len as u32 } };
        let left = Unsent {
            next: rest.take(piece_len, usize::MAX),
            rest,
            piece_len,
            suffixes: [piece.to_vec(), suffix],
            flush: None,
            messages_sent: 0,
        };
        Ok(Box::new(Self { waiting: Waiting::new(connection.device().poller().0.clone()), left }))
    }

    pub fn messages_sent(&self) -> u32 {
        self.left.messages_sent
    }

    pub fn poll(&mut self, connection: &Connection, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { waiting, left } = self;
        while !ready!(connection.poll_with_lock(waiting, cx, |locked| left.step(locked)))? {}
        Poll::Ready(Ok(()))
    }
}

impl Unsent {
    /// Sends the next message, and says whether that was the last.
    fn step(&mut self, locked: &mut Locked<'_, '_>) -> Option<Result<bool>> {
        // One piece at a time is queued, so that others never wait for more than that.
        if let Some(flush) = &mut self.flush {
            if let Err(error) = locked.flush(flush)? {
                return Some(Err(error));
            }
            self.flush = None;
        }
        let is_last = self.rest.is_empty();
        let suffix = &self.suffixes[usize::from(is_last)][..];
        if !locked.has_room_for(self.next.byte_len() + suffix.len()) {
            locked.relieve_pool_of(&mut self.next);
            return None;
        }
        let body = std::mem::replace(&mut self.next, self.rest.take(self.piece_len, usize::MAX));
        Some(locked.send(&mut Some(body), &suffix, Departure::Unknown).map(|()| {
            (self.flush, self.messages_sent) = (Some(None), self.messages_sent + 1);
            is_last
        }))
    }
}

#[cold]
fn too_large(len: usize, limit: usize) -> Error {
    let (len, limit) = (ByteSize(len), ByteSize(limit));
    let message = format!(
        "cannot send a body of {len}: the peer takes at most {limit}. Lend the memory instead, or \
         raise the peer's `max_message_size`"
    );
    Error::new(ErrorKind::TooLarge, message)
}
