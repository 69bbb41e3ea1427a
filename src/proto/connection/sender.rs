//! The sending side of a connection: what is packed, what waits for credits, and how it ends.

use super::{
    header::{Frame, Header},
    hello::Hello,
    limits::{FRAME_SIZE, MAX_DEPTH, Violation},
};
use crate::{
    Error, ErrorKind, Result,
    buffers::{Buffer, Domain, Gather, Gathered, SharedBuffer},
    error::ByteSize,
    proto::{
        backlog::{Backlog, Mark, Outgoing, Room},
        pack::Packer,
        parts::{Parts, Remainder},
    },
};
use std::collections::VecDeque;

/// Messages up to this size are copied into a pack when they do not travel alone.
const PACKED_UP_TO: usize = 2 << 10;

const UNANNOUNCED: Violation = Violation("a CTS for a message that was not announced");

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub len: usize,
    /// It fits one frame and one request as it is.
    pub whole: bool,
    /// The device knows all of its memory.
    pub is_registered: bool,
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
    /// The most buffers in one request for a large message. A plain connection has none.
    bulk_parts: Option<usize>,
    last_large: u64,
    /// Large messages whose RTS has left and whose bytes have not.
    awaiting_cts: u64,
    /// Large messages that were asked for and go in fragments, ahead of the backlog, by id and length.
    fragments: VecDeque<(u64, usize, Remainder)>,
    fragment_bytes: usize,
    /// The oldest of those that was discarded.
    lost_fragments: Option<u64>,
    /// Some of what waits may be in memory that the device does not know.
    has_unregistered: bool,
    /// The data frames sent, and so the number of the next.
    frames: u64,
    peer_lends: bool,
    peer_stopped: bool,
    /// The frames that had reached the peer when it stopped, if it said. It drops all later ones.
    peer_had: Option<u64>,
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
            fragments: VecDeque::new(),
            fragment_bytes: 0,
            lost_fragments: None,
            has_unregistered: false,
            frames: 0,
            peer_lends: false,
            peer_stopped: false,
            peer_had: None,
            lacks_credit: false,
            credit_waits: 0,
        }
    }

    /// On a `plain` connection each frame ends in its header, and there is no bulk queue pair.
    pub fn on_hello(&mut self, peer: Hello, plain: bool) {
        let payload = FRAME_SIZE - if plain { Header::LEN } else { 0 };
        let parts = (self.room.parts - usize::from(plain)).max(1);
        self.room = Room { whole: payload, first: payload, next: payload, parts };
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

    pub fn has_large(&self) -> bool {
        !self.backlog.large.is_empty()
    }

    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// How many frames wait, the open pack included.
    #[inline]
    pub fn unsent(&self) -> usize {
        self.backlog.unsent() + self.fragments.len()
    }

    /// The memory of the messages that wait.
    #[inline]
    pub fn queued_bytes(&self) -> usize {
        self.backlog.charged() + self.backlog.large.bytes() + self.fragment_bytes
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
        let (mut len, mut parts, mut is_registered) = (0, 0, true);
        message.each_span(&mut |span| {
            len += span.len();
            parts += usize::from(span.len() > 0);
            is_registered &= span.domain() == self.domain;
        });
        if !is_registered && !message.is_admitted_by(self.domain) {
            return Err(Error::foreign_buffer());
        }
        let whole = len <= self.room.whole && parts <= self.room.parts;
        self.check_len(len).map(|()| Shape { len, whole, is_registered })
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
    pub fn pack_size_for(&self, Shape { len, whole, .. }: Shape) -> Option<usize> {
        let fits = len <= Packer::<()>::longest(self.room.whole);
        (len <= PACKED_UP_TO || (!whole && fits)).then_some(self.room.whole)
    }

    /// Starts a pack, and gives the room for its first message.
    #[inline]
    pub fn start_pack(&mut self, frame: Buffer, len: usize) -> &mut [u8] {
        self.has_unregistered |= !frame.is_of(self.domain);
        self.backlog.start_pack(frame).add((), len).expect("an empty pack has room")
    }

    /// Queues a message in its own buffers.
    pub fn push(&mut self, message: impl Gather, Shape { len, whole, .. }: Shape) {
        self.has_unregistered |= !message.is_of(self.domain);
        if whole {
            return self.backlog.push_message((), len, message, FRAME_SIZE);
        }
        self.last_large += 1;
        self.backlog.push_large((), len, message, self.last_large, 0);
    }

    /// Lets `replace` put the bytes that wait somewhere else.
    pub fn replace_parts(&mut self, mut replace: impl FnMut(&mut SharedBuffer)) {
        self.fragments.iter_mut().flat_map(|message| message.2.parts_mut()).for_each(&mut replace);
        self.backlog.replace_parts(replace);
        self.has_unregistered = true;
    }

    /// Whether the next frame's bytes may have to be copied into registered memory.
    pub fn may_need_bounce(&mut self) -> bool {
        self.has_unregistered &= self.queued_bytes() > 0;
        self.has_unregistered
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

    /// Whether a data frame has a credit. The open pack counts only with `flush`.
    #[inline]
    pub fn has_frame(&mut self, flush: bool) -> bool {
        let is_closed = self.backlog.has_closed_entries() || !self.fragments.is_empty();
        if !(is_closed || (flush && self.unsent() > 0)) {
            return false;
        }
        let lacked = std::mem::replace(&mut self.lacks_credit, self.credits == 0);
        self.credit_waits += u64::from(self.lacks_credit && !lacked);
        !self.lacks_credit
    }

    /// Gives out the frame that it [has](Self::has_frame).
    #[inline]
    pub fn poll_transmit(&mut self) -> Option<(Frame, Parts)> {
        self.credits = self.credits.checked_sub(1)?;
        self.frames += 1;
        if let Some((_, len, rest)) = self.fragments.front_mut() {
            let parts = rest.take(self.room.next, self.room.parts);
            if rest.is_empty() {
                self.fragment_bytes -= *len;
                self.fragments.pop_front();
            }
            return Some((Frame::Fragment, parts));
        }
        let (outgoing, parts, charge) = self.backlog.next(self.room, true)?;
        charge.into_iter().for_each(|charge| self.backlog.release(charge));
        let frame = match outgoing {
            Outgoing::Pack => Frame::Pack,
            Outgoing::Rts { len, part_count, .. } => {
                self.awaiting_cts += 1;
                Frame::Rts { len, in_parts: self.bulk_parts.is_some_and(|most| part_count > most) }
            }
            // Only messages that fit are queued in their own buffers.
            Outgoing::Whole { .. } | Outgoing::First { .. } | Outgoing::Next => Frame::Message,
        };
        Some((frame, parts))
    }

    #[inline]
    pub fn on_credits(&mut self, credits: u16) -> Result<(), Violation> {
        self.credits += usize::from(credits);
        if self.credits > MAX_DEPTH { Err(Violation("too many credits")) } else { Ok(()) }
    }

    /// The buffers for the bulk receive that the peer has posted. An empty list means that the device
    /// does not know the message's memory, and that it follows in fragments.
    pub fn on_cts(&mut self) -> Result<Parts, Violation> {
        let most = self.bulk_parts.filter(|_| self.awaiting_cts > 0).ok_or(UNANNOUNCED)?;
        let (large, domain) = (&mut self.backlog.large, self.domain);
        if large.parts_mut().take(1).flatten().any(|part| !part.is_of(domain)) {
            return self.on_fragment_cts().map(|()| Parts::new());
        }
        let oldest = large.oldest();
        let parts = large.take_oldest(most).ok_or(UNANNOUNCED)?;
        self.awaiting_cts -= u64::from(large.oldest() != oldest);
        Ok(parts)
    }

    pub fn on_fragment_cts(&mut self) -> Result<(), Violation> {
        self.awaiting_cts = self.awaiting_cts.checked_sub(1).ok_or(UNANNOUNCED)?;
        let message = self.backlog.large.pop_oldest().ok_or(UNANNOUNCED)?;
        self.fragment_bytes += message.1;
        self.fragments.push_back(message);
        Ok(())
    }

    /// The peer reads no more. Says whether it had read every frame.
    pub fn on_stop(&mut self, stop: Frame) -> bool {
        self.peer_stopped = true;
        self.discard(peer_stopped());
        self.peer_had = stop.frames_had(self.frames);
        self.peer_had == Some(self.frames)
    }

    /// Whether the peer is known to have dropped any of the first `frames`.
    pub fn has_peer_dropped(&self, frames: u64) -> bool {
        self.peer_had.is_some_and(|had| had < frames)
    }

    /// The error for what was not delivered, if the peer has stopped reading.
    pub fn stopped_by_peer(&self) -> Option<Error> {
        self.peer_stopped.then(peer_stopped)
    }

    pub fn mark(&self) -> Mark {
        self.backlog.mark().up_to_large(self.last_large)
    }

    /// Whether all that was accepted before `mark` has been given out for posting.
    pub fn has_passed(&self, mark: Mark) -> bool {
        self.backlog.has_passed(mark)
            && self.oldest_in_fragments().is_none_or(|id| !mark.includes_large(id))
    }

    fn oldest_in_fragments(&self) -> Option<u64> {
        self.lost_fragments.or(self.fragments.front().map(|message| message.0))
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
        self.lost_fragments = self.oldest_in_fragments();
        (self.awaiting_cts, self.fragments, self.fragment_bytes) = Default::default();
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
         peer's `max_message_size`"
    );
    Error::new(ErrorKind::TooLarge, message)
}

#[cold]
fn peer_stopped() -> Error {
    Error::new(ErrorKind::Disconnected, "cannot send: the peer has closed the connection")
}
