//! Receives into the owner's own buffers.

use super::envelope::Envelope;
use crate::{
    Error, Result,
    buffers::{Buffer, BufferList, Scattered},
    fabric::{Completion, GRH_LEN, QueueId, Sge},
    poller::{Io, QueueKind, Tag},
};
use slab::Slab;
use smallvec::SmallVec;
use std::collections::VecDeque;

/// A receive that has not been taken yet. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ReceiveId {
    /// How many receives have ended once this one has.
    pub serial: u64,
    slot: usize,
}

/// A receive that has ended.
pub(crate) struct Landed {
    /// A datagram's GRH has a buffer of its own, ahead of the others.
    pub grh: Option<Buffer>,
    pub buffers: BufferList,
    pub outcome: Result<Envelope>,
}

struct Receive {
    grh: Option<Buffer>,
    buffers: BufferList,
    outcome: Option<Result<Envelope>>,
}

pub(crate) struct Lists {
    receives: Slab<Receive>,
    /// Those that have not ended. The first `posted` are on the device, and the rest wait for room.
    pending: VecDeque<ReceiveId>,
    posted: usize,
    started: u64,
    depth: usize,
    pub(super) segments: usize,
}

impl Lists {
    pub(super) fn new(depth: usize, segments: usize) -> Self {
        let (receives, pending) = Default::default();
        Self { receives, pending, posted: 0, started: 0, depth, segments }
    }

    pub(super) fn posted(&self) -> usize {
        self.posted
    }

    /// The serial up to which all have ended.
    pub fn ended(&self) -> u64 {
        self.pending.front().map_or(self.started, |first| first.serial - 1)
    }

    pub(super) fn push(&mut self, grh: Option<Buffer>, buffers: BufferList) -> ReceiveId {
        self.started += 1;
        let slot = self.receives.insert(Receive { grh, buffers, outcome: None });
        let id = ReceiveId { serial: self.started, slot };
        self.pending.push_back(id);
        id
    }

    /// Posts those that the device has room for.
    pub(super) fn post(&mut self, io: &mut Io, (queue, tag): (QueueId, Tag)) -> Result<()> {
        while let Some(next) = self.pending.get(self.posted).filter(|_| self.posted < self.depth) {
            let Receive { grh, buffers, .. } = &self.receives[next.slot];
            let rooms = grh.iter().chain(buffers).map(|buffer| buffer.span().room());
            let sges: SmallVec<[Sge; 5]> = rooms.filter(|sge| sge.len > 0).collect();
            io.counters.receive_doorbells += 1;
            // SAFETY: the slab holds the buffers until they complete or the device has let go.
            unsafe { io.driver.post_scatter(queue, tag.work_id(QueueKind::Receive, 0), &sges) }?;
            self.posted += 1;
        }
        Ok(())
    }

    /// Ends the oldest receive that is posted.
    pub(super) fn complete(&mut self, outcome: Result<&Completion>) {
        let Some(left) = self.posted.checked_sub(1) else { return };
        let Some(id) = self.pending.pop_front() else { return };
        let receive = &mut self.receives[id.slot];
        self.posted = left;
        receive.outcome = Some(outcome.map(|completion| {
            let envelope = Envelope::of(completion);
            let len = envelope.received_len();
            receive.grh.iter_mut().for_each(|grh| grh.set_received(len));
            receive
                .buffers
                .set_filled(len.saturating_sub(receive.grh.as_ref().map_or(0, |_| GRH_LEN)));
            envelope
        }));
    }

    /// The outcome of a receive that has ended, with its length.
    pub fn peek(&self, id: ReceiveId) -> Option<Result<usize, &Error>> {
        let receive = &self.receives[id.slot];
        Some(receive.outcome.as_ref()?.as_ref().map(|_| receive.buffers.total_len()))
    }

    /// Takes out a receive that has ended.
    pub fn take(&mut self, id: ReceiveId) -> Option<Landed> {
        let outcome = self.receives[id.slot].outcome.take()?;
        let Receive { grh, buffers, .. } = self.receives.remove(id.slot);
        Some(Landed { grh, buffers, outcome })
    }

    /// Drops a receive that still waits for room, and says whether it did.
    pub fn withdraw(&mut self, id: ReceiveId) -> bool {
        let place = self.pending.binary_search(&id).ok().filter(|&place| place >= self.posted);
        place.and_then(|place| self.pending.remove(place)).is_some_and(|id| {
            self.receives.remove(id.slot);
            true
        })
    }

    /// Fails all that have not ended, as the device no longer touches them.
    pub(super) fn release(&mut self, cause: &Error) {
        (self.posted, self.pending) = (0, VecDeque::new());
        for (_, receive) in &mut self.receives {
            receive.outcome.get_or_insert_with(|| Err(cause.clone()));
        }
    }

    pub(super) fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.receives));
    }
}
