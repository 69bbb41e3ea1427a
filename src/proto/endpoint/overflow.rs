//! Flow control for a peer that goes on sending while the queue of unexpected messages is full.
//!
//! The tags that overflow are paused one by one. That holds back the peer's *calls* under them,
//! while all that it has accepted still flows, so other tags are neither stalled nor reordered.
//! Only if that does not stem the flow is the peer paused as a whole.

use super::transport::MAX_WINDOW;

/// So much of a peer or a tag is let in, however full others have made the queue.
pub const ALLOWANCE: usize = 16 << 10;
pub const MAX_PAUSED_TAGS: usize = 16;
/// Room for the backlog that a sender had accepted before it heard of a pause.
const MAX_OVERFLOW: usize = 4 << 20;

struct TagState {
    tag: u64,
    bytes: usize,
    paused: bool,
}

/// What a peer has added to the queue since that was full, less what was taken of its messages.
#[derive(Default)]
pub struct Overflow {
    tags: Vec<TagState>,
    other_bytes: usize,
    /// While the whole peer is paused: how many packets of messages it has sent since.
    packets: Option<usize>,
}

impl Overflow {
    #[inline]
    pub fn pauses_peer(&self) -> bool {
        self.packets.is_some()
    }

    /// Counts packets of messages, and says whether they can have left before the peer was paused.
    pub fn admits_packets(&mut self, count: usize) -> bool {
        self.packets.iter_mut().for_each(|packets| *packets += count);
        self.packets.is_none_or(|packets| packets <= MAX_WINDOW)
    }

    /// Counts a message that is queued, and says whether its tag is to be paused now.
    pub fn add(&mut self, tag: u64, bytes: usize) -> bool {
        if self.tags.len() < MAX_PAUSED_TAGS && self.tags.iter().all(|state| state.tag != tag) {
            self.tags.push(TagState { tag, bytes: 0, paused: false });
        }
        let mut pauses = false;
        match self.tags.iter_mut().find(|state| state.tag == tag) {
            Some(state) => {
                state.bytes += bytes;
                pauses = state.bytes > ALLOWANCE && !std::mem::replace(&mut state.paused, true);
            }
            None => self.other_bytes += bytes,
        }
        self.review();
        pauses
    }

    /// Counts a message that is taken, and says whether its tag is to be resumed now.
    pub fn remove(&mut self, tag: u64, bytes: usize) -> bool {
        let mut resumes = false;
        match self.tags.iter().position(|state| state.tag == tag) {
            Some(place) if self.tags[place].bytes > bytes => self.tags[place].bytes -= bytes,
            Some(place) => resumes = self.tags.swap_remove(place).paused,
            None => self.other_bytes = self.other_bytes.saturating_sub(bytes),
        }
        self.review();
        resumes
    }

    fn review(&mut self) {
        let tagged: usize = self.tags.iter().map(|state| state.bytes).sum();
        let pauses = self.other_bytes > ALLOWANCE || tagged > MAX_OVERFLOW;
        self.packets = pauses.then_some(self.packets.unwrap_or(0));
    }

    /// The paused tags, which count as resumed from now on.
    pub fn resume_tags(&mut self) -> impl Iterator<Item = u64> {
        self.tags
            .iter_mut()
            .filter_map(|state| std::mem::take(&mut state.paused).then_some(state.tag))
    }
}
