//! The memory of requests in flight that no future holds.

use super::fifo::Fifo;
use crate::{
    buffers::{Allocator, Gather, SharedBuffer},
    fabric::Route,
};
use std::sync::Arc;

/// What requests in flight name, each with the number of requests that must end before it is freed.
#[derive(Default)]
pub(super) struct Kept {
    buffers: Fifo<(u64, SharedBuffer)>,
    routes: Fifo<(u64, Arc<Route>)>,
}

impl Kept {
    #[inline]
    pub fn release(&mut self, ended: u64, allocator: &Allocator) {
        if self.buffers.front().is_some_and(|first| first.0 <= ended) || self.routes.len() > 1 {
            self.release_some(ended, allocator);
        }
    }

    #[inline(never)]
    fn release_some(&mut self, ended: u64, allocator: &Allocator) {
        let count = self.buffers.partition_point(|entry| entry.0 <= ended);
        self.buffers.take_front(count, |run| allocator.free_many(run.map(|(_, buffer)| buffer.0)));
        // The last route stays, so that a stream of datagrams to one peer does not count its users.
        let count = self.routes.partition_point(|entry| entry.0 <= ended);
        let count = count.min(self.routes.len().saturating_sub(1));
        self.routes.take_front(count, |run| run.map(drop).for_each(drop));
    }
}

/// Takes what one request names.
pub(crate) struct Keeper<'a> {
    pub(super) kept: &'a mut Kept,
    pub(super) end: u64,
    /// The device has copied the payload, so its buffers are not needed.
    pub(super) is_copied: bool,
    /// No later request has kept anything. Only a cancelled one comes out of order.
    pub(super) is_last: bool,
}

impl Keeper<'_> {
    #[inline(always)]
    pub fn buffers(&mut self, buffers: impl Gather) {
        if !self.is_copied {
            let (ring, end) = (&mut self.kept.buffers, self.end);
            buffers.into_each(&mut |buffer| match self.is_last {
                true => ring.push_back((end, buffer)),
                false => insert(ring, end, buffer),
            });
        }
    }

    /// Like [`Self::buffers`], for one that the caller goes on holding.
    #[inline]
    pub fn share(&mut self, buffer: &SharedBuffer) {
        if !self.is_copied {
            self.buffers(buffer.clone());
        }
    }

    #[inline]
    pub fn route(&mut self, route: &Arc<Route>) {
        match self.kept.routes.back_mut() {
            Some((end, last)) if Arc::ptr_eq(last, route) => *end = self.end.max(*end),
            _ => insert(&mut self.kept.routes, self.end, route.clone()),
        }
    }
}

#[inline(never)]
fn insert<T>(ring: &mut Fifo<(u64, T)>, end: u64, value: T) {
    ring.insert(ring.partition_point(|entry| entry.0 <= end), (end, value));
}
