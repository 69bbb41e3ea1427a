//! What waits to be sent to one peer, and how it is cut into packets.

use super::{
    super::{
        protocol::Want,
        record::{Claim, RUN_COUNT_AT, RUN_LEN, Record},
    },
    parts::{Parts, Remainder},
};
use crate::{
    memory::{Allocator, Buffer, Domain, Gather},
    poller::WaitList,
};
use std::collections::VecDeque;

/// Messages up to this size are copied next to their neighbours.
pub const PACK_LIMIT: usize = 512;
/// What a message counts for in the backlog at the least, and what a large one does.
const LEAST_CHARGE: usize = 256;
const OFFER_CHARGE: usize = 4096;

/// The contents of one data packet.
pub struct Payload {
    /// `None` if the parts hold their own records.
    pub record: Option<Record>,
    pub parts: Parts,
    /// If it ends an entry of the queue: what that counts for in the backlog.
    charge: Option<u32>,
}

/// How much fits into a packet for this peer.
#[derive(Clone, Copy)]
pub struct Room {
    pub bytes: usize,
    pub parts: usize,
}

enum Entry {
    Pack(Pack),
    Message { tag: u64, len: u32, rest: Remainder, begun: bool },
    Offer(Record),
}

/// Small messages in one buffer, and the run that the next may join.
struct Pack {
    buffer: Buffer,
    run_at: usize,
    run: Option<(u64, usize)>,
}

impl Pack {
    /// How many messages of this tag and length fit now, into the last run or a new one.
    #[inline]
    fn prepare(&mut self, tag: u64, len: usize) -> usize {
        let mut room = self.buffer.capacity() - self.buffer.len();
        if self.run != Some((tag, len)) || self.buffer[self.run_at + RUN_COUNT_AT] == u8::MAX {
            if room < RUN_LEN + len {
                return 0;
            }
            (self.run_at, self.run) = (self.buffer.len(), Some((tag, len)));
            Record::Run { count: 0, len: len as u16, tag }.write(&mut self.buffer);
            room -= RUN_LEN;
        }
        let places = usize::from(u8::MAX - self.buffer[self.run_at + RUN_COUNT_AT]);
        places.min(room.checked_div(len).unwrap_or(places))
    }

    /// Copies the messages at the front that have `len` bytes, as far as they fit.
    #[inline]
    fn fill<B: Gather>(&mut self, tag: u64, len: usize, messages: &[B], domain: Domain) -> usize {
        let mut count = 0;
        for message in messages.iter().take(self.prepare(tag, len)) {
            if message.byte_len() != len || !message.is_of(domain) {
                break;
            }
            message.each_span(&mut |span| self.buffer.extend_from_slice(span.bytes()));
            count += 1;
        }
        self.buffer[self.run_at + RUN_COUNT_AT] += count as u8;
        count
    }
}

/// A large message, kept until the receiver is done with it.
struct Offered {
    number: u64,
    len: u32,
    parts: Remainder,
}

/// The point that a flush waits for.
#[derive(Clone, Copy)]
pub struct Mark {
    pub serial: u32,
    entries: u64,
    offer: Option<u64>,
}

/// A peer borrows one for as long as something is unsent or unacknowledged.
#[derive(Default)]
pub struct Outbox {
    /// Tells one loan from the next.
    pub serial: u32,
    /// These two go through a pause, as taking a large message may be what ends it.
    control: VecDeque<Record>,
    pieces: VecDeque<(Claim, Remainder)>,
    entries: VecDeque<Entry>,
    offers: VecDeque<Offered>,
    entries_queued: u64,
    entries_acknowledged: u64,
    payloads_under_way: usize,
    /// The bytes that its messages hold.
    pub backlog: usize,
    /// The bytes of its large messages.
    pub on_offer: usize,
    /// Sends that wait for room, and flushes.
    pub waiters: WaitList,
}

impl Outbox {
    #[inline]
    pub fn want(&self) -> Want {
        if !(self.control.is_empty() && self.pieces.is_empty()) {
            Want::SendUrgently
        } else if !self.entries.is_empty() {
            Want::Send
        } else if !self.offers.is_empty() {
            Want::Answer
        } else {
            Want::Nothing
        }
    }

    #[inline]
    pub fn is_finished(&self) -> bool {
        self.payloads_under_way == 0 && self.want() == Want::Nothing
    }

    /// Whether the peer may lack any of the user's messages.
    pub fn has_messages(&self) -> bool {
        self.entries_acknowledged < self.entries_queued || !self.offers.is_empty()
    }

    /// How many entries have not begun to leave, or are in the middle of it.
    #[inline]
    pub fn unsent(&self) -> usize {
        self.entries.len()
    }

    pub fn mark(&self) -> Mark {
        let offer = self.offers.back().map(|offered| offered.number);
        Mark { serial: self.serial, entries: self.entries_queued, offer }
    }

    pub fn has_passed(&self, mark: Mark) -> bool {
        let offer_left = self.offers.front().is_some_and(|first| Some(first.number) <= mark.offer);
        self.serial != mark.serial || (self.entries_acknowledged >= mark.entries && !offer_left)
    }

    #[inline]
    fn push(&mut self, entry: Entry, charge: usize) {
        self.entries.push_back(entry);
        self.entries_queued += 1;
        self.backlog += charge;
    }

