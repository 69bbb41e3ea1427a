//! What the connections of one server share: the signal to drain, and the bound on their handlers.

use crate::{defer::contain, sync::Mutex};
use slab::Slab;
use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::Waker,
};

#[derive(Default)]
pub(super) struct Control {
    is_draining: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    members: Slab<Entry>,
    running: usize,
    /// The connections that wait for a permit. Each is in it once, so they get theirs by turns.
    line: VecDeque<usize>,
}

struct Entry {
    /// Cloning this runs none of the user's code.
    waker: Waker,
    claim: Claim,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Claim {
    None,
    InLine,
    Granted,
}

/// A connection or a listener. Its waker, which must be a [`ReadyQueue`](super::ready::ReadyQueue)'s,
/// is woken when the server drains and when it is granted a permit.
pub(super) struct Member {
    control: Arc<Control>,
    key: usize,
    /// The most handlers of the whole server.
    limit: Option<usize>,
    permits: usize,
}

impl Control {
    pub fn join(self: &Arc<Self>, waker: Waker, limit: Option<usize>) -> Member {
        let key = self.state.lock().members.insert(Entry { waker, claim: Claim::None });
        Member { control: self.clone(), key, limit, permits: 0 }
    }

    pub fn drain(&self) {
        self.is_draining.store(true, Ordering::Release);
        let state = self.state.lock();
        let wakers: Vec<_> = state.members.iter().map(|(_, entry)| entry.waker.clone()).collect();
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }

    fn release(&self) {
        let mut state = self.state.lock();
        let Some(next) = state.line.pop_front() else { return state.running -= 1 };
        state.members[next].claim = Claim::Granted;
        let waker = state.members[next].waker.clone();
        drop(state);
        contain(|| waker.wake());
    }
}

impl Member {
    #[inline]
    pub fn is_draining(&self) -> bool {
        self.control.is_draining.load(Ordering::Acquire)
    }

    /// Takes a permit to run a handler, or else gets in line for one.
    #[inline]
    pub fn acquire(&mut self) -> bool {
        let Some(limit) = self.limit else { return true };
        let State { members, running, line } = &mut *self.control.state.lock();
        let claim = &mut members[self.key].claim;
        *claim = match *claim {
            Claim::None if *running < limit => {
                *running += 1;
                Claim::None
            }
            Claim::None => {
                line.push_back(self.key);
                Claim::InLine
            }
            Claim::InLine => Claim::InLine,
            Claim::Granted => Claim::None,
        };
        self.permits += usize::from(*claim == Claim::None);
        *claim == Claim::None
    }

    #[inline]
    pub fn release(&mut self) {
        if self.limit.is_some() {
            self.permits -= 1;
            self.control.release();
        }
    }

    /// Leaves the line, and passes on a permit that it was granted there.
    pub fn withdraw(&mut self) {
        let mut state = self.control.state.lock();
        match std::mem::replace(&mut state.members[self.key].claim, Claim::None) {
            Claim::None => {}
            Claim::InLine => state.line.retain(|&key| key != self.key),
            Claim::Granted => {
                drop(state);
                self.control.release();
            }
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.withdraw();
        (0..self.permits).for_each(|_| self.control.release());
        // Its waker may hold the last reference to a task's.
        let _entry = { self.control.state.lock().members.remove(self.key) };
    }
}
