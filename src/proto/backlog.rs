//! What has been accepted for one peer and waits to be sent, and how it is cut into frames.

use super::{
    pack::{Label, Packer},
    parts::{Parts, Remainder},
    rendezvous::Announcements,
};
use crate::buffers::{Buffer, Gather, SharedBuffer};
use std::collections::VecDeque;

/// What may wait for a peer or a reader that takes nothing, however small the pool: about what a
/// socket holds.
pub(crate) const SOCKET_BUFFER: usize = 4 << 20;

/// How much of a message fits into one frame or packet.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    /// The bytes of one that goes whole, of the first fragment of a longer one, and of each other.
    pub whole: usize,
    pub first: usize,
    pub next: usize,
    pub parts: usize,
}

/// What the next frame or packet holds.
pub(crate) enum Outgoing<L> {
    Pack,
    Whole {
        label: L,
        len: u32,
    },
    First {
        label: L,
        len: u32,
    },
    Next,
    /// It announces a large message.
    Rts {
        label: L,
        len: u32,
        id: u64,
        part_count: usize,
    },
}

enum Entry<L> {
    Pack(SharedBuffer),
    Message { label: L, len: u32, rest: Remainder, begun: bool },
    Rts { label: L, len: u32, id: u64, part_count: usize },
}

/// The point that a flush waits for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    entries: u64,
    announced: Option<u64>,
}

impl Mark {
    /// Also waits for the large messages up to this id, of which some may have left the backlog.
    pub fn up_to_large(self, id: u64) -> Self {
        Self { announced: Some(id), ..self }
    }

    /// Whether it waits for the large message with this id.
    pub fn includes_large(&self, id: u64) -> bool {
        Some(id) <= self.announced
    }
}

/// Each entry has a charge, the bytes that it counts for until the caller [releases](Self::release) it.
pub(crate) struct Backlog<L> {
    entries: VecDeque<(Entry<L>, u32)>,
    /// The pack behind the entries, which still takes messages.
    open: Option<Packer<L>>,
    pub large: Announcements,
    /// The oldest large message that was discarded.
    lost_large: Option<u64>,
    accepted: u64,
    released: u64,
    charged: usize,
}

impl<L> Default for Backlog<L> {
    fn default() -> Self {
        let (entries, open, large) = Default::default();
        Self { entries, open, large, lost_large: None, accepted: 0, released: 0, charged: 0 }
    }
}

impl<L: Label> Backlog<L> {
    /// How many entries have not left whole, the open pack included.
    #[inline]
    pub fn unsent(&self) -> usize {
        self.entries.len() + usize::from(self.open.is_some())
    }

    /// Whether any of those is not the open pack.
    #[inline]
    pub fn has_closed_entries(&self) -> bool {
        !self.entries.is_empty()
    }

