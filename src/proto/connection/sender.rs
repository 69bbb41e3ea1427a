//! The sending side of a connection: what is packed, what waits for credits, and how it ends.

use super::{
    header::{Frame, Header},
    hello::Hello,
    limits::{FRAME_SIZE, MAX_DEPTH, Violation},
};
use crate::{
    Error, ErrorKind, Result,
    buffers::{Buffer, Domain, Gather},
    error::ByteSize,
    proto::{
        backlog::{Backlog, Mark, Outgoing, Room},
        pack::Packer,
        parts::Parts,
    },
};

/// Messages up to this size are copied into a pack when they do not travel alone.
const PACKED_UP_TO: usize = 2 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub len: usize,
    /// It fits one frame and one request as it is.
    pub whole: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The last message has been accepted.
    Finishing,
    FinSent,
}

pub(crate) struct Sender {
    backlog: Backlog<()>,
    credits: usize,
    state: State,
    /// Why messages are refused.
    refusal: Option<Error>,
    room: Room,
    domain: Domain,
    max_message_size: usize,
    /// The most buffers in one request for a large message. With none, it goes in fragments.
    bulk_parts: Option<usize>,
    last_large: u64,
    /// Those of them whose RTS has left and whose bytes have not.
    awaiting_cts: u64,
    /// The data frames sent, and so the number of the next.
    frames: u64,
    peer_lends: bool,
    peer_stopped: bool,
    lacks_credit: bool,
    pub credit_waits: u64,
}

impl Sender {
    /// It takes messages once it has the peer's [hello](Self::on_hello).
    pub fn new(domain: Domain, max_message_size: usize, parts: usize, bulk_parts: usize) -> Self {
        Self {
            backlog: Backlog::default(),
            credits: 0,
            state: State::Open,
            refusal: None,
            room: Room { parts, ..Room::default() },
            domain,
            max_message_size,
            bulk_parts: Some(bulk_parts),
            last_large: 0,
            awaiting_cts: 0,
            frames: 0,
            peer_lends: false,
            peer_stopped: false,
            lacks_credit: false,
            credit_waits: 0,
        }
    }

    /// On a `plain` connection each frame ends in its header, and there is no bulk queue pair.
    pub fn on_hello(&mut self, peer: Hello, plain: bool) {
        let payload = FRAME_SIZE - if plain { Header::LEN } else { 0 };
        let parts = self.room.parts - usize::from(plain);
        self.room = Room { whole: payload, first: 0, next: payload, parts };
        self.bulk_parts = self.bulk_parts.filter(|_| !plain);
        (self.credits, self.peer_lends) = (peer.credits.into(), peer.lends);
        self.max_message_size = self.max_message_size.min(peer.max_message_size as usize);
    }

    pub fn max_message_size(&self) -> usize {
        self.max_message_size
    }

