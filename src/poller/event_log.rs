use super::waiters::WaitList;
use std::collections::VecDeque;

/// The latest events, for any number of streams that each have a cursor. Older ones are dropped,
/// and a stream that had not read them is told so.
pub(crate) struct EventLog<T> {
    events: VecDeque<T>,
    kept: usize,
    dropped: u64,
    pub waiters: WaitList,
}

impl<T: Clone> EventLog<T> {
    pub fn new(kept: usize) -> Self {
        Self { events: VecDeque::new(), kept, dropped: 0, waiters: WaitList::default() }
    }

    /// The place of the next event, where a new stream starts.
    pub fn cursor(&self) -> u64 {
        self.dropped + self.events.len() as u64
    }

    /// The event at `cursor`, or one that says how many were `missed`.
    pub fn next(&self, cursor: &mut u64, missed: fn(u64) -> T) -> Option<T> {
        if *cursor < self.dropped {
            return Some(missed(self.dropped - std::mem::replace(cursor, self.dropped)));
        }
        self.events.get((*cursor - self.dropped) as usize).cloned().inspect(|_| *cursor += 1)
    }

    pub fn push(&mut self, event: T) {
        if self.events.len() == self.kept {
            self.events.pop_front();
            self.dropped += 1;
        }
        self.events.push_back(event);
    }
}
