//! The futures that wait on a poller, and who among them drives it.

use slab::Slab;
use smallvec::SmallVec;
use std::task::Waker;

/// One spell of waiting. A waiter's next spell makes this one stale, so lists need no clean-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Spell {
    waiter: u32,
    number: u32,
}

/// The futures to wake when something changes. See [`Engine::enlist`](super::Engine::enlist).
#[derive(Debug, Default)]
pub(crate) struct WaitList(SmallVec<[Spell; 2]>);

#[derive(Default)]
struct Waiter {
    /// Present while it is parked. A spinning waiter wakes itself and leaves none.
    waker: Option<Waker>,
    /// A clone that was made outside the lock, for the next time that it parks.
    spare: Option<Waker>,
    spell: u32,
}

#[derive(Default)]
pub(crate) struct Waiters {
    waiters: Slab<Waiter>,
    parked: usize,
    spells: u32,
    /// Set while a future that is about to park says what it waits for.
    parking: Option<Spell>,
    /// The waiter that is sure to be polled again, and so drives the poller for the parked ones.
    pub(super) keeper: Option<u32>,
    /// The newest waiter spins too, in case the keeper is a future that nobody polls any more.
    pub(super) newest: Option<u32>,
    /// Wakers run foreign code, so they are woken and dropped only after the lock is left.
    pub(super) to_wake: Vec<Waker>,
    pub(super) to_drop: SmallVec<[Waker; 2]>,
    /// There is more to do on leaving the lock than to unlock.
    pub(super) chores_due: bool,
}

impl Waiters {
    /// Puts the future that is parking, if there is one, on `list`.
    #[inline]
    pub fn enlist(&mut self, list: &mut WaitList) {
        if let Some(spell) = self.parking {
            self.push(spell, list);
        }
    }

    #[cold]
    fn push(&self, spell: Spell, WaitList(list): &mut WaitList) {
        if list.len() == list.capacity() {
            list.retain(|spell| self.is_current(*spell));
            list.reserve(list.len());
        }
        list.push(spell);
    }

    /// Wakes all on `list`.
    #[inline(always)]
    pub fn notify(&mut self, list: &mut WaitList) {
        // With nobody parked its entries are stale, and the next `push` drops them.
        if self.parked > 0 && !list.0.is_empty() {
            self.notify_all(list);
        }
    }

    #[inline(never)]
    fn notify_all(&mut self, list: &mut WaitList) {
        list.0.iter().for_each(|&spell| self.wake(spell));
        list.0.clear();
    }

    pub(super) fn is_current(&self, spell: Spell) -> bool {
        self.waiters.get(spell.waiter as usize).is_some_and(|waiter| waiter.spell == spell.number)
    }

    pub(super) fn wake(&mut self, spell: Spell) {
        if self.is_current(spell) {
            self.unpark(spell.waiter);
        }
    }

    fn unpark(&mut self, waiter: u32) {
        if let Some(waker) = self.waiters[waiter as usize].waker.take() {
            self.parked -= 1;
            self.to_wake.push(waker);
            self.chores_due = true;
        }
    }

    pub(super) fn wake_everyone(&mut self) {
        let keys: Vec<_> = self.waiters.iter().map(|(key, _)| key as u32).collect();
        keys.into_iter().for_each(|waiter| self.unpark(waiter));
    }

    #[inline(always)]
    pub(super) fn any_parked(&self) -> bool {
        self.parked > 0
    }

    pub(super) fn needs_keeper(&self) -> bool {
        self.parked > 0 && self.keeper.is_none()
    }

    /// Makes a parked waiter the keeper.
    pub(super) fn appoint_keeper(&mut self) {
        let parked = self.waiters.iter().find(|(_, waiter)| waiter.waker.is_some());
        self.keeper = parked.map(|(key, _)| key as u32);
        self.keeper.into_iter().for_each(|keeper| self.unpark(keeper));
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn parking(&self) -> Option<Spell> {
        self.parking
    }

    #[inline]
    pub(super) fn join(&mut self) -> u32 {
        let waiter = self.waiters.insert(Waiter::default()) as u32;
        self.newest = Some(waiter);
        waiter
    }

    #[inline]
    pub(super) fn leave(&mut self, waiter: u32) {
        self.end_parking();
        self.resign(waiter);
        let Waiter { waker, spare, .. } = self.waiters.remove(waiter as usize);
        self.parked -= usize::from(waker.is_some());
        self.drop_later(waker);
        self.drop_later(spare);
    }

    #[inline]
    fn drop_later(&mut self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            self.to_drop.push(waker);
            self.chores_due = true;
        }
    }

    /// Whether `waiter` can park for the task of `waker`.
    pub(super) fn has_waker(&self, waiter: u32, waker: &Waker) -> bool {
        let entry = &self.waiters[waiter as usize];
        entry.spare.as_ref().or(entry.waker.as_ref()).is_some_and(|own| own.will_wake(waker))
    }

    pub(super) fn lend_waker(&mut self, waiter: u32, waker: Waker) {
        let stale = self.waiters[waiter as usize].spare.replace(waker);
        self.drop_later(stale);
    }

    #[inline]
    fn resign(&mut self, waiter: u32) {
        self.newest.take_if(|newest| *newest == waiter);
        if self.keeper.take_if(|keeper| *keeper == waiter).is_some() {
            self.chores_due |= self.parked > 0;
        }
    }

    /// Parks `waiter`, and takes its enlistments until [`Self::end_parking`].
    pub(super) fn begin_parking(&mut self, waiter: u32) {
        self.resign(waiter);
        self.spells = self.spells.wrapping_add(1).max(1);
        self.parking = Some(Spell { waiter, number: self.spells });
        let entry = &mut self.waiters[waiter as usize];
        entry.spell = self.spells;
        if let Some(waker) = entry.spare.take() {
            let stale = entry.waker.replace(waker);
            self.parked += usize::from(stale.is_none());
            self.drop_later(stale);
        }
        self.chores_due = true;
    }

    pub(super) fn end_parking(&mut self) {
        self.parking = None;
    }
}