    /// Copies messages of `len` bytes from the front of `messages` into the last pack.
    #[inline]
    pub fn pack<B: Gather>(&mut self, tag: u64, len: usize, messages: &[B], of: Domain) -> usize {
        match self.entries.back_mut() {
            Some(Entry::Pack(pack)) => pack.fill(tag, len, messages, of),
            _ => 0,
        }
    }

    /// Starts a pack, which the caller must put a message into, unless the pool is spent.
    #[inline]
    pub fn open_pack(&mut self, room: Room, allocator: &Allocator) -> bool {
        let Ok(Some(buffer)) = allocator.take(room.bytes) else { return false };
        self.push(Entry::Pack(Pack { buffer, run_at: 0, run: None }), room.bytes);
        true
    }

    #[inline]
    pub fn push_message(&mut self, tag: u64, len: usize, buffers: impl Gather) {
        let rest = Remainder::of(buffers);
        self.push(
            Entry::Message { tag, len: len as u32, rest, begun: false },
            len.max(LEAST_CHARGE),
        );
    }

    /// `number` is above that of every earlier offer.
    pub fn push_offer(&mut self, tag: u64, len: usize, buffers: impl Gather, number: u64) {
        self.on_offer += len;
        let len = len as u32;
        self.offers.push_back(Offered { number, len, parts: Remainder::of(buffers) });
        self.push(Entry::Offer(Record::Offer { len, tag, offer: number }), OFFER_CHARGE);
    }

    pub fn push_control(&mut self, record: Record) {
        self.control.push_back(record);
    }

    pub fn control_len(&self) -> usize {
        self.control.len()
    }

    pub fn push_pieces(&mut self, claim: Claim, rest: Remainder) {
        self.pieces.push_back((claim, rest));
    }

    /// The first `len` bytes of an offered message, for a new attempt that replaces earlier ones.
    pub fn accepted(&mut self, offer: u64, len: u32) -> Option<Remainder> {
        let offered = &self.offers[self.find_offer(offer)?];
        let mut parts = (1..=offered.len).contains(&len).then(|| offered.parts.clone())?;
        self.pieces.retain(|(claim, _)| claim.offer != offer);
        Some(Remainder::of(parts.take(len as usize, usize::MAX)))
    }

    pub fn finish_offer(&mut self, offer: u64) {
        if let Some(place) = self.find_offer(offer) {
            self.on_offer -= self.offers[place].len as usize;
            self.offers.remove(place);
            self.pieces.retain(|(claim, _)| claim.offer != offer);
            self.backlog -= OFFER_CHARGE;
        }
    }

    fn find_offer(&self, offer: u64) -> Option<usize> {
        self.offers.binary_search_by_key(&offer, |offered| offered.number).ok()
    }

    /// The next packet's worth. With `keep_open`, the last pack stays to be filled further.
    #[inline]
    pub fn next_payload(&mut self, room: Room, paused: bool, keep_open: bool) -> Option<Payload> {
        let payload = if self.want() == Want::SendUrgently {
            self.next_urgent(room)?
        } else if paused {
            return None;
        } else {
            self.next_of_entries(room, keep_open)?
        };
        self.payloads_under_way += 1;
        Some(payload)
    }

    fn next_urgent(&mut self, room: Room) -> Option<Payload> {
        if let Some(record) = self.control.pop_front() {
            return Some(Payload { record: Some(record), parts: Parts::new(), charge: None });
        }
        let (claim, rest) = self.pieces.front_mut()?;
        let record = Some(Record::Piece { claim: *claim });
        let parts = rest.take(room.bytes - Record::MAX_PREFIX_LEN, room.parts);
        if rest.is_empty() {
            self.pieces.pop_front();
        }
        Some(Payload { record, parts, charge: None })
    }

    #[inline]
    fn next_of_entries(&mut self, room: Room, keep_open: bool) -> Option<Payload> {
        let is_last = self.entries.len() == 1;
        match self.entries.front_mut()? {
            Entry::Pack(_) if keep_open && is_last => return None,
            Entry::Message { tag, len, rest, begun } => {
                let (tag, len) = (*tag, *len);
                let fits = len as usize + RUN_LEN <= room.bytes && rest.part_count() <= room.parts;
                let (record, prefix_len) = match std::mem::replace(begun, true) {
                    true => (Record::More, 1),
                    false if fits => (Record::Run { count: 1, len: len as u16, tag }, RUN_LEN),
                    false => (Record::Start { len, tag }, Record::MAX_PREFIX_LEN),
                };
                let parts = rest.take(room.bytes - prefix_len, room.parts);
                let charge = rest.is_empty().then_some(len.max(LEAST_CHARGE as u32));
                if charge.is_some() {
                    self.entries.pop_front();
                }
                return Some(Payload { record: Some(record), parts, charge });
            }
            _ => {}
        }
        let mut payload = Payload { record: None, parts: Parts::new(), charge: Some(0) };
        match self.entries.pop_front()? {
            Entry::Pack(Pack { buffer, .. }) => {
                payload.charge = Some(buffer.capacity() as u32);
                payload.parts.push(buffer.freeze());
            }
            Entry::Offer(record) => payload.record = Some(record),
            Entry::Message { .. } => unreachable!("it was handled in place"),
        }
        Some(payload)
    }

    #[inline]
    pub fn acknowledge(&mut self, payload: Payload) {
        self.payloads_under_way -= 1;
        if let Some(charge) = payload.charge {
            self.entries_acknowledged += 1;
            self.backlog -= charge as usize;
        }
    }
}
