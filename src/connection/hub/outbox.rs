//! The sending side of a link: what goes at once, what is packed, and what waits for credits.

use super::{Around, Link, Terms, lane::Outbound};
use crate::{
    Error, ErrorKind, Failed, Result,
    connection::protocol::{FRAME_SIZE, Frame, Hello, MAX_DEPTH, Packer, Violation},
    copy::copy_slice,
    error::ByteSize,
    memory::{Buffer, BufferList, Domain, Gather, SharedBuffer, Span},
    poller::WaitList,
};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// Messages up to this size are copied into a pack when they do not travel alone.
const PACKED_UP_TO: usize = 2 << 10;
/// The most frames that wait for a credit.
const MAX_QUEUED: usize = 16;
/// A sender that never waits turns the poller after so many frames, to post them and hear of credits.
const FRAMES_A_TURN: u8 = 8;
/// So many messages of a burst go alone, so that a header and a body do not wait for a turn.
const ALONE_IN_A_BURST: u8 = 2;
/// A message that follows the last within this time belongs to its burst.
const BURST_GAP: Duration = Duration::from_micros(10);

pub(super) type Parts = BufferList<SharedBuffer>;

enum Queued {
    Pack(Buffer),
    Whole(Parts),
    Large(Outbound),
    /// A large message of a plain link, which has been announced.
    Pieces(Outbound),
}

#[derive(Clone, Copy)]
struct Shape {
    len: usize,
    /// It fits one frame and one request as it is.
    whole: bool,
}

/// Whether [`Link::pack_copy`] took the bytes.
pub(in crate::connection) enum Copied {
    Packed,
    /// They need a buffer of their own, for which the queue has room.
    NeedsBuffer,
}

pub(super) struct Outbox {
    queue: VecDeque<Queued>,
    /// The pack behind the queue, which still takes messages.
    open: Option<Packer>,
    credits: usize,
    /// Why sends are refused.
    pub refusal: Option<Error>,
    /// The memory of the queue, the open pack and the large messages that wait to be pulled.
    pub queued_bytes: usize,
    /// Entries that were ever queued or went alone, and those of them that are posted.
    pub accepted: u64,
    pub dispatched: u64,
    pub data_frames: u64,
    /// The main queue pair's requests up to the last data frame.
    pub data_posted: u64,

    pub max_message_size: usize,
    pub peer_lends: bool,
    frame_payload: usize,
    segments: usize,
    domain: Domain,

    burst: u8,
    burst_at: Instant,
    frames_since_turn: u8,
    /// The turn is the sender's own, so more messages may follow at once.
    own_turn: bool,
    lacks_credit: bool,
    room_waiters: WaitList,
    pub flush_waiters: WaitList,
}

impl Outbox {
    pub fn new(terms: &Terms, domain: Domain) -> Self {
        Self {
            queue: VecDeque::new(),
            open: None,
            credits: 0,
            refusal: None,
            queued_bytes: 0,
            accepted: 0,
            dispatched: 0,
            data_frames: 0,
            data_posted: 0,
            max_message_size: terms.device_message_size,
            peer_lends: false,
            frame_payload: 0,
            segments: terms.main.spec.send_segments,
            domain,
            burst: 0,
            burst_at: Instant::now(),
            frames_since_turn: 0,
            own_turn: false,
            lacks_credit: false,
            room_waiters: WaitList::default(),
            flush_waiters: WaitList::default(),
        }
    }

    pub fn meet(&mut self, peer: Hello, frame_payload: usize, has_trailers: bool) {
        self.credits = peer.credits.into();
        self.max_message_size = self.max_message_size.min(peer.max_message_size as usize);
        self.peer_lends = peer.lends;
        self.frame_payload = frame_payload;
        self.segments -= usize::from(has_trailers);
    }

