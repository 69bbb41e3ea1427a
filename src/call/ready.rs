//! Many futures in one task: each has a waker of its own, so that only those that are due are polled.

use crate::{defer::contain, sync::Mutex};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Wake, Waker},
};

/// The keys of the futures that have been woken.
#[derive(Default)]
pub(super) struct ReadyQueue {
    /// A hint that spares the lock. Only [`Self::park`] is exact.
    has_any: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    keys: Vec<usize>,
    /// Which keys are among those, so that none is there twice.
    is_queued: Vec<bool>,
    task: Option<Waker>,
}

struct KeyWaker(Arc<ReadyQueue>, usize);

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let Self(queue, key) = &**self;
        let mut state = queue.state.lock();
        if !std::mem::replace(&mut state.is_queued[*key], true) {
            state.keys.push(*key);
            queue.has_any.store(true, Ordering::Relaxed);
        }
        let task = state.task.take();
        drop(state);
        task.into_iter().for_each(|task| contain(|| task.wake()));
    }
}

impl ReadyQueue {
    pub fn waker(self: &Arc<Self>, key: usize) -> Waker {
        let is_queued = &mut self.state.lock().is_queued;
        is_queued.resize(is_queued.len().max(key + 1), false);
        Arc::new(KeyWaker(self.clone(), key)).into()
    }

    /// Moves the keys into `keys`, which is empty.
    #[inline]
    pub fn take(&self, keys: &mut Vec<usize>) {
        if self.has_any.load(Ordering::Relaxed) {
            let state = &mut *self.state.lock();
            self.has_any.store(false, Ordering::Relaxed);
            std::mem::swap(keys, &mut state.keys);
            keys.iter().for_each(|&key| state.is_queued[key] = false);
        }
    }

    /// Has the next wake-up of any future wake `task`, unless one is due already.
    pub fn park(&self, task: &Waker) -> bool {
        let mut task = Some(task.clone());
        let mut state = self.state.lock();
        let is_idle = state.keys.is_empty();
        if is_idle {
            std::mem::swap(&mut state.task, &mut task);
        }
        is_idle
    }
}
