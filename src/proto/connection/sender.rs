//! The sending side of a connection: what is packed, what waits for credits, and how it ends.

use super::{
    announced::{Announced, Large},
    header::{Frame, Header},
    limits::{FRAME_SIZE, MAX_DEPTH, Violation, credits_for},
    pacing::Pacing,
    resume::Resume,
    unconfirmed::Unconfirmed,
};
use crate::{
    Error, ErrorKind, Result,
    buffers::{Buffer, Domain, Gather, Gathered, SharedBuffer},
    copy::prefetch_for_write,
    error::ByteSize,
    proto::{
        backlog::{Backlog, Mark, Outgoing, Room},
        pack::Packer,
        parts::Parts,
    },
};
use std::collections::VecDeque;

/// Messages up to this size are copied into a pack when they do not travel alone.
const PACKED_UP_TO: usize = 2 << 10;
const PREFETCH_DISTANCE: usize = 512;

/// What kind of path a sender is on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    /// It may lose what it was given, and is then replaced.
    Card,
    Shm,
    /// It takes frames of any length.
    Stream,
}

/// What has left the backlog, and waits for a path or for more credits.
enum Ready {
    Frame(Frame, Parts),
    Large(Large),
}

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
    /// The most buffers in one request for a large message.
    bulk_parts: usize,
    /// On TCP, a large message of up to this length goes as one frame, with no RTS.
    eager_limit: Option<usize>,
    last_large: u64,
    announced: Announced,
    unconfirmed: Unconfirmed,
    /// It goes ahead of the backlog. The first `resending` were lost on the last path.
    ready: VecDeque<Ready>,
    resending: usize,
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
    /// It takes messages once it has been [resumed](Self::resume) on a path.
    pub fn new(domain: Domain, max_message_size: usize, parts: usize, bulk_parts: usize) -> Self {
        Self {
            backlog: Backlog::default(),
            credits: 0,
            state: State::Open,
            refusal: None,
            room: Room { whole: FRAME_SIZE, first: FRAME_SIZE, next: FRAME_SIZE, parts },
            domain,
            max_message_size,
            bulk_parts,
            eager_limit: None,
            last_large: 0,
            announced: Announced::default(),
            unconfirmed: Unconfirmed::default(),
            ready: VecDeque::new(),
            resending: 0,
            has_unregistered: false,
            frames: 0,
            peer_lends: false,
            peer_stopped: false,
            peer_had: None,
            lacks_credit: false,
            credit_waits: 0,
        }
    }

    /// On a `plain` connection's queue pairs each frame ends in its header, in a buffer of its own.
    pub fn on_hello(&mut self, max_message_size: usize, plain: bool) {
        if plain {
            let (payload, parts) =
                (FRAME_SIZE - Header::LEN - Pacing::LEN, (self.room.parts - 1).max(1));
            self.room = Room { whole: payload, first: payload, next: payload, parts };
        }
        self.max_message_size = self.max_message_size.min(max_message_size);
    }

    /// Goes on over a new path, from what the `peer` has received. `copy` makes a buffer of some bytes.
    pub fn resume(
        &mut self,
        peer: &Resume,
        medium: Medium,
        copy: impl Fn(&[u8]) -> Result<Buffer>,
    ) -> Result<()> {
        if let Some(stop) = peer.stop.filter(|_| !self.peer_stopped) {
            self.on_stop(stop);
        }
        let arrived =
            peer.arrived.checked_sub(self.confirmed()).filter(|_| peer.arrived <= self.frames);
        let can_resend = self.unconfirmed.keeps_payloads || peer.arrived == self.frames;
        let arrived =
            arrived.filter(|_| can_resend || self.peer_stopped).ok_or_else(cannot_resume)?;
        let lost = self.unconfirmed.take_after(arrived as usize, copy)?;
        self.resending += lost.len();
        if !self.peer_stopped {
            for (frame, parts) in lost.into_iter().rev() {
                match frame {
                    Frame::Rts { .. } => self
                        .ready
                        .push_front(Ready::Large(self.announced.pop().ok_or_else(cannot_resume)?)),
                    Frame::Fragment => self.resending -= 1,
                    _ => self.ready.push_front(Ready::Frame(frame, parts)),
                }
            }
            self.announced
                .restart(&mut self.backlog.large, peer.landed)
                .ok_or_else(cannot_resume)?;
        }
        (self.frames, self.credits, self.peer_lends) =
            (peer.arrived, peer.credits.into(), peer.lends);
        self.unconfirmed.keeps_payloads = medium == Medium::Card;
        // Credits come back once half of the window is due, so no more than that may be waited for.
        self.eager_limit =
            (medium == Medium::Stream).then_some(usize::from(peer.window) / 2 * FRAME_SIZE);
        self.has_unregistered |= !self.ready.is_empty();
        Ok(())
    }

    /// Has the FIN sent again, as its path may have lost it.
    pub fn resend_fin(&mut self) {
        if self.state == State::FinSent {
            self.state = State::Finishing;
        }
    }

    /// Takes how many requests of the path's main and bulk queue have succeeded.
    #[inline]
    pub fn confirm(&mut self, succeeded: [u64; 2]) {
        self.unconfirmed.confirm(succeeded[0]);
        self.announced.confirm(&mut self.backlog.large, succeeded);
        self.has_unregistered &= self.unsent() > 0 || self.has_large();
    }

    /// The data frames that the path has delivered.
    #[inline]
    pub fn confirmed(&self) -> u64 {
        self.frames - self.unconfirmed.len() as u64
    }

    /// Counts that change when something is sent, and when something is delivered.
    pub fn movement(&self) -> [u64; 2] {
        [self.frames + self.announced.bulk_sends, self.confirmed() + self.announced.finished()]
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
        self.backlog.unsent() + self.announced.in_fragments() + self.ready.len()
    }

    /// The memory of the messages that wait.
    #[inline]
    pub fn queued_bytes(&self) -> usize {
        self.backlog.charged() + self.backlog.large.bytes() - self.announced.posted_bytes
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

    /// Whether a whole message that the caller posts itself has a credit, and nothing ahead of it.
    #[inline]
    pub fn may_send_alone(&self) -> bool {
        self.credits > 0 && self.unsent() == 0 && self.refusal.is_none()
    }

    /// Spends that credit. `message` is the path's `request`.
    #[inline]
    pub fn send_alone(&mut self, request: u64, message: &impl Gather) {
        (self.credits, self.frames) = (self.credits - 1, self.frames + 1);
        if self.unconfirmed.keeps_payloads {
            self.unconfirmed.push(request, Frame::Message, message);
        }
    }

    /// Spends the credits for a message that the caller writes to TCP itself, if it may go now.
    pub fn try_write_alone(&mut self, request: u64, len: usize) -> bool {
        let fits =
            self.eager_limit.is_some_and(|limit| len <= limit) && credits_for(len) <= self.credits;
        let may_go = fits && self.may_send_alone();
        if may_go {
            (self.credits, self.frames) = (self.credits - credits_for(len), self.frames + 1);
            self.unconfirmed.push(request, Frame::Message, &());
        }
        may_go
    }

    /// That `request` has been posted, and `succeeded` have. Most on shm succeed at once.
    #[inline(always)]
    pub fn on_sent_alone(&mut self, request: u64, succeeded: u64) {
        if !self.unconfirmed.keeps_payloads && succeeded < request {
            self.unconfirmed.push(request, Frame::Message, &());
        } else {
            self.unconfirmed.confirm(succeeded);
        }
    }

    /// Room for a small message in the open pack.
    #[inline]
    pub fn pack_room(&mut self, len: usize) -> Option<&mut [u8]> {
        let room = self.backlog.open_pack().filter(|_| len <= PACKED_UP_TO)?.add((), len)?;
        // The frame was last read on another core, and leaving the lock waits for the writes to it.
        prefetch_for_write(room.as_ptr().wrapping_add(PREFETCH_DISTANCE));
        Some(room)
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
        self.announced.parts_mut().for_each(&mut replace);
        self.backlog.replace_parts(replace);
        self.has_unregistered = true;
    }

    /// Whether the next frame's bytes may have to be copied into registered memory.
    pub fn may_need_bounce(&self) -> bool {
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
        self.unsent() > 0 && self.credits >= self.next_cost()
    }

    /// Likewise, or the FIN is due.
    pub fn is_ready(&self) -> bool {
        self.can_transmit() || self.is_fin_due()
    }

    fn is_fin_due(&self) -> bool {
        self.state == State::Finishing && self.unsent() == 0 && self.backlog.large.is_empty()
    }

    /// The credits that the next frame uses, as far as that is known.
    #[inline]
    fn next_cost(&self) -> usize {
        let Some(limit) = self.eager_limit else { return 1 };
        match self.ready.front() {
            _ if self.announced.in_fragments() > 0 => 0,
            Some(&Ready::Large(Large { len, .. })) if len as usize <= limit => {
                credits_for(len as usize)
            }
            _ => 1,
        }
    }

    /// Whether a data frame has a credit. The open pack counts only with `flush`.
    #[inline]
    pub fn has_frame(&mut self, flush: bool) -> bool {
        let is_closed = self.backlog.has_closed_entries() || self.unsent() > self.backlog.unsent();
        if !(is_closed || (flush && self.unsent() > 0)) {
            return false;
        }
        let lacks_credit = self.credits < self.next_cost();
        let lacked = std::mem::replace(&mut self.lacks_credit, lacks_credit);
        self.credit_waits += u64::from(self.lacks_credit && !lacked);
        !self.lacks_credit
    }

    /// Gives out the frame that it [has](Self::has_frame), as the path's `request`. That may turn out to
    /// need more credits.
    #[inline]
    pub fn poll_transmit(&mut self, request: u64) -> Option<(Frame, Parts)> {
        let whole = Room { next: usize::MAX, parts: usize::MAX, ..self.room };
        let (room, mut cost) = (self.eager_limit.map_or(self.room, |_| whole), self.next_cost());
        let (frame, parts) = match self.announced.next_fragment(room, request) {
            Some(parts) => (Frame::Fragment, parts),
            None => {
                let next = match self.ready.pop_front().or_else(|| self.pop_backlog())? {
                    Ready::Frame(frame, parts) => (frame, parts),
                    Ready::Large(large) => self.announce_or_send(large, &mut cost)?,
                };
                self.resending = self.resending.saturating_sub(1);
                next
            }
        };
        (self.credits, self.frames) = (self.credits - cost, self.frames + 1);
        self.unconfirmed.push(request, frame, &parts);
        Some((frame, parts))
    }

    #[inline]
    fn pop_backlog(&mut self) -> Option<Ready> {
        let (outgoing, parts, charge) = self.backlog.next(self.room, true)?;
        charge.into_iter().for_each(|charge| self.backlog.release(charge));
        Some(match outgoing {
            Outgoing::Pack => Ready::Frame(Frame::Pack, parts),
            Outgoing::Rts { id, len, part_count, .. } => {
                Ready::Large(Large { id, len, in_parts: part_count > self.bulk_parts })
            }
            // Only messages that fit are queued in their own buffers.
            _ => Ready::Frame(Frame::Message, parts),
        })
    }

    fn announce_or_send(&mut self, large: Large, cost: &mut usize) -> Option<(Frame, Parts)> {
        let Large { id, len, in_parts } = large;
        if self.eager_limit.is_none_or(|limit| len as usize > limit) {
            self.announced.push(large);
            return Some((Frame::Rts { len, in_parts }, Parts::new()));
        }
        *cost = credits_for(len as usize);
        if *cost > self.credits {
            self.ready.push_front(Ready::Large(large));
            return None;
        }
        let parts = self.backlog.large.copy_of(id, len)?.take(usize::MAX, usize::MAX);
        self.backlog.large.finish(id);
        Some((Frame::Message, parts))
    }

    #[inline]
    pub fn on_credits(&mut self, credits: u16) -> Result<(), Violation> {
        self.credits += usize::from(credits);
        if self.credits > MAX_DEPTH { Err(Violation("too many credits")) } else { Ok(()) }
    }

    /// The buffers for the bulk receive that the peer has posted. An empty list means that the device
    /// does not know the message's memory, and that it follows in fragments.
    pub fn on_cts(&mut self) -> Result<Parts, Violation> {
        self.announced.on_cts(&self.backlog.large, self.bulk_parts, self.domain)
    }

    pub fn on_fragment_cts(&mut self) -> Result<(), Violation> {
        self.announced.on_fragment_cts(&self.backlog.large)
    }

    /// The buffers of the message that the peer wants written over rails, unless it has stopped reading.
    pub fn start_striped(&mut self) -> Result<Option<Parts>, Violation> {
        (!self.peer_stopped).then(|| self.announced.start_striped(&self.backlog.large)).transpose()
    }

    pub fn finish_striped(&mut self) {
        self.announced.finish_striped();
    }

    /// The peer reads no more.
    pub fn on_stop(&mut self, stop: Frame) {
        (self.peer_stopped, self.peer_had) = (true, stop.frames_had(self.frames));
        if self.has_peer_read(self.frames) {
            self.announced.finish_all(&mut self.backlog.large);
        }
        self.discard(peer_stopped());
    }

    /// Whether the peer has said that it read the first `frames`, whatever became of their acks.
    pub fn has_peer_read(&self, frames: u64) -> bool {
        self.peer_had.is_some_and(|had| had >= frames)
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

    /// Whether all that was accepted before `mark` has been given to the path, and its large messages
    /// have been delivered.
    pub fn has_passed(&self, mark: Mark) -> bool {
        self.backlog.has_passed(mark) && self.resending == 0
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

    /// Whether the FIN is to be sent now.
    pub fn take_fin(&mut self) -> bool {
        let is_due = self.is_fin_due();
        if is_due {
            self.state = State::FinSent;
        }
        is_due
    }

    /// Drops what waits, and takes no more: for this reason, unless there was one before.
    pub fn discard(&mut self, refusal: Error) {
        self.backlog.discard();
        self.unconfirmed.drop_payloads();
        (self.announced, self.ready) = Default::default();
        self.refusal.get_or_insert(refusal);
    }

    /// An idle sender keeps one credit, and returns the others to a peer that can lend them elsewhere.
    pub fn take_spare_credits(&mut self) -> Option<u16> {
        let is_idle = self.peer_lends && self.refusal.is_none() && self.unsent() == 0;
        let spare = self.credits.checked_sub(1).filter(|&spare| is_idle && spare > 0)?;
        self.credits = 1;
        Some(spare as u16)
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        self.backlog.shrink();
        self.unconfirmed.shrink();
        self.ready.shrink_to_fit();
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

#[cold]
fn cannot_resume() -> Error {
    let message =
        "cannot go on over another path: the peer lacks messages that the last had delivered";
    Error::new(ErrorKind::PeerLost, message)
}
