use super::{Cursor, Outbox};
use crate::{
    address::{LocalKey, QueuePairNumber},
    fabric::{ReceiveRequest, Sge, Status, WorkId},
};
use smallvec::SmallVec;
use std::collections::VecDeque;

/// Posted receives in order: a queue pair's own, or a shared receive queue's.
#[derive(Default)]
pub(crate) struct ReceiveQueue {
    /// One that scatters has a null address, its capacity as length and its SGE count as key.
    posted: VecDeque<ReceiveRequest>,
    /// The SGEs of those that scatter.
    scattered: VecDeque<Sge>,
}

impl ReceiveQueue {
    #[inline]
    pub fn post(&mut self, requests: &[ReceiveRequest]) {
        self.posted.extend(requests);
    }

    /// Posts one receive over any number of SGEs, and returns its capacity.
    pub fn post_scatter(&mut self, id: WorkId, sges: &[Sge]) -> u32 {
        let len = sges.iter().fold(0u32, |sum, sge| sum.saturating_add(sge.len));
        let sge = Sge { address: 0, len, key: LocalKey::new(sges.len() as u32) };
        self.posted.push_back(ReceiveRequest { id, sge });
        self.scattered.extend(sges);
        len
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.posted.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.posted.is_empty()
    }

    /// The fast path: takes the next receive if it is one buffer of at least `len` bytes.
    #[inline(always)]
    pub fn take_plain(&mut self, len: usize) -> Option<ReceiveRequest> {
        Self::is_plain(self.posted.front()?, len).then(|| self.posted.pop_front())?
    }

    /// Whether a receive is one buffer of at least `len` bytes.
    #[inline]
    pub fn is_plain(receive: &ReceiveRequest, len: usize) -> bool {
        receive.sge.address != 0 && receive.sge.len as usize >= len
    }

    /// The next receives, though maybe not all of them. Only those that are plain may be used.
    #[inline]
    pub fn next_few(&self) -> &[ReceiveRequest] {
        self.posted.as_slices().0
    }

    /// Takes the next `count` receives, which are plain.
    #[inline]
    pub fn discard(&mut self, count: usize) {
        match count {
            1 => drop(self.posted.pop_front()),
            _ => drop(self.posted.drain(..count)),
        }
    }

    /// Takes the next receive into `landing`, which is kept for reuse. False if there is none.
    pub fn take(&mut self, landing: &mut Landing) -> bool {
        let Some(ReceiveRequest { id, sge }) = self.posted.pop_front() else { return false };
        landing.id = id;
        landing.capacity = sge.len as usize;
        landing.cursor = Cursor::default();
        landing.sges.clear();
        match sge.address {
            0 => landing.sges.extend(self.scattered.drain(..sge.key.get() as usize)),
            _ => landing.sges.push(sge),
        }
        true
    }

    /// Ends every receive as flushed.
    pub fn flush(&mut self, number: QueuePairNumber, outbox: &mut Outbox) {
        self.scattered.clear();
        for receive in self.posted.drain(..) {
            outbox.end(number, receive.id, Status::FLUSHED);
        }
    }
}

/// A receive that a message is being written into.
#[derive(Default)]
pub(crate) struct Landing {
    pub id: WorkId,
    /// The bytes that it holds in all.
    pub capacity: usize,
    pub sges: SmallVec<[Sge; 2]>,
    pub cursor: Cursor,
}

impl Landing {
    /// Appends `len` bytes; what does not fit is left out.
    ///
    /// # Safety
    /// The receive has not completed, and `from` is readable for `len` bytes.
    #[inline]
    pub unsafe fn write(&mut self, from: *const u8, len: usize) {
        // SAFETY: a posted receive's memory is writable until it completes.
        unsafe { self.cursor.scatter(&self.sges, from, len) };
    }
}
