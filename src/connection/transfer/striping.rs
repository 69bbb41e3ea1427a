//! A very large message, which its sender writes into a lease of the receiver's, over every rail.

use super::{
    job::{JobId, Order, Outcome},
    jobs::Jobs,
    leases::Leases,
    rail::Direction,
};
use crate::{
    Result,
    buffers::Buffer,
    fabric::Access,
    memory::{Extent, Memory},
    poller::Io,
    proto::{
        Parts,
        transfer::{Channel, LeaseId, Pages, Record},
    },
};
use std::sync::Arc;

/// Each direction has one such message at a time.
#[derive(Default)]
pub(super) struct Striping {
    inbound: Option<(LeaseId, Arc<Memory>)>,
    /// A job for each of its buffers.
    outbound: Option<(LeaseId, Vec<JobId>)>,
}

impl Striping {
    /// Asks for the oldest announced message, which has the capacity of `buffer`.
    pub fn fetch(
        &mut self,
        io: &Io,
        mut buffer: Buffer,
        leases: &mut Leases,
        channel: &mut Channel,
    ) -> Result<()> {
        let len = buffer.grow(buffer.capacity()).len() as u64;
        // SAFETY: a `Buffer` is the only view of its bytes.
        let memory = unsafe { Memory::of_span(io.allocator.fabric(), buffer.0, true) };
        let claim = memory.claim(Extent::Range(0..len), true)?.expect("it is the first claim");
        let lease = leases.lend(claim, 0..len, Access::WRITE);
        channel.push(Record::Fetch(lease));
        self.inbound = Some((lease, memory));
        Ok(())
    }

    pub fn inbound_lease(&self) -> Option<LeaseId> {
        self.inbound.as_ref().map(|(lease, _)| *lease)
    }

    /// The reader is gone.
    pub fn give_up(&mut self, io: &mut Io, leases: &mut Leases, channel: &mut Channel) {
        self.inbound.take().inspect(|(lease, _)| leases.revoke(io, *lease, channel));
    }

    /// The message, once the peer has filled its buffer and can no longer reach it.
    pub fn take_message(
        &mut self,
        io: &mut Io,
        leases: &mut Leases,
        channel: &mut Channel,
    ) -> Option<Buffer> {
        let (_, memory) = self.inbound.take_if(|(lease, _)| leases.has_ended(io, *lease))?;
        channel.push(Record::Taken);
        memory.into_span().map(Buffer)
    }

    pub fn send(&mut self, io: &Io, lease: LeaseId, parts: Parts, jobs: &mut Jobs) -> Result<()> {
        let (mut ids, mut offset) = (Vec::new(), 0);
        for part in parts {
            let pages = Pages::contiguous(0..part.len(), offset)?;
            offset += part.len();
            // SAFETY: it is only read.
            let memory = unsafe { Memory::of_span(io.allocator.fabric(), part.0, false) };
            let claim =
                memory.claim(Extent::Pages(pages.clone()), false)?.expect("it is the first claim");
            let order = Order {
                direction: Direction::Write,
                lease,
                pages,
                needs_card: false,
                notification: None,
            };
            ids.push(jobs.start(order, claim));
        }
        self.outbound = Some((lease, ids));
        Ok(())
    }

    /// Tells the peer when all is written. A job fails only if the peer has stopped reading, or is lost.
    pub fn review(&mut self, io: &mut Io, jobs: &mut Jobs, channel: &mut Channel) {
        let is_over = |(_, ids): &mut (_, Vec<_>)| ids.iter().rev().all(|&id| jobs.has_ended(id));
        let Some((lease, ids)) = self.outbound.take_if(is_over) else { return };
        let outcomes = ids.into_iter().map(|id| jobs.take_outcome(io, id));
        if outcomes.filter(|outcome| !matches!(outcome, Some(Outcome::Completed))).count() == 0 {
            jobs.forget(lease);
            channel.push(Record::Filled(lease));
        }
    }
}
