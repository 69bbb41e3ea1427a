//! The slab of operations in flight. It owns their buffers, so a future can vanish at any moment.

use super::{Envelope, QueueKey, WaitList, parcel::Parcel, waiters::Waiters};
use crate::{Error, Failed};
use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OperationKey(u32);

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
    /// Of a batch: the requests that succeeded. Of a receive: its place in the queue's order.
    pub count: usize,
    pub error: Option<Error>,
    pub waiters: WaitList,
    pub envelope: Envelope,
    pub parcel: Parcel,
    next_vacant: Option<OperationKey>,
}

/// Entries are reused in place: they are large, and most of one is seldom written.
#[derive(Default)]
pub(super) struct Operations {
    entries: Vec<Operation>,
    vacant: Option<OperationKey>,
}

impl Operations {
    #[inline]
    pub fn start<T: Send + 'static>(&mut self, queue: QueueKey, buffers: T) -> OperationKey {
        let key = self.vacant.unwrap_or_else(|| self.grow());
        let operation = &mut self.entries[key.0 as usize];
        self.vacant = operation.next_vacant;
        operation.stage = Stage::Running;
        operation.queue = queue;
        operation.count = 0;
        operation.parcel.put(buffers);
        key
    }

    #[cold]
    fn grow(&mut self) -> OperationKey {
        self.entries.push(Operation {
            stage: Stage::Vacant,
            queue: QueueKey::default(),
            count: 0,
            error: None,
            waiters: WaitList::default(),
            envelope: Envelope::default(),
            parcel: Parcel::EMPTY,
            next_vacant: None,
        });
        OperationKey(self.entries.len() as u32 - 1)
    }

    /// Ends an operation whose memory the device no longer touches.
    #[inline]
    pub fn finish(&mut self, key: OperationKey, waiters: &mut Waiters) {
        let operation = &mut self[key];
        if operation.stage == Stage::Detached {
            return self.discard(key);
        }
        operation.stage = Stage::Done;
        waiters.notify(&mut operation.waiters);
    }

    /// Whether it is done. If not, the future that is parking is woken when it is.
    #[inline]
    pub fn is_done(&mut self, key: OperationKey, waiters: &mut Waiters) -> bool {
        let operation = &mut self[key];
        if operation.stage != Stage::Done {
            waiters.enlist(&mut operation.waiters);
        }
        operation.stage == Stage::Done
    }

    /// Takes the buffers and the outcome of an operation that is done.
    #[inline]
    pub fn take<T: 'static>(&mut self, key: OperationKey) -> Result<T, Failed<T>> {
        let operation = &mut self.entries[key.0 as usize];
        assert!(operation.stage == Stage::Done, "buffers leave the slab only after completion");
        operation.stage = Stage::Vacant;
        operation.next_vacant = self.vacant.replace(key);
        let buffers = operation.parcel.take();
        match operation.error.take() {
            None => Ok(buffers),
            Some(error) => Err(Failed::new(error, buffers).after(operation.count)),
        }
    }

    /// Frees an operation, and buffers, that the device does not touch.
    #[inline]
    pub fn discard(&mut self, key: OperationKey) {
        let operation = &mut self.entries[key.0 as usize];
        operation.stage = Stage::Vacant;
        operation.error = None;
        operation.next_vacant = self.vacant.replace(key);
        operation.parcel.clear();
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

impl Index<OperationKey> for Operations {
    type Output = Operation;

    #[inline]
    fn index(&self, key: OperationKey) -> &Operation {
        &self.entries[key.0 as usize]
    }
}

impl IndexMut<OperationKey> for Operations {
    #[inline]
    fn index_mut(&mut self, key: OperationKey) -> &mut Operation {
        &mut self.entries[key.0 as usize]
    }
}
