//! A sender's large messages, from their RTS until the receiver is known to have them whole.
//!
//! Their bytes stay in the backlog's announcements for that long, so that any of them can be asked
//! for again on another path.

use super::limits::Violation;
use crate::{
    buffers::{Domain, Gathered, SharedBuffer},
    proto::{Parts, Remainder, Room, rendezvous::Announcements},
};
use std::collections::VecDeque;

const UNANNOUNCED: Violation = Violation("a CTS for a message that was not announced");

/// A large message, by its id among the announcements.
#[derive(Clone, Copy)]
pub(super) struct Large {
    pub id: u64,
    pub len: u32,
    /// It takes more than one send on the bulk queue pair.
    pub in_parts: bool,
}

#[derive(Default)]
pub(super) struct Announced {
    /// Each with the requests of the two queue pairs up to its last byte, once that is posted.
    messages: VecDeque<(Large, Option<[u64; 2]>)>,
    /// How many of them have had their last CTS, and how many went before them.
    cleared: usize,
    finished: u64,
    /// What is left of the next, if part of it has gone over the bulk queue pair.
    rest: Option<Remainder>,
    /// Those that are going in fragments, by their ids.
    fragments: VecDeque<(u64, Remainder)>,
    /// The one that a transfer is writing, whatever becomes of the path.
    striped: Option<u64>,
    /// The sends that the bulk queue pair was given.
    pub bulk_sends: u64,
    /// The bytes of those that are wholly posted.
    pub posted_bytes: usize,
}

impl Announced {
    pub fn push(&mut self, large: Large) {
        self.messages.push_back((large, None));
    }

    /// Takes back the last, whose RTS was lost.
    pub fn pop(&mut self) -> Option<Large> {
        self.messages.pop_back().map(|(large, _)| large)
    }

    #[inline]
    pub fn in_fragments(&self) -> usize {
        self.fragments.len()
    }

    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// What is left to send of the oldest message that waits for a CTS.
    fn take_next(&mut self, all: &Announcements) -> Result<(u64, Remainder), Violation> {
        let (Large { id, len, .. }, _) = *self.messages.get(self.cleared).ok_or(UNANNOUNCED)?;
        Ok((id, self.rest.take().or_else(|| all.copy_of(id, len)).ok_or(UNANNOUNCED)?))
    }

    /// Up to `most` buffers for the bulk receive that the peer has posted. None at all means that
    /// the device does not know the message's memory, and that it follows in fragments.
    pub fn on_cts(
        &mut self,
        all: &Announcements,
        most: usize,
        domain: Domain,
    ) -> Result<Parts, Violation> {
        let (id, mut rest) = self.take_next(all)?;
        self.bulk_sends += 1;
        if rest.parts_mut().any(|part| !part.is_of(domain)) {
            self.rest = Some(rest);
            return self.on_fragment_cts(all).map(|()| Parts::new());
        }
        let parts = rest.take(usize::MAX, most);
        if rest.is_empty() {
            self.cleared += 1;
            self.note_posted(id, 0);
        } else {
            self.rest = Some(rest);
        }
        Ok(parts)
    }

    pub fn on_fragment_cts(&mut self, all: &Announcements) -> Result<(), Violation> {
        let message = self.take_next(all)?;
        self.fragments.push_back(message);
        self.cleared += 1;
        Ok(())
    }

    /// The buffers of the oldest message, which the receiver wants written over rails.
    pub fn start_striped(&mut self, all: &Announcements) -> Result<Parts, Violation> {
        if self.striped.is_some() || self.rest.is_some() {
            return Err(UNANNOUNCED);
        }
        let (id, mut rest) = self.take_next(all)?;
        (self.striped, self.cleared) = (Some(id), self.cleared + 1);
        Ok(rest.take(usize::MAX, usize::MAX))
    }

    /// The receiver has that one whole.
    pub fn finish_striped(&mut self) {
        self.striped.take().into_iter().for_each(|id| self.note_posted(id, 0));
    }

    /// The next fragment, which the main queue pair sends as its `request`.
    pub fn next_fragment(&mut self, room: Room, request: u64) -> Option<Parts> {
        let (id, rest) = self.fragments.front_mut()?;
        let (id, parts) = (*id, rest.take(room.next, room.parts));
        if rest.is_empty() {
            self.fragments.pop_front();
            self.note_posted(id, request);
        }
        Some(parts)
    }

    fn note_posted(&mut self, id: u64, request: u64) {
        if let Some((large, due)) = self.messages.iter_mut().find(|(large, _)| large.id == id) {
            *due = Some([request, self.bulk_sends]);
            self.posted_bytes += large.len as usize;
        }
    }

    /// Frees those at the front that the requests which have `succeeded` have delivered.
    #[inline]
    pub fn confirm(&mut self, all: &mut Announcements, succeeded: [u64; 2]) {
        while let Some(&(large, Some(due))) = self.messages.front()
            && (0..2).all(|at| due[at] <= succeeded[at])
        {
            self.messages.pop_front();
            all.finish(large.id);
            (self.cleared, self.finished) = (self.cleared - 1, self.finished + 1);
            self.posted_bytes -= large.len as usize;
        }
    }

    /// The receiver has `landed` messages whole, and will ask for the others anew.
    pub fn restart(&mut self, all: &mut Announcements, landed: u64) -> Option<()> {
        let count = usize::try_from(landed.checked_sub(self.finished)?).ok()?;
        let mut messages = std::mem::take(&mut self.messages);
        (count <= messages.len()).then_some(())?;
        messages.drain(..count).for_each(|(large, _)| _ = all.finish(large.id));
        messages.iter_mut().for_each(|(_, due)| *due = None);
        let striped = self.striped;
        let cleared = messages.front().is_some_and(|(large, _)| Some(large.id) == striped).into();
        *self = Self { messages, cleared, striped, finished: landed, ..Self::default() };
        Some(())
    }

    /// The receiver has read them all.
    pub fn finish_all(&mut self, all: &mut Announcements) {
        self.restart(all, self.finished + self.messages.len() as u64);
    }

    pub fn parts_mut(&mut self) -> impl Iterator<Item = &mut SharedBuffer> {
        let fragments = self.fragments.iter_mut().map(|(_, rest)| rest);
        fragments.chain(&mut self.rest).flat_map(Remainder::parts_mut)
    }
}
