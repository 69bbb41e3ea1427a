use super::record::{Credit, SMALL, precedes};
use crate::fabric::soft::ReceiveQueue;

/// A queue pair's receives or a shared queue's, and what senders are told about them.
pub(super) struct Receives {
    pub queue: ReceiveQueue,
    /// The links with a message that found no receive.
    pub starved: Vec<usize>,
    /// For a shared queue, the least size of its buffers.
    shared_size: Option<u32>,
    posted: u32,
    /// The smallest receive before `boundary`, and the smallest since. The first is forgotten
    /// when those have all been used, so that one small receive does not lower the credit for ever.
    smallest: [u32; 2],
    boundary: u32,
}

impl Receives {
    pub fn new(shared_size: Option<usize>) -> Self {
        Self {
            queue: ReceiveQueue::default(),
            starved: Vec::new(),
            shared_size: shared_size.map(|size| size.min(SMALL) as u32),
            posted: 0,
            smallest: [SMALL as u32; 2],
            boundary: 0,
        }
    }

    pub fn is_shared(&self) -> bool {
        self.shared_size.is_some()
    }

    /// Counts receives that were posted when `used` of the earlier ones had been used.
    #[inline]
    pub fn count(&mut self, count: usize, smallest: u32, used: u32) {
        if !precedes(used, self.boundary) {
            let unused = if used == self.posted { SMALL as u32 } else { self.smallest[1] };
            (self.smallest, self.boundary) = ([unused, SMALL as u32], self.posted);
        }
        self.smallest[1] = self.smallest[1].min(smallest);
        self.posted = self.posted.wrapping_add(count as u32);
    }

    /// The credit word.
    #[inline]
    pub fn credit(&self) -> u64 {
        match self.shared_size {
            Some(size) => Credit { posted: 0, size }.encode() | Credit::UNLIMITED,
            None => Credit { posted: self.posted, size: self.smallest[0].min(self.smallest[1]) }
                .encode(),
        }
    }
}
