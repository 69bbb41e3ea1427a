//! The slab of operations in flight. It owns their buffers, so a future can vanish at any moment.

use super::{Envelope, QueueKey, WaitList, parcel::Parcel, waiters::Waiters};
use crate::{Error, Failed};
use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OperationKey(u32);

impl OperationKey {
    /// The end of a list. It is past every index, so one comparison rules out both.
    pub(super) const NONE: Self = Self(u32::MAX);
    /// The operation that a send queue keeps outside the slab.
    pub const LONE: Self = Self(u32::MAX - 1);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Vacant,
    Running,
    /// Running, but nobody will ask for the result: the buffers are freed at the end.
    Detached,
    Done,
}

pub(super) struct Operation {
    pub stage: Stage,
    pub queue: QueueKey,
    /// The next of its send queue, or the next vacant entry.
    pub next: OperationKey,
    /// Of a send: its requests. Of a receive: its place in the queue's order.
    pub count: usize,
    /// Of a send: its requests that have not succeeded.
    pub left: usize,
    pub error: Option<Error>,
    pub waiters: WaitList,
    pub envelope: Envelope,
    pub parcel: Parcel,
}

/// Entries are reused in place: they are large, and most of one is seldom written.
pub(super) struct Operations {
    #[expect(
        clippy::vec_box,
        reason = "it spares each look-up a multiplication, and growth a copy"
    )]
    entries: Vec<Box<Operation>>,
    vacant: OperationKey,
}

impl Default for Operations {
    fn default() -> Self {
        Self { entries: Vec::new(), vacant: OperationKey::NONE }
    }
}

impl Operations {
    #[inline(always)]
    pub fn start<T: Send + 'static>(
        &mut self,
        queue: QueueKey,
        count: usize,
        buffers: T,
    ) -> OperationKey {
        let key = self.vacant;
        let operation = match self.entries.get_mut(key.0 as usize) {
            Some(operation) => &mut **operation,
            None => return self.start_in_new_entry(queue, count, buffers),
        };
        self.vacant = std::mem::replace(&mut operation.next, OperationKey::NONE);
        (operation.stage, operation.queue) = (Stage::Running, queue);
        (operation.count, operation.left) = (count, count);
        operation.parcel.put(buffers);
        key
    }

    #[cold]
    #[inline(never)]
    fn start_in_new_entry<T: Send + 'static>(
        &mut self,
        queue: QueueKey,
        count: usize,
        buffers: T,
    ) -> OperationKey {
        self.vacant = OperationKey(self.entries.len() as u32);
        self.entries.push(Box::new(Operation::vacant(0)));
        self.start(queue, count, buffers)
    }

    /// An operation that has failed before it began.
    #[cold]
    pub fn refuse<T: Send + 'static>(
        &mut self,
        queue: QueueKey,
        failed: Failed<T>,
    ) -> OperationKey {
        let (error, buffers) = failed.into_parts();
        let key = self.start(queue, 0, buffers);
        (self[key].stage, self[key].error) = (Stage::Done, Some(error));
        key
    }

    #[inline(always)]
    pub fn get(&mut self, key: OperationKey) -> Option<&mut Operation> {
        self.entries.get_mut(key.0 as usize).map(|operation| &mut **operation)
    }

    /// Ends an operation whose memory the device no longer touches.
    #[inline(always)]
    pub fn finish(&mut self, key: OperationKey, waiters: &mut Waiters) {
        let operation = &mut self[key];
        if operation.stage == Stage::Detached {
            return self.discard(key);
        }
        operation.mark_done(waiters);
    }

    /// Whether it is done. If not, the future that is parking is woken when it is.
    #[inline(always)]
    pub fn is_done(&mut self, key: OperationKey, waiters: &mut Waiters) -> bool {
        self[key].is_done(waiters)
    }

    /// Takes the buffers and the outcome of an operation that is done.
    #[inline(always)]
    pub fn take<T: 'static>(&mut self, key: OperationKey) -> Result<T, Failed<T>> {
        let operation = &mut *self.entries[key.0 as usize];
        let outcome = operation.take();
        operation.next = std::mem::replace(&mut self.vacant, key);
        outcome
    }

    /// Frees an operation, and buffers, that the device does not touch.
    pub fn discard(&mut self, key: OperationKey) {
        let operation = &mut *self.entries[key.0 as usize];
        operation.next = std::mem::replace(&mut self.vacant, key);
        operation.clear();
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.entries.iter_mut().map(|operation| &mut **operation)
    }

    /// Frees what forgotten futures left of a destroyed queue.
    pub fn discard_all_of(&mut self, queue: QueueKey) {
        for key in (0..self.entries.len() as u32).map(OperationKey) {
            if self[key].stage != Stage::Vacant && self[key].queue == queue {
                self.discard(key);
            }
        }
    }
}

impl Operation {
    pub fn vacant(count: usize) -> Self {
        Self {
            stage: Stage::Vacant,
            queue: QueueKey::default(),
            next: OperationKey::NONE,
            count,
            left: count,
            error: None,
            waiters: WaitList::default(),
            envelope: Envelope::default(),
            parcel: Parcel::EMPTY,
        }
    }

    #[inline(always)]
    pub fn mark_done(&mut self, waiters: &mut Waiters) {
        self.stage = Stage::Done;
        waiters.notify(&mut self.waiters);
    }

    #[inline(always)]
    pub fn is_done(&mut self, waiters: &mut Waiters) -> bool {
        if self.stage == Stage::Done {
            return true;
        }
        waiters.enlist(&mut self.waiters);
        false
    }

    #[inline(always)]
    pub fn take<T: 'static>(&mut self) -> Result<T, Failed<T>> {
        assert!(self.stage == Stage::Done, "buffers leave the slab only after completion");
        self.stage = Stage::Vacant;
        let buffers = self.parcel.take();
        if self.error.is_some() {
            crate::sync::unlikely();
            if let Some(error) = self.error.take() {
                return Err(Failed::new(error, buffers).after(self.count.saturating_sub(self.left)));
            }
        }
        Ok(buffers)
    }

    pub fn clear(&mut self) {
        (self.stage, self.error) = (Stage::Vacant, None);
        self.parcel.clear();
    }
}

impl Index<OperationKey> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, key: OperationKey) -> &Operation {
        &self.entries[key.0 as usize]
    }
}

impl IndexMut<OperationKey> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, key: OperationKey) -> &mut Operation {
        &mut self.entries[key.0 as usize]
    }
}
