//! Several small messages in one frame or packet: runs of equal label and length, each under a header.

use crate::{
    buffers::{Buffer, Domain, Gather, Span},
    copy::copy_slice,
};

/// Without it, a frame of empty messages would never fill.
pub(super) const MAX_MESSAGES: usize = 4096;

/// What a protocol sends with each message, such as a tag.
pub(crate) trait Label: Copy + Eq {
    const HEADER_LEN: usize;
    /// The most messages under one header.
    const MAX_RUN: u16;

    fn write_header(self, len: u16, count: u16, to: &mut [u8]);
}

/// A pack that is being filled.
pub(crate) struct Packer<L> {
    frame: Buffer,
    /// Where the last run's header is, and what it will say.
    header_at: usize,
    run: Option<(L, usize)>,
    run_count: u16,
    messages: usize,
}

impl<L: Label> Packer<L> {
    /// The longest message that an empty pack of `capacity` bytes takes.
    pub const fn longest(capacity: usize) -> usize {
        capacity - L::HEADER_LEN
    }

    pub fn new(frame: Buffer) -> Self {
        Self { frame, header_at: 0, run: None, run_count: 0, messages: 0 }
    }

    /// Adds a message of `len` bytes, which the caller then writes, unless the pack is full.
    #[inline]
    pub fn add(&mut self, label: L, len: usize) -> Option<&mut [u8]> {
        let room = self.frame.capacity() - self.frame.len();
        if len > room || self.messages == MAX_MESSAGES {
            return None;
        }
        if self.run != Some((label, len)) || self.run_count == L::MAX_RUN {
            if len + L::HEADER_LEN > room {
                return None;
            }
            self.end_run();
            (self.header_at, self.run, self.run_count) = (self.frame.len(), Some((label, len)), 0);
            self.frame.grow(L::HEADER_LEN);
        }
        self.run_count += 1;
        self.messages += 1;
        Some(self.frame.grow(len))
    }

    /// Copies messages from the front while they fit, are of `domain` and have at most `longest`
    /// bytes. Says how many, and their bytes.
    #[inline]
    pub fn add_many<B: Gather>(
        &mut self,
        label: L,
        messages: &[B],
        longest: usize,
        domain: Domain,
    ) -> (usize, usize) {
        let (mut count, mut bytes) = (0, 0);
        while let Some(message) = messages.get(count)
            && let len = message.byte_len()
            && len <= longest
            && message.is_admitted_by(domain)
            && let Some(room) = self.add(label, len)
        {
            message.copy_to(room);
            let rest = &messages[count + 1..];
            let alike = match rest.first().is_some_and(|next| next.byte_len() == len) {
                true => self.extend_run(len, rest, domain),
                false => 0,
            };
            (count, bytes) = (count + 1 + alike, bytes + (1 + alike) * len);
        }
        (count, bytes)
    }

    /// Adds single buffers of `len` bytes to the last run, and says how many.
    // On its own it has the registers for a tight loop.
    #[inline(never)]
    fn extend_run<B: Gather>(&mut self, len: usize, messages: &[B], domain: Domain) -> usize {
        let most = (MAX_MESSAGES - self.messages).min((L::MAX_RUN - self.run_count).into());
        let (start, mut count) = (self.frame.len(), 0);
        let mut room = self.frame.grow(self.frame.capacity() - start);
        for message in messages.iter().take(most) {
            let alike = |span: &&Span| span.len() == len && span.domain() == domain;
            let Some(span) = message.only_span().filter(alike) else { break };
            let Some(place) = room.split_off_mut(..len) else { break };
            copy_slice(span.bytes(), place);
            count += 1;
        }
        self.frame.truncate(start + count * len);
        self.run_count += count as u16;
        self.messages += count;
        count
    }

    #[inline]
    fn end_run(&mut self) {
        if let Some((label, len)) = self.run {
            let header = &mut self.frame[self.header_at..][..L::HEADER_LEN];
            label.write_header(len as u16, self.run_count, header);
        }
    }

    pub fn finish(mut self) -> Buffer {
        self.end_run();
        self.frame
    }
}
