//! Large messages wait at their sender until the receiver has a buffer for them.
//!
//! The sender announces one with an RTS (ready to send). The receiver answers with a CTS (clear to
//! send), and the bytes then go straight into its buffer, or in fragments that it copies there.

use super::parts::Remainder;
use crate::buffers::{Buffer, BufferList, SharedBuffer};
use std::collections::VecDeque;

struct Announced {
    id: u64,
    len: u32,
    parts: Remainder,
}

/// The messages that a sender has announced, or is about to, oldest first.
#[derive(Default)]
pub(crate) struct Announcements {
    messages: VecDeque<Announced>,
    bytes: usize,
}

impl Announcements {
    /// `id` is above that of every earlier one.
    pub(super) fn add(&mut self, id: u64, len: u32, parts: Remainder) {
        self.bytes += len as usize;
        self.messages.push_back(Announced { id, len, parts });
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn oldest(&self) -> Option<u64> {
        self.messages.front().map(|message| message.id)
    }

    pub(super) fn newest(&self) -> Option<u64> {
        self.messages.back().map(|message| message.id)
    }

    fn find(&self, id: u64) -> Option<usize> {
        self.messages.binary_search_by_key(&id, |message| message.id).ok()
    }

    /// Answers a CTS for the first `len` bytes. The message stays, as the receiver may ask again.
    pub fn copy_of(&self, id: u64, len: u32) -> Option<Remainder> {
        let message = &self.messages[self.find(id)?];
        let mut parts = (1..=message.len).contains(&len).then(|| message.parts.clone())?;
        Some(Remainder::of(parts.take(len as usize, usize::MAX)))
    }

    /// The parts of all messages, the oldest's first.
    pub fn parts_mut(&mut self) -> impl Iterator<Item = impl Iterator<Item = &mut SharedBuffer>> {
        self.messages.iter_mut().map(|message| message.parts.parts_mut())
    }

    /// Frees a message, and says whether it was there.
    pub fn finish(&mut self, id: u64) -> bool {
        let message = self.find(id).and_then(|place| self.messages.remove(place));
        message.inspect(|message| self.bytes -= message.len as usize).is_some()
    }

    pub(super) fn shrink(&mut self) {
        self.messages.shrink_to_fit();
    }
}

/// Copies a message's fragments, which come in order, into the receiver's buffers.
#[derive(Default)]
pub(crate) struct Reassembly {
    pub buffers: BufferList,
    missing: usize,
}

impl Reassembly {
    /// The buffers have room for `len` bytes.
    pub fn new(mut buffers: BufferList, len: usize) -> Self {
        buffers.iter_mut().for_each(Buffer::clear);
        Self { buffers, missing: len }
    }

    /// Says whether the message is whole now, unless the fragment is too long for it.
    pub fn append(&mut self, mut fragment: &[u8]) -> Option<bool> {
        self.missing = self.missing.checked_sub(fragment.len())?;
        for buffer in self.buffers.iter_mut() {
            let (now, later) =
                fragment.split_at(fragment.len().min(buffer.capacity() - buffer.len()));
            buffer.extend_from_slice(now);
            fragment = later;
        }
        Some(self.missing == 0)
    }
}