    #[inline]
    pub fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref()
    }

    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// How many frames wait, the open pack included.
    #[inline]
    pub fn unsent(&self) -> usize {
        self.backlog.unsent()
    }

    /// The pool memory of the messages that wait.
    #[inline]
    pub fn queued_bytes(&self) -> usize {
        self.backlog.charged() + self.backlog.large.bytes()
    }

    #[inline]
    pub fn check_len(&self, len: usize) -> Result<()> {
        if len > self.max_message_size {
            Err(too_large(len, self.max_message_size))
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn measure(&self, message: &impl Gather) -> Result<Shape> {
        let (mut len, mut parts, mut foreign) = (0, 0, false);
        message.each_span(&mut |span| {
            len += span.len();
            parts += usize::from(span.len() > 0);
            foreign |= span.domain() != self.domain;
        });
        if foreign {
            return Err(Error::foreign_buffer());
        }
        let whole = len <= self.room.whole && parts <= self.room.parts;
        self.check_len(len).map(|()| Shape { len, whole })
    }

    /// Spends a credit on a whole message that the caller posts itself, if nothing is ahead of it.
    #[inline]
    pub fn try_send_alone(&mut self) -> bool {
        let may = self.credits > 0 && self.unsent() == 0 && self.refusal.is_none();
        if may {
            (self.credits, self.frames) = (self.credits - 1, self.frames + 1);
        }
        may
    }

    /// Room for a small message in the open pack.
    #[inline]
    pub fn pack_room(&mut self, len: usize) -> Option<&mut [u8]> {
        self.backlog.open_pack().filter(|_| len <= PACKED_UP_TO)?.add((), len)
    }

    /// Copies messages into the open pack while they fit. Says how many, and their bytes.
    #[inline]
    pub fn pack_many(&mut self, messages: &[impl Gather]) -> (usize, usize) {
        let (longest, domain) = (PACKED_UP_TO.min(self.max_message_size), self.domain);
        self.backlog.open_pack().map_or((0, 0), |pack| pack.add_many((), messages, longest, domain))
    }

    /// The size of the frame that it needs in order to start a pack with such a message, if it would.
    #[inline]
    pub fn pack_size_for(&self, Shape { len, whole }: Shape) -> Option<usize> {
        let fits = len <= Packer::<()>::longest(self.room.whole);
        (len <= PACKED_UP_TO || (!whole && fits)).then_some(self.room.whole)
    }

    /// Starts a pack, and gives the room for its first message.
    #[inline]
    pub fn start_pack(&mut self, frame: Buffer, len: usize) -> &mut [u8] {
        self.backlog.start_pack(frame).add((), len).expect("an empty pack has room")
    }

    /// Queues a message in its own buffers.
    pub fn push(&mut self, message: impl Gather, Shape { len, whole }: Shape) {
        if whole || self.bulk_parts.is_none() {
            return self.backlog.push_message((), len, message, len.max(FRAME_SIZE));
        }
        self.last_large += 1;
        self.backlog.push_large((), len, message, self.last_large, 0);
    }

    /// Whether [`Self::poll_transmit`] may have anything.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.unsent() > 0 || self.state == State::Finishing
    }

    /// Whether a frame waits although it has a credit.
    #[inline]
    pub fn can_transmit(&self) -> bool {
        self.unsent() > 0 && self.credits > 0
    }

    /// The next data frame that has a credit. The open pack leaves only with `flush`.
    #[inline]
    pub fn poll_transmit(&mut self, flush: bool) -> Option<(Frame, Parts)> {
        if !(self.backlog.has_closed_entries() || (flush && self.unsent() > 0)) {
            return None;
        }
        let lacked = std::mem::replace(&mut self.lacks_credit, self.credits == 0);
        self.credit_waits += u64::from(self.lacks_credit && !lacked);
        self.credits = self.credits.checked_sub(1)?;
        let (outgoing, parts, charge) = self.backlog.next(self.room, flush)?;
        charge.into_iter().for_each(|charge| self.backlog.release(charge));
        self.frames += 1;
        let frame = match outgoing {
            Outgoing::Pack => Frame::Pack,
            Outgoing::Whole { .. } => Frame::Message,
            Outgoing::First { len, .. } => Frame::Rts { len, in_parts: false },
            Outgoing::Next => Frame::Fragment,
            Outgoing::Rts { len, part_count, .. } => {
                self.awaiting_cts += 1;
                Frame::Rts { len, in_parts: Some(part_count) > self.bulk_parts }
            }
        };
        Some((frame, parts))
    }

    #[inline]
    pub fn on_credits(&mut self, credits: u16) -> Result<(), Violation> {
        self.credits += usize::from(credits);
        if self.credits > MAX_DEPTH { Err(Violation("too many credits")) } else { Ok(()) }
    }

    /// The buffers for the receive that the peer has posted.
    pub fn on_cts(&mut self) -> Result<Parts, Violation> {
        let (most, large) =
            (self.bulk_parts.filter(|_| self.awaiting_cts > 0), &mut self.backlog.large);
        let oldest = large.oldest();
        let parts = most.and_then(|most| large.take_oldest(most));
        self.awaiting_cts -= u64::from(large.oldest() != oldest);
        parts.ok_or(Violation("a CTS for a message that was not announced"))
    }

    /// The peer reads no more. Says whether it had read every frame.
    pub fn on_stop(&mut self, stop: Frame) -> bool {
        self.peer_stopped = true;
        self.discard(peer_stopped());
        stop == Frame::stop_after(self.frames)
    }

    /// The error for what was not delivered, if the peer has stopped reading.
    pub fn stopped_by_peer(&self) -> Option<Error> {
        self.peer_stopped.then(peer_stopped)
    }

    pub fn mark(&self) -> Mark {
        self.backlog.mark()
    }

    /// Whether all that was accepted before `mark` has been given out for posting.
    pub fn has_passed(&self, mark: Mark) -> bool {
        self.backlog.has_passed(mark)
    }

    /// Ends the stream after what is queued, and says whether it was open.
    pub fn finish(&mut self) -> bool {
        let was_open = self.state == State::Open;
        if was_open {
            self.state = State::Finishing;
            self.backlog.close_pack();
            let refusal = || Error::new(ErrorKind::Closed, "cannot send: this end was shut down");
            self.refusal.get_or_insert_with(refusal);
        }
        was_open
    }

    /// Whether the FIN is to be sent now, given that the bulk queue pair has delivered all.
    pub fn take_fin(&mut self) -> bool {
        let is_due =
            self.state == State::Finishing && self.unsent() == 0 && self.backlog.large.is_empty();
        if is_due {
            self.state = State::FinSent;
        }
        is_due
    }

    /// Drops what waits, and takes no more: for this reason, unless there was one before.
    pub fn discard(&mut self, refusal: Error) {
        self.backlog.discard();
        self.awaiting_cts = 0;
        self.refusal.get_or_insert(refusal);
    }

    /// An idle sender keeps one credit, and returns the others to a peer that can lend them elsewhere.
    pub fn take_spare_credits(&mut self) -> Option<u16> {
        let is_idle = self.peer_lends && self.refusal.is_none() && self.unsent() == 0;
        let spare = self.credits.checked_sub(1).filter(|&spare| is_idle && spare > 0)?;
        self.backlog.shrink();
        self.credits = 1;
        Some(spare as u16)
    }
}

#[cold]
fn too_large(len: usize, limit: usize) -> Error {
    let (len, limit) = (ByteSize(len), ByteSize(limit));
    let message = format!(
        "cannot send a message of {len}: the peer takes at most {limit}. Split it, or raise the \
         peer's `max_message_size` and its pool's limit"
    );
    Error::new(ErrorKind::TooLarge, message)
}

#[cold]
fn peer_stopped() -> Error {
    Error::new(ErrorKind::Disconnected, "cannot send: the peer has closed the connection")
}