    /// Whether every entry is released and every large message finished.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.released == self.accepted && self.large.is_empty()
    }

    #[inline]
    pub fn charged(&self) -> usize {
        self.charged
    }

    pub fn mark(&self) -> Mark {
        Mark { entries: self.accepted, announced: self.large.newest().or(self.lost_large) }
    }

    /// Whether all is settled that was accepted before `mark`.
    pub fn has_passed(&self, mark: Mark) -> bool {
        self.released >= mark.entries
            && self.lost_large.or(self.large.oldest()).is_none_or(|id| !mark.includes_large(id))
    }

    #[inline]
    pub fn open_pack(&mut self) -> Option<&mut Packer<L>> {
        self.open.as_mut()
    }

    /// Starts a pack in `frame`, which the caller must put a message into. It is charged whole.
    #[inline]
    pub fn start_pack(&mut self, frame: Buffer) -> &mut Packer<L> {
        self.close_pack();
        self.accepted += 1;
        self.charged += frame.capacity();
        self.open.insert(Packer::new(frame))
    }

    #[inline]
    pub fn close_pack(&mut self) {
        if let Some(pack) = self.open.take().map(Packer::finish) {
            let charge = pack.capacity() as u32;
            self.entries.push_back((Entry::Pack(pack.freeze()), charge));
        }
    }

    #[inline]
    fn push(&mut self, entry: Entry<L>, charge: usize) {
        self.close_pack();
        self.entries.push_back((entry, charge as u32));
        self.accepted += 1;
        self.charged += charge;
    }

    /// Adds a message of `len` bytes that travels in its own buffers, in fragments if need be.
    #[inline]
    pub fn push_message(&mut self, label: L, len: usize, message: impl Gather, charge: usize) {
        let (len, rest) = (len as u32, Remainder::of(message));
        self.push(Entry::Message { label, len, rest, begun: false }, charge);
    }

    /// Counts a message that has left without waiting here, as nothing was unsent.
    #[inline]
    pub fn count_sent(&mut self, charge: usize) {
        self.accepted += 1;
        self.charged += charge;
    }

    /// Adds one that is only announced. `id` is above that of every earlier one.
    pub fn push_large(
        &mut self,
        label: L,
        len: usize,
        message: impl Gather,
        id: u64,
        charge: usize,
    ) {
        let (len, parts) = (len as u32, Remainder::of(message));
        self.push(Entry::Rts { label, len, id, part_count: parts.part_count() }, charge);
        self.large.add(id, len, parts);
    }

    /// The next entries, as far as they are closed packs, or messages of which nothing has left. Each
    /// comes with a message's label and length, and with its parts, last first.
    #[inline]
    pub fn next_whole(&self) -> impl Iterator<Item = (Option<(L, u32)>, &[SharedBuffer])> {
        self.entries.iter().map_while(|(entry, _)| match entry {
            Entry::Pack(pack) => Some((None, std::slice::from_ref(pack))),
            Entry::Message { label, len, rest, begun: false } => {
                Some((Some((*label, *len)), rest.parts()))
            }
            _ => None,
        })
    }

    /// The next frame with its bytes, and the charge of the entry if it ends one. The open pack
    /// leaves only with `flush`.
    #[inline]
    pub fn next(&mut self, room: Room, flush: bool) -> Option<(Outgoing<L>, Parts, Option<u32>)> {
        if flush && self.entries.is_empty() {
            self.close_pack();
        }
        let (entry, charge) = self.entries.front_mut()?;
        let (charge, mut parts) = (Some(*charge), Parts::new());
        let outgoing = match entry {
            Entry::Message { label, len, rest, begun } => {
                let (label, len) = (*label, *len);
                let fits = len as usize <= room.whole && rest.part_count() <= room.parts;
                let (outgoing, bytes) = match std::mem::replace(begun, true) {
                    true => (Outgoing::Next, room.next),
                    false if fits => (Outgoing::Whole { label, len }, room.whole),
                    false => (Outgoing::First { label, len }, room.first),
                };
                parts = rest.take(bytes, room.parts);
                if !rest.is_empty() {
                    return Some((outgoing, parts, None));
                }
                outgoing
            }
            &mut Entry::Rts { label, len, id, part_count } => {
                Outgoing::Rts { label, len, id, part_count }
            }
            Entry::Pack(_) => Outgoing::Pack,
        };
        if let Some((Entry::Pack(pack), _)) = self.entries.pop_front() {
            parts.push(pack);
        }
        Some((outgoing, parts, charge))
    }

    /// Ends the oldest entry that has left.
    #[inline]
    pub fn release(&mut self, charge: u32) {
        self.released += 1;
        self.charged -= charge as usize;
    }

    /// Lets `replace` put each buffer's bytes somewhere else.
    pub fn replace_parts(&mut self, mut replace: impl FnMut(&mut SharedBuffer)) {
        self.close_pack();
        for (entry, _) in &mut self.entries {
            match entry {
                Entry::Pack(pack) => replace(pack),
                Entry::Message { rest, .. } => rest.parts_mut().for_each(&mut replace),
                Entry::Rts { .. } => {}
            }
        }
        self.large.parts_mut().flatten().for_each(replace);
    }

    /// Frees all that waits. No mark passes that had not by now.
    pub fn discard(&mut self) {
        let Self { accepted, released, .. } = *self;
        let lost_large = self.lost_large.or(self.large.oldest());
        *self = Self { accepted, released, lost_large, ..Self::default() };
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        self.entries.shrink_to_fit();
        self.large.shrink();
    }
}
