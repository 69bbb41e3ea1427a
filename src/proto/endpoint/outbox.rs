//! All that waits to be sent to one peer, as the payloads of packets.

use super::{
    record::{RUN_LEN, Record, Request, Tag},
    transport::Want,
};
use crate::{
    buffers::{Allocator, Gather, SharedBuffer},
    proto::{Backlog, Outgoing, Parts, Remainder, Room},
};
use std::collections::VecDeque;

/// Messages up to this size are copied next to their neighbours.
pub const PACK_LIMIT: usize = 512;
/// What a message counts for in the backlog at the least.
const LEAST_CHARGE: usize = 256;
/// What a large message counts for until it is received.
const LARGE_CHARGE: usize = 4096;

/// The contents of one data packet.
pub struct Payload {
    /// `None` for a pack, which holds its own records.
    pub record: Option<Record>,
    pub parts: Parts,
    /// If it ends an entry of the backlog: what that counts for.
    charge: Option<u32>,
}

impl Payload {
    /// Packet `number` of a [whole](Outbox::take_whole) message, in packets of `bytes`.
    pub fn fragment(&self, number: usize, bytes: usize) -> Self {
        let (first, next) = (bytes - Record::FIRST_LEN, bytes - Record::NEXT_LEN);
        let (record, start, len) = match number.checked_sub(1) {
            None => (self.record, 0, first),
            Some(between) => (Some(Record::Next), first + between * next, next),
        };
        let mut rest = Remainder::of(self.parts.clone());
        rest.take(start, usize::MAX);
        Self { record, parts: rest.take(len, usize::MAX), charge: None }
    }
}

/// Messages of one tag and length, each of which takes so many packets. With a length of 0 they are
/// packs, which hold their own.
#[derive(Clone, Copy)]
pub struct Alike {
    pub tag: u64,
    pub len: u32,
    pub fragments: usize,
}

struct Large {
    id: u64,
    tag: u64,
    /// A channel could carry it.
    direct: bool,
}

#[derive(Default)]
pub struct Outbox {
    pub backlog: Backlog<Tag>,
    /// These two overtake the backlog and pass a pause, as a large message may be what ends it.
    pub control: VecDeque<Record>,
    fragments: VecDeque<(Request, Remainder)>,
    /// The large messages that are not received yet, oldest first.
    large: VecDeque<Large>,
}

impl Outbox {
    #[inline]
    pub fn want(&self) -> Want {
        if !(self.control.is_empty() && self.fragments.is_empty()) {
            Want::SendUrgently
        } else if self.backlog.unsent() > 0 {
            Want::Send
        } else if !self.large.is_empty() {
            Want::Answer
        } else {
            Want::Nothing
        }
    }

