//! Which owners are to run in the next turn, and which later.

use slab::Slab;
use std::{collections::VecDeque, time::Instant};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OwnerId(pub(super) u32);

#[derive(Default)]
struct Entry {
    ready: bool,
    awaits_wakeup: bool,
    due: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Schedule {
    entries: Slab<Entry>,
    ready: VecDeque<OwnerId>,
}

impl Schedule {
    pub fn add(&mut self) -> OwnerId {
        OwnerId(self.entries.insert(Entry::default()) as u32)
    }

    pub fn remove(&mut self, owner: OwnerId) {
        self.entries.remove(owner.0 as usize);
        self.ready.retain(|&ready| ready != owner);
    }

    #[inline]
    pub fn ready_count(&self) -> usize {
        self.ready.len()
    }

    #[inline]
    pub fn wake(&mut self, owner: OwnerId) {
        if !std::mem::replace(&mut self.entries[owner.0 as usize].ready, true) {
            self.ready.push_back(owner);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<OwnerId> {
        self.ready.pop_front().inspect(|owner| self.entries[owner.0 as usize].ready = false)
    }

    /// Brings the owner's timer forward to `at`, and says whether that changed it.
    #[inline]
    pub fn advance_timer(&mut self, owner: OwnerId, at: Instant) -> bool {
        let due = &mut self.entries[owner.0 as usize].due;
        let is_sooner = due.is_none_or(|due| at < due);
        if is_sooner {
            *due = Some(at);
        }
        is_sooner
    }

    pub fn has_timer(&self, owner: OwnerId, at: Instant) -> bool {
        self.entries.get(owner.0 as usize).is_some_and(|entry| entry.due == Some(at))
    }

    pub fn fire_timer(&mut self, owner: OwnerId, at: Instant) {
        if self.has_timer(owner, at) {
            self.entries[owner.0 as usize].due = None;
            self.wake(owner);
        }
    }

    pub fn await_wakeup(&mut self, owner: OwnerId) {
        self.entries[owner.0 as usize].awaits_wakeup = true;
    }

    #[inline]
    pub fn awaits_wakeup(&self, owner: OwnerId) -> bool {
        self.entries[owner.0 as usize].awaits_wakeup
    }

    pub fn on_wakeup(&mut self) {
        for (index, entry) in &mut self.entries {
            if std::mem::take(&mut entry.awaits_wakeup)
                && !std::mem::replace(&mut entry.ready, true)
            {
                self.ready.push_back(OwnerId(index as u32));
            }
        }
    }
}
