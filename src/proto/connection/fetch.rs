//! Large messages on their way in: announced by an RTS, then fetched into one buffer each.
//!
//! The bytes come over the bulk queue pair, or else in fragments that are copied into place. Either
//! end can choose fragments: the receiver by its CTS, and the sender by an empty bulk send. A very large
//! one may be striped over rails instead.

use super::{
    header::Frame,
    limits::{MAX_FETCHES, Violation},
};
use crate::buffers::Buffer;
use std::collections::VecDeque;

enum State {
    Announced,
    /// The rest of its buffer is posted on the bulk queue pair.
    Posted,
    /// Fragments are to fill this rest of its buffer.
    Filling(Buffer),
    /// It is to come over TCP as one fragment, which brings its buffer.
    Streaming,
    /// A transfer is writing it, which outlives any path. Nothing else is under way meanwhile.
    Striped,
    Complete,
}

struct Large {
    len: usize,
    /// It takes more than one receive.
    in_parts: bool,
    state: State,
    /// What has arrived of it.
    front: Option<Buffer>,
}

impl Large {
    fn append(&mut self, part: Buffer) {
        match &mut self.front {
            Some(front) => front.try_unsplit(part).expect("the parts of one buffer"),
            None => self.front = Some(part),
        }
    }
}

/// The next message to find a buffer for.
#[derive(Clone, Copy)]
pub(crate) struct Fetch {
    pub len: usize,
    /// The reader waits for it, so it is fetched whatever that costs.
    pub is_needed: bool,
    /// Nothing else is under way, so it may be asked for in fragments.
    pub is_alone: bool,
}

#[derive(Default)]
pub(crate) struct Fetches {
    /// Announced and unread. Up to `complete` they are whole, and up to `started` have a buffer.
    messages: VecDeque<Large>,
    complete: usize,
    started: usize,
    /// How many went before them.
    taken: u64,
    bytes: usize,
    is_wanted: bool,
    unsent_fragment_cts: bool,
    unsent_cts: u16,
}

impl Fetches {
    /// The bytes of the messages that have a buffer.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether an announced message has no buffer yet.
    #[inline]
    pub fn has_unstarted(&self) -> bool {
        self.started < self.messages.len()
    }

    pub fn has_complete(&self) -> bool {
        self.complete > 0
    }

    pub fn is_under_way(&self) -> bool {
        self.complete < self.started
    }

    /// Whether the oldest message under way takes fragments.
    pub fn is_filling(&self) -> bool {
        matches!(self.messages.get(self.complete), Some(Large { state: State::Filling(_), .. }))
    }

    /// Whether the reader waits for the oldest message under way.
    pub(super) fn is_needed(&self) -> bool {
        self.is_wanted && self.complete == 0
    }

    pub(super) fn on_rts(&mut self, len: usize, in_parts: bool) {
        self.messages.push_back(Large { len, in_parts, state: State::Announced, front: None });
    }

    pub fn next(&self) -> Option<Fetch> {
        let under_way = self.started - self.complete;
        // The receives for a message's later parts must come next in the queue.
        let last = self.started.checked_sub(1).map(|last| &self.messages[last]);
        let is_blocked = matches!(last, Some(Large { in_parts: true, state: State::Posted, .. }))
            || self.is_striped();
        let next =
            self.messages.get(self.started).filter(|_| !is_blocked && under_way < MAX_FETCHES)?;
        Some(Fetch {
            len: next.len,
            is_needed: self.is_wanted && self.started == 0,
            is_alone: under_way == 0,
        })
    }

    /// The [next](Self::next) message's buffer is posted on the bulk queue pair.
    pub fn start_in_bulk(&mut self) {
        self.start(State::Posted);
        self.unsent_cts = self.unsent_cts.saturating_add(1);
    }

    pub fn start_in_fragments(&mut self, buffer: Buffer) {
        self.start(State::Filling(buffer));
        self.unsent_fragment_cts = true;
    }

    pub fn start_on_stream(&mut self) {
        self.start(State::Streaming);
        self.unsent_fragment_cts = true;
    }

    pub fn start_striped(&mut self) {
        self.start(State::Striped);
    }

    pub fn is_striped(&self) -> bool {
        matches!(self.messages.get(self.complete), Some(Large { state: State::Striped, .. }))
    }

    /// Takes the message that [is striped](Self::is_striped).
    pub fn on_striped(&mut self, whole: Buffer) {
        self.finish_oldest(whole);
    }