    #[inline]
    pub fn on_credits(&mut self, credits: u16) -> Result<(), Violation> {
        self.credits += usize::from(credits);
        if self.credits > MAX_DEPTH { Err(Violation("too many credits")) } else { Ok(()) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_none() && self.queue.is_empty()
    }

    /// Gives up all credits but one, and the queue's memory. Says how many.
    pub fn rest(&mut self) -> usize {
        self.queue.shrink_to_fit();
        let spare = self.credits.saturating_sub(1);
        self.credits -= spare;
        spare
    }

    pub fn abort(&mut self, cause: &Error) {
        (self.open, self.queue, self.refusal) = (None, VecDeque::new(), Some(cause.clone()));
    }

    pub fn has_spare_credits(&self) -> bool {
        self.credits > 1
    }

    #[inline]
    fn measure(&self, message: &impl Gather) -> Result<Shape> {
        let (mut len, mut segments, mut foreign) = (0, 0, false);
        message.each_span(&mut |span| {
            len += span.len();
            segments += usize::from(span.len() > 0);
            foreign |= span.domain() != self.domain;
        });
        if foreign {
            return Err(Error::foreign_buffer());
        }
        let whole = len <= self.frame_payload && segments <= self.segments;
        self.check_len(len).map(|()| Shape { len, whole })
    }

    #[inline]
    fn check_len(&self, len: usize) -> Result<()> {
        if len > self.max_message_size {
            Err(too_large(len, self.max_message_size))
        } else {
            Ok(())
        }
    }

    /// Room for a small message in the open pack.
    #[inline]
    fn pack_room(&mut self, len: usize) -> Option<&mut [u8]> {
        self.open.as_mut().filter(|_| len <= PACKED_UP_TO)?.add(len)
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

#[inline]
fn copy_into(mut room: &mut [u8], message: &impl Gather) {
    message.each_span(&mut |span| {
        let (here, rest) = std::mem::take(&mut room).split_at_mut(span.len());
        copy_slice(span.bytes(), here);
        room = rest;
    });
}

impl Link {
    pub fn max_send_size(&self) -> usize {
        self.outbox.max_message_size
    }

    #[inline]
    fn has_room(&self, around: &Around<'_>) -> bool {
        let own = self.outbox.queued_bytes;
        own == 0 || (self.outbox.queue.len() < MAX_QUEUED && around.commons.queued.allows(own, 0))
    }

    /// Whether a message would be taken now. If not, the future that is parking waits for that.
    #[inline]
    pub fn ready(&mut self, around: &mut Around<'_>) -> Option<Result<()>> {
        if let Some(refusal) = &self.outbox.refusal {
            return Some(Err(refusal.clone()));
        }
        if self.has_room(around) {
            return Some(Ok(()));
        }
        around.engine.enlist(&mut self.outbox.room_waiters);
        None
    }

    /// Takes the message in `slot`, if there is room or `forced`.
    #[inline]
    pub fn send<B: Gather>(
        &mut self,
        around: &mut Around<'_>,
        slot: &mut Option<B>,
        forced: bool,
    ) -> Option<Result<(), Failed<B>>> {
        let message = slot.as_ref().expect("a send is not polled after it was ready");
        let shape = match self.outbox.measure(message) {
            Ok(shape) => shape,
            Err(error) => return Some(Err(Failed::new(error, slot.take()?))),
        };
        if let Some(room) = self.outbox.pack_room(shape.len) {
            copy_into(room, message);
            *slot = None;
        } else {
            match self.ready(around) {
                None if !forced => return None,
                Some(Err(error)) => return Some(Err(Failed::new(error, slot.take()?))),
                _ => {}
            }
            let alone = self.is_alone();
            self.take_message(around, slot.take()?, shape, alone);
        }
        self.count_sent(1, shape.len);
        Some(Ok(()))
    }

    /// Takes messages from the front of `batch`. Without an outcome, it is called again: after the
    /// turn if it wants one, and otherwise when there is room.
    #[inline]
    pub fn send_batch<B: Gather>(
        &mut self,
        around: &mut Around<'_>,
        batch: &mut Vec<B>,
        flush_at_end: &mut Option<bool>,
    ) -> Option<Result<()>> {
        let alone = *flush_at_end.get_or_insert_with(|| self.is_alone());
        let lone = alone && batch.len() == 1 && self.outbox.is_empty();
        // The same memory, from whose front messages go without moving the rest.
        let mut rest = VecDeque::from(std::mem::take(batch));
        // Those at the front that are `packed` are freed together.
        let (count, mut packed, mut bytes) = (rest.len(), 0, 0);
        let outcome = loop {
            packed += self.pack_front(&rest.make_contiguous()[packed..], &mut bytes);
            let Some(next) = rest.get(packed) else { break Some(Ok(())) };
            if self.wants_turn {
                break None;
            }
            let Some(ready) = self.ready(around) else { break None };
            let shape = match ready.and_then(|()| self.outbox.measure(next)) {
                Ok(shape) => shape,
                Err(error) => break Some(Err(error)),
            };
            bytes += shape.len;
            if !lone && self.open_pack(around, next, shape) {
                packed += 1;
            } else {
                around.free(rest.drain(..std::mem::take(&mut packed)));
                self.take_message(around, rest.pop_front()?, shape, lone);
            }
        };
        *batch = rest.into();
        around.free(batch.drain(..packed));
        self.count_sent(count - batch.len(), bytes);
        if alone && outcome.is_some() {
            self.push(around);
        }
        outcome
    }

    /// Copies messages into the open pack while they fit, and says how many.
    #[inline]
    fn pack_front(&mut self, batch: &[impl Gather], bytes: &mut usize) -> usize {
        let Some(mut packer) = self.outbox.open.take() else { return 0 };
        let longest = PACKED_UP_TO.min(self.outbox.max_message_size);
        let (domain, mut count) = (self.outbox.domain, 0);
        while let Some(message) = batch.get(count) {
            let (mut len, mut foreign) = (0, false);
            message.each_span(&mut |span| {
                len += span.len();
                foreign |= span.domain() != domain;
            });
            if foreign || len > longest {
                break;
            }
            let Some(room) = packer.add(len) else { break };
            copy_into(room, message);
            let rest = &batch[count + 1..];
            let alike = match rest.first().is_some_and(|next| next.byte_len() == len) {
                true => packer.repeat(rest, |next| {
                    next.only_span().filter(|span| span.domain() == domain).map(Span::bytes)
                }),
                false => 0,
            };
            (count, *bytes) = (count + 1 + alike, *bytes + (1 + alike) * len);
        }
        self.outbox.open = Some(packer);
        count
    }

    /// Packs a copy of `bytes` if a pack is open and has room.
    #[inline]
    pub fn pack_copy(&mut self, around: &mut Around<'_>, bytes: &[u8]) -> Option<Result<Copied>> {
        if let Err(error) = self.outbox.check_len(bytes.len()) {
            return Some(Err(error));
        }
        let Some(room) = self.outbox.pack_room(bytes.len()) else {
            return Some(self.ready(around)?.map(|()| Copied::NeedsBuffer));
        };
        copy_slice(bytes, room);
        self.count_sent(1, bytes.len());
        Some(Ok(Copied::Packed))
    }

    #[inline]
    fn count_sent(&mut self, messages: usize, bytes: usize) {
        self.counters.messages_sent += messages as u64;
        self.counters.bytes_sent += bytes as u64;
    }

    /// Whether the next message has no company in sight, and so should leave within its call.
    #[inline]
    fn is_alone(&self) -> bool {
        let outbox = &self.outbox;
        outbox.is_empty()
            && (outbox.burst < ALONE_IN_A_BURST || outbox.burst_at.elapsed() > BURST_GAP)
    }

    #[inline]
    fn take_message(
        &mut self,
        around: &mut Around<'_>,
        message: impl Gather,
        shape: Shape,
        alone: bool,
    ) {
        if alone && shape.whole && self.outbox.credits > 0 && self.can_post(around) {
            self.post_data(around, Frame::Message, message);
            around.engine.ring_doorbell(self.main);
            self.outbox.accepted += 1;
            self.outbox.dispatched += 1;
            self.ask_for_turn();
        } else {
            self.enqueue(around, message, shape);
            if alone {
                self.push(around);
            }
        }
    }

    #[inline(never)]
    fn enqueue(&mut self, around: &mut Around<'_>, message: impl Gather, shape: Shape) {
        if self.open_pack(around, &message, shape) {
            return;
        }
        let (Shape { len, whole }, mut parts) = (shape, Parts::new());
        message.into_each(&mut |part| parts.extend(Some(part).filter(|part| !part.is_empty())));
        self.lane.accepted += u64::from(!whole && !self.plain);
        self.seal();
        self.outbox.queue.push_back(match whole {
            true => Queued::Whole(parts),
            false => Queued::Large(Outbound::new(parts, len)),
        });
        self.note_queued(around, if whole { FRAME_SIZE } else { len });
    }

    /// Starts a new pack with a copy of `message`, unless that is large or the pool has no frame.
    #[inline(never)]
    fn open_pack(&mut self, around: &mut Around<'_>, message: &impl Gather, shape: Shape) -> bool {
        let (Shape { len, whole }, capacity) = (shape, self.outbox.frame_payload);
        let packs = len <= PACKED_UP_TO || (!whole && len <= Packer::longest(capacity));
        let frame =
            (packs && !around.commons.dry).then(|| around.engine.allocator().take(capacity));
        let Some(Ok(Some(frame))) = frame else { return false };
        self.seal();
        let room = self.outbox.open.insert(Packer::new(frame)).add(len);
        copy_into(room.expect("an empty pack has room"), message);
        self.note_queued(around, FRAME_SIZE);
        true
    }

    fn note_queued(&mut self, around: &mut Around<'_>, bytes: usize) {
        self.outbox.accepted += 1;
        self.outbox.queued_bytes += bytes;
        around.commons.queued.used += bytes;
        self.pump(around);
        self.wake(around);
        self.outbox.frames_since_turn += 1;
        if self.outbox.frames_since_turn >= FRAMES_A_TURN {
            self.ask_for_turn();
        }
    }

    #[inline]
    fn seal(&mut self) {
        if let Some(packer) = self.outbox.open.take() {
            self.outbox.queue.push_back(Queued::Pack(packer.finish()));
        }
    }

    /// Sends all that has a credit within this call, the open pack too.
    fn push(&mut self, around: &mut Around<'_>) {
        self.pump_all(around);
        self.ask_for_turn();
    }

    /// Starts on its way whatever waits for the next turn.
    pub fn hurry(&mut self, around: &mut Around<'_>) {
        if self.due {
            self.push(around);
        }
    }

    #[inline]
    fn ask_for_turn(&mut self) {
        (self.wants_turn, self.outbox.own_turn) = (true, true);
    }

    #[inline]
    pub(super) fn end_own_turn(&mut self) {
        let outbox = &mut self.outbox;
        (self.wants_turn, outbox.frames_since_turn) = (false, 0);
        if std::mem::take(&mut outbox.own_turn) {
            outbox.burst = outbox.burst.saturating_add(1);
            if outbox.burst >= ALONE_IN_A_BURST {
                outbox.burst_at = Instant::now();
            }
        }
    }

    #[inline]
    pub(super) fn run_outbox(&mut self, around: &mut Around<'_>) {
        if !self.outbox.own_turn {
            self.outbox.burst = 0;
        }
        if self.outbox.is_empty() {
            return;
        }
        if self.outbox.own_turn {
            self.pump(around);
            if self.outbox.open.is_some() && self.outbox.credits > 0 {
                self.wake(around);
            }
        } else {
            self.pump_all(around);
        }
    }

    /// The open pack goes on filling for as long as it could not leave anyway.
    fn pump_all(&mut self, around: &mut Around<'_>) {
        self.pump(around);
        if self.outbox.queue.is_empty() && self.outbox.open.is_some() && self.has_credit() {
            self.seal();
            self.pump(around);
        }
    }

    fn has_credit(&mut self) -> bool {
        let lacks = self.outbox.credits == 0;
        let lacked = std::mem::replace(&mut self.outbox.lacks_credit, lacks);
        self.counters.credit_waits += u64::from(lacks && !lacked);
        !lacks
    }

    /// Posts from the queue while credits last.
    fn pump(&mut self, around: &mut Around<'_>) {
        while !self.outbox.queue.is_empty() && self.has_credit() && self.can_post(around) {
            let Some(next) = self.outbox.queue.pop_front() else { return };
            let freed = match next {
                Queued::Pack(pack) => {
                    self.post_data(around, Frame::Pack, pack);
                    FRAME_SIZE
                }
                Queued::Whole(parts) => {
                    self.post_data(around, Frame::Message, parts);
                    FRAME_SIZE
                }
                Queued::Large(message) if self.plain => {
                    self.post_data(around, message.announcement(false), ());
                    self.outbox.queue.push_front(Queued::Pieces(message));
                    continue;
                }
                Queued::Large(message) => {
                    self.announce(around, message);
                    0
                }
                Queued::Pieces(mut message) => {
                    let piece = message.next_piece(self.outbox.frame_payload);
                    self.post_data(around, Frame::Piece, piece);
                    if !message.is_sent() {
                        self.outbox.queue.push_front(Queued::Pieces(message));
                        continue;
                    }
                    message.len
                }
            };
            self.outbox.dispatched += 1;
            self.unqueue(around, freed);
        }
    }

    #[inline]
    pub(super) fn post_data(
        &mut self,
        around: &mut Around<'_>,
        frame: Frame,
        payload: impl Gather,
    ) {
        self.post(around, frame, payload);
        self.outbox.credits -= 1;
        self.outbox.data_frames += 1;
        self.outbox.data_posted = self.posted;
    }

    #[inline]
    pub(super) fn unqueue(&mut self, around: &mut Around<'_>, bytes: usize) {
        self.outbox.queued_bytes -= bytes;
        around.commons.queued.used -= bytes;
    }

    #[inline]
    pub(super) fn notify_senders(&mut self, around: &mut Around<'_>) {
        if self.has_room(around) || self.outbox.refusal.is_some() {
            around.engine.notify(&mut self.outbox.room_waiters);
        }
        around.engine.notify(&mut self.outbox.flush_waiters);
    }

    /// Takes no more messages, for this reason unless there was one before.
    pub(super) fn refuse_sends(&mut self, refusal: Error) {
        self.seal();
        self.outbox.refusal.get_or_insert(refusal);
    }

    pub(super) fn discard_outbox(&mut self, around: &mut Around<'_>) {
        (self.outbox.open, self.outbox.queue) = Default::default();
        self.lane.discard_unpulled();
        self.unqueue(around, self.outbox.queued_bytes);
    }
}