    /// Whether all has left.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.control.is_empty() && self.fragments.is_empty() && self.backlog.unsent() == 0
    }

    /// Whether another large message may be announced, within limits on their bytes and on their
    /// charge. A tag that has none waiting gets twice the room, so that one tag cannot take it all.
    pub fn takes_large(&self, tag: u64, byte_limit: usize, charge_limit: usize) -> bool {
        let (bytes, charge) = (self.backlog.large.bytes(), self.large.len() * LARGE_CHARGE);
        let is_within = |factor| bytes / factor < byte_limit && charge / factor < charge_limit;
        is_within(1) || (is_within(2) && self.large.iter().all(|it| it.tag != tag))
    }

    /// Adds a message of `len` bytes that travels in its own buffers.
    pub fn push_message(&mut self, tag: u64, len: usize, message: impl Gather) {
        self.backlog.push_message(Tag(tag), len, message, len.max(LEAST_CHARGE));
    }

    /// `id` is above that of every earlier large message. With `direct`, a channel could carry it.
    pub fn push_large(
        &mut self,
        tag: u64,
        len: usize,
        message: impl Gather,
        id: u64,
        direct: bool,
    ) {
        self.large.push_back(Large { id, tag, direct });
        self.backlog.push_large(Tag(tag), len, message, id, LEAST_CHARGE);
    }

    /// The payload of a small message that has left without waiting here.
    #[inline]
    pub fn count_lone(&mut self, tag: u64, len: u16, message: Option<impl Gather>) -> Payload {
        self.backlog.count_sent(LEAST_CHARGE);
        let (record, mut parts) = (Some(Record::Run { count: 1, len, tag }), Parts::new());
        message.into_iter().for_each(|it| it.into_each(&mut |part| parts.push(part)));
        Payload { record, parts, charge: Some(LEAST_CHARGE as u32) }
    }

    /// The bytes that a CTS asks for, if it names any. It replaces earlier requests for them.
    pub fn requested(&mut self, id: u64, len: u32) -> Option<Remainder> {
        self.fragments.retain(|(request, _)| request.id != id);
        self.backlog.large.copy_of(id, len)
    }

    pub fn push_fragments(&mut self, request: Request, rest: Remainder) {
        self.fragments.push_back((request, rest));
    }

    /// Moves all that waits out of the pool.
    pub fn move_out(&mut self, pool: &Allocator) {
        self.backlog.replace_parts(|part| pool.move_out(part));
        let parts = self.fragments.iter_mut().flat_map(|(_, rest)| rest.parts_mut());
        parts.for_each(|part| pool.move_out(part));
    }

    /// Frees a large message, and says whether it was there.
    pub fn finish_large(&mut self, id: u64) -> bool {
        if let Ok(place) = self.large.binary_search_by_key(&id, |it| it.id) {
            self.large.remove(place);
        }
        self.fragments.retain(|(request, _)| request.id != id);
        self.backlog.large.finish(id)
    }

    /// The next entries that are alike, if they would take several packets: what each is, and their
    /// parts, last first.
    #[inline]
    pub fn next_alike(
        &self,
        (bytes, most_parts): (usize, usize),
    ) -> Option<(Alike, impl Iterator<Item = &[SharedBuffer]>)> {
        (self.control.is_empty() && self.fragments.is_empty()).then_some(())?;
        let mut entries = self.backlog.next_whole();
        let (first, _) = entries.next()?;
        let (tag, len) = first.map_or((0, 0), |(Tag(tag), len)| (tag, len));
        let after_first = (len as usize).saturating_sub(bytes - Record::FIRST_LEN);
        let alike =
            Alike { tag, len, fragments: 1 + after_first.div_ceil(bytes - Record::NEXT_LEN) };
        let is_several = alike.fragments > 1 || entries.next()?.0 == first;
        (is_several && (len > 0 || first.is_none())).then_some(())?;
        // One of more parts than a packet takes might need more packets.
        let parts = move |(label, parts): (_, &[_])| label == first && parts.len() <= most_parts;
        Some((alike, self.backlog.next_whole().take_while(move |&it| parts(it)).map(|it| it.1)))
    }

    /// Takes the first of those whole. A message is cut up only if it is [resent](Payload::fragment).
    #[inline]
    pub fn take_whole(&mut self) -> Option<Payload> {
        let room = Room { whole: usize::MAX, parts: usize::MAX, ..Room::default() };
        let (outgoing, parts, charge) = self.backlog.next(room, false)?;
        let record = match outgoing {
            Outgoing::Whole { label: Tag(tag), len } => Some(Record::First { len, tag }),
            _ => None,
        };
        Some(Payload { record, parts, charge })
    }

    /// The next packet's worth, of up to `bytes` in up to `parts`. The open pack leaves only with
    /// `flush`.
    #[inline]
    pub fn next_payload(
        &mut self,
        (bytes, parts): (usize, usize),
        paused: bool,
        flush: bool,
    ) -> Option<Payload> {
        if let Some(record) = self.control.pop_front() {
            return Some(Payload { record: Some(record), parts: Parts::new(), charge: None });
        } else if let Some((request, rest)) = self.fragments.front_mut() {
            let record = Some(Record::Fragment { request: *request });
            let parts = rest.take(bytes - Record::FRAGMENT_LEN, parts);
            if rest.is_empty() {
                self.fragments.pop_front();
            }
            return Some(Payload { record, parts, charge: None });
        } else if paused {
            return None;
        }
        let (first, next) = (bytes - Record::FIRST_LEN, bytes - Record::NEXT_LEN);
        let room = Room { whole: bytes - RUN_LEN, first, next, parts };
        let (outgoing, parts, charge) = self.backlog.next(room, flush)?;
        let record = match outgoing {
            Outgoing::Pack => None,
            Outgoing::Whole { label: Tag(tag), len } => {
                Some(Record::Run { count: 1, len: len as u16, tag })
            }
            Outgoing::First { label: Tag(tag), len } => Some(Record::First { len, tag }),
            Outgoing::Next => Some(Record::Next),
            Outgoing::Rts { label: Tag(tag), len, id, .. } => {
                let place = self.large.binary_search_by_key(&id, |it| it.id);
                let direct = place.is_ok_and(|place| self.large[place].direct);
                Some(Record::Rts { len, tag, id, direct })
            }
        };
        Some(Payload { record, parts, charge })
    }

    #[inline]
    pub fn acknowledge(&mut self, payload: &Payload) {
        payload.charge.into_iter().for_each(|charge| self.backlog.release(charge));
    }
}
