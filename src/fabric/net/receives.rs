//! Where a queue pair's receives come from, and what all queue pairs of a driver share.

use super::windows::Windows;
use crate::{
    address::QueuePairNumber,
    fabric::{
        Completion, Event, QueueId, QueueSpec, ReceiveRequest, Sge, WorkId,
        soft::{Outbox, ReceiveQueue},
    },
};
use slab::Slab;
use std::{collections::VecDeque, sync::Arc};

pub(super) struct Common {
    pub outbox: Outbox,
    pub shared: Slab<SharedQueue>,
    pub windows: Arc<Windows>,
}

pub(super) struct SharedQueue {
    pub posted: ReceiveQueue,
    /// The least that each receive holds.
    pub size: u32,
    /// Queue pairs to call on when receives are posted. Some may be gone.
    pub waiting: VecDeque<QueueId>,
}

pub(super) enum Receives {
    Own(ReceiveQueue),
    Shared { key: usize, waiting: bool },
}

/// Receives on their way into a queue.
#[derive(Clone, Copy)]
pub(super) enum Posting<'a> {
    Plain(&'a [ReceiveRequest]),
    Scatter(WorkId, &'a [Sge]),
}

impl Posting<'_> {
    /// Returns the capacity of the smallest.
    #[inline]
    pub fn add_to(self, queue: &mut ReceiveQueue) -> u32 {
        match self {
            Self::Plain(requests) => {
                queue.post(requests);
                requests.iter().map(|request| request.sge.len).min().unwrap_or(u32::MAX)
            }
            Self::Scatter(id, sges) => queue.post_scatter(id, sges),
        }
    }
}

impl Receives {
    pub fn new(spec: &QueueSpec) -> Self {
        match spec.shared_receives {
            Some(shared) => Self::Shared { key: shared.0, waiting: false },
            None => Self::Own(ReceiveQueue::default()),
        }
    }

    #[inline]
    pub fn queue<'a>(&'a mut self, shared: &'a mut Slab<SharedQueue>) -> &'a mut ReceiveQueue {
        match self {
            Self::Own(queue) => queue,
            Self::Shared { key, .. } => &mut shared[*key].posted,
        }
    }

    /// Has `queue` called on when its shared queue, if it uses one, gets receives.
    pub fn wait(&mut self, queue: QueueId, shared: &mut Slab<SharedQueue>) {
        if let Self::Shared { key, waiting: waiting @ false } = self {
            *waiting = true;
            shared[*key].waiting.push_back(queue);
        }
    }

    pub fn end_wait(&mut self) {
        if let Self::Shared { waiting, .. } = self {
            *waiting = false;
        }
    }

    /// What stopping a queue pair does to its receives.
    pub fn stop(&mut self, queue: QueueId, number: QueuePairNumber, outbox: &mut Outbox) {
        match self {
            Self::Own(own) => own.flush(number, outbox),
            Self::Shared { .. } => outbox.report(Event::LastReceiveTaken(queue)),
        }
    }
}

/// The completion of a receive that got `len` bytes.
#[inline]
pub(super) fn received(
    id: WorkId,
    queue_number: QueuePairNumber,
    len: u32,
    immediate: Option<u32>,
) -> Completion {
    Completion {
        id,
        queue_number,
        len,
        immediate: immediate.unwrap_or(0).to_be(),
        flags: if immediate.is_some() { Completion::HAS_IMMEDIATE } else { 0 },
        ..Completion::default()
    }
}
