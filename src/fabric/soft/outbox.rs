use crate::{
    address::QueuePairNumber,
    fabric::{Completion, Event, QueueId, Status, WorkId},
};
use std::collections::VecDeque;

/// Completions and events that wait for the next poll.
#[derive(Default)]
pub(crate) struct Outbox {
    completions: VecDeque<Completion>,
    events: Vec<Event>,
}

impl Outbox {
    #[inline]
    pub fn push(&mut self, completion: Completion) {
        self.completions.push_back(completion);
    }

    /// Ends a send of any status, or a receive that failed.
    #[inline]
    pub fn end(&mut self, queue_number: QueuePairNumber, id: WorkId, status: Status) {
        self.push(Completion { id, status, queue_number, ..Completion::default() });
    }

    /// Reports `event` once every completion before it has been polled.
    pub fn report(&mut self, event: Event) {
        self.events.push(event);
    }

    /// Drops the events of a queue pair that is reset or destroyed, as its id may be used again.
    pub fn forget(&mut self, queue: QueueId) {
        self.events.retain(|event| !event.is_about(queue));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.completions.is_empty() && self.events.is_empty()
    }

    /// Fills the front of `completions`, and returns how many. Events follow the last of them.
    #[inline]
    pub fn drain(&mut self, completions: &mut [Completion], events: &mut Vec<Event>) -> usize {
        let mut count = 0;
        while let Some(slot) = completions.get_mut(count)
            && let Some(completion) = self.completions.pop_front()
        {
            *slot = completion;
            count += 1;
        }
        if !self.events.is_empty() && self.completions.is_empty() {
            events.append(&mut self.events);
        }
        count
    }
}