    fn finish_oldest(&mut self, whole: Buffer) {
        let message = &mut self.messages[self.complete];
        (message.front, message.state) = (Some(whole), State::Complete);
        self.count_complete();
    }

    /// The length of the fragment that is awaited on TCP.
    pub fn streaming_len(&self) -> Option<usize> {
        let message = self.messages.get(self.complete);
        message.filter(|it| matches!(it.state, State::Streaming)).map(|it| it.len)
    }

    pub(super) fn on_streamed(&mut self, whole: Buffer) -> Result<(), Violation> {
        if self.streaming_len() != Some(whole.len()) {
            return Err(Violation("a fragment of no message"));
        }
        self.finish_oldest(whole);
        Ok(())
    }

    /// How many have arrived whole, up to the first that has not.
    pub(super) fn landed(&self) -> u64 {
        self.taken + self.complete as u64
    }

    /// Their path is gone, so all after those are to be asked for anew.
    pub(super) fn restart(&mut self) {
        let kept = self.complete + usize::from(self.is_striped());
        for message in self.messages.range_mut(kept..self.started) {
            (message.state, message.front) = (State::Announced, None);
            self.bytes -= message.len;
        }
        (self.started, self.unsent_cts, self.unsent_fragment_cts) = (kept, 0, false);
    }

    fn start(&mut self, state: State) {
        let message = &mut self.messages[self.started];
        (message.state, self.bytes, self.started) =
            (state, self.bytes + message.len, self.started + 1);
    }

    /// Takes the oldest posted buffer, which has been filled. Gives the rest of it to post again.
    pub(super) fn on_landed(&mut self, mut part: Buffer) -> Result<Option<Buffer>, Violation> {
        let mut under_way = self.messages.range_mut(self.complete..self.started);
        let Some(message) = under_way.find(|it| matches!(it.state, State::Posted)) else {
            return Ok(None);
        };
        if part.is_empty() {
            message.state = State::Filling(part);
            return Ok(None);
        }
        let is_short = part.len() < part.capacity();
        if is_short && !message.in_parts {
            // The next buffer to land is not this message's.
            message.state = State::Announced;
            return Err(Violation("a large message that is shorter than announced"));
        }
        let rest = is_short.then(|| part.split_off(part.len()));
        message.append(part);
        if is_short {
            // A peer can send part after part while no CTS leaves.
            self.unsent_cts = self.unsent_cts.saturating_add(1);
        } else {
            message.state = State::Complete;
            self.count_complete();
        }
        Ok(rest)
    }

    pub(super) fn on_fragment(&mut self, fragment: &[u8]) -> Result<(), Violation> {
        let stray = Violation("a fragment of no message");
        let message = self.messages.get_mut(self.complete).ok_or(stray)?;
        let State::Filling(rest) = &mut message.state else { return Err(stray) };
        if !(1..=rest.capacity() - rest.len()).contains(&fragment.len()) {
            return Err(stray);
        }
        rest.extend_from_slice(fragment);
        if rest.len() == rest.capacity()
            && let State::Filling(rest) = std::mem::replace(&mut message.state, State::Complete)
        {
            message.append(rest);
            self.count_complete();
        }
        Ok(())
    }

    fn count_complete(&mut self) {
        let is_complete = |message: &&Large| matches!(message.state, State::Complete);
        self.complete += self.messages.range(self.complete..).take_while(is_complete).count();
    }

    /// The oldest message, if it is whole. Otherwise it is wanted from now on.
    pub(super) fn take(&mut self) -> Option<Buffer> {
        self.is_wanted = self.complete == 0;
        self.complete = self.complete.checked_sub(1)?;
        let message = self.messages.pop_front()?;
        self.taken += 1;
        (self.started, self.bytes) = (self.started - 1, self.bytes - message.len);
        message.front
    }

    #[inline]
    pub(super) fn owes_cts(&self) -> bool {
        self.unsent_cts > 0 || self.unsent_fragment_cts
    }

    /// A message in fragments is older than any other whose CTS has not left.
    pub(super) fn poll_transmit(&mut self) -> Option<Frame> {
        if std::mem::take(&mut self.unsent_fragment_cts) {
            return Some(Frame::FragmentCts);
        }
        Some(std::mem::take(&mut self.unsent_cts)).filter(|&count| count > 0).map(Frame::Cts)
    }

    pub(super) fn shrink(&mut self) {
        self.messages.shrink_to_fit();
    }
}
