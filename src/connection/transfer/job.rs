//! One transfer, at the end that has started it.

use super::{rail::Direction, rails::Demand, route::Needs};
use crate::{
    Error,
    memory::Claim,
    poller::WaitList,
    proto::transfer::{LeaseId, Pages, Slice},
};
use smallvec::SmallVec;
use std::ops::Range;

/// Up to here a copy takes less than the round trip for a lease's keys.
const SMALL: u64 = 16 << 10;

pub(in crate::connection) type JobId = u64;

/// A transfer to start.
pub(in crate::connection) struct Order {
    pub direction: Direction,
    pub lease: LeaseId,
    pub pages: Pages,
    /// Only a card reaches the memory of one of the ends.
    pub needs_card: bool,
    pub notification: Option<u64>,
}

#[derive(Clone, Debug)]
pub(in crate::connection) enum Outcome {
    Completed,
    /// Nothing more of it lands.
    Stopped(Error),
    /// The connection has failed, so the peer may still get some of it.
    Lost(Error),
}

pub(super) enum Stage {
    Moving,
    /// Its bytes are in place, and its notification waits for room or is on its way.
    Landed,
    Notified,
    /// It waits until no slice can land.
    Stopping(Error),
    Ended(Outcome),
}

pub(super) struct Job {
    pub order: Order,
    /// `None` once no card touches its local bytes.
    pub claim: Option<Claim>,
    pub stage: Stage,
    /// Counted through its pages. The last goes first.
    pub unsent: SmallVec<[Range<u64>; 1]>,
    pub in_flight: usize,
    pub on_rails: usize,
    pub demand: Demand,
    pub is_queued: bool,
    /// A frame has named its bytes in shared memory, which the peer may not have copied yet.
    pub is_shared: bool,
    pub has_started: bool,
    pub has_sought_rails: bool,
    /// Somebody will ask for its outcome.
    pub is_held: bool,
    pub waiters: WaitList,
}

impl Job {
    /// `claim` is on the order's pages, and for writing if it reads.
    pub fn new(order: Order, claim: Claim, is_lease_reused: bool) -> Self {
        let len = order.pages.byte_len();
        let demand = match order.needs_card {
            true => Demand::Needed,
            false if len > SMALL || is_lease_reused => Demand::Wanted,
            false => Demand::None,
        };
        Self {
            order,
            claim: Some(claim),
            stage: Stage::Moving,
            unsent: (len > 0).then_some(0..len).into_iter().collect(),
            in_flight: 0,
            on_rails: 0,
            demand,
            is_queued: false,
            is_shared: false,
            has_started: false,
            has_sought_rails: false,
            is_held: true,
            waiters: WaitList::default(),
        }
    }

    pub fn needs(&self) -> Option<Needs<'_>> {
        let Order { lease, direction, ref pages, .. } = self.order;
        let memory = &self.claim.as_ref().filter(|_| matches!(self.stage, Stage::Moving))?.memory;
        Some(Needs {
            lease,
            direction,
            memory,
            remote_end: pages.remote_end(),
            demand: self.demand,
        })
    }

    #[inline]
    pub fn put_back(&mut self, bytes: Range<u64>) {
        if !bytes.is_empty() {
            self.unsent.push(bytes);
        }
    }

    pub fn cut(&mut self, most_bytes: usize, most_stretches: usize) -> Option<Slice> {
        let bytes = self.unsent.pop()?;
        let slice = self.order.pages.slice(bytes.clone(), most_bytes, most_stretches);
        self.put_back(slice.bytes.end..bytes.end);
        (self.in_flight, self.has_started) = (self.in_flight + 1, true);
        Some(slice)
    }
}
