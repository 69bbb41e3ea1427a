//! The futures that wait on a poller, and which of them leads: the one that polls for the others.

use slab::Slab;
use smallvec::SmallVec;
use std::{collections::VecDeque, task::Waker};

/// A future's place among the waiters, which it must give back.
#[derive(Debug, Default)]
pub(crate) struct Ticket {
    pub(super) waiter: Option<u32>,
    /// What it waits for is rare and in no hurry, so it neither spins nor leads.
    pub(super) is_background: bool,
    /// What it waits for may depend on other tasks of its thread, so those run between any two turns.
    pub(super) is_yielding: bool,
}

/// A waker's registration. Parking again raises the generation, and older entries are skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Registration {
    waiter: u32,
    generation: u32,
}

/// The futures to wake when something changes.
#[derive(Debug, Default)]
pub(crate) struct WaitList(SmallVec<[Registration; 2]>);

/// Futures that each wait for a counter to reach some value, so that only those are woken.
#[derive(Debug, Default)]
pub(crate) struct WaitQueue(VecDeque<(u64, Registration)>);

impl WaitQueue {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds the futures of `other`, none of which waits for a lower value than those here.
    pub fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }
}

#[derive(Default)]
struct Waiter {
    /// Present while it is parked. A spinning waiter wakes itself and leaves none.
    waker: Option<Waker>,
    /// A clone that was made outside the lock, for the next time that it parks.
    spare: Option<Waker>,
    generation: u32,
    is_background: bool,
    is_yielding: bool,
}

#[derive(Default)]
pub(crate) struct Waiters {
    waiters: Slab<Waiter>,
    parked: usize,
    /// Those of them that are not in the background.
    parked_in_front: usize,
    /// The waiters, parked or not, for whose sake nothing spins without yielding.
    pub(super) yielding: usize,
    generation: u32,
    /// Set while a future that is about to park says what it waits for.
    parking: Option<Registration>,
    /// The waiter that is sure to be polled again, and so turns the poller for the parked ones.
    pub(super) leader: Option<u32>,
    /// The newest waiter spins too, in case the leader is a future that nobody polls any more.
    pub(super) newest: Option<u32>,
    /// Wakers are the executor's code, so they are woken and dropped only after the unlock.
    pub(super) to_wake: Vec<Waker>,
    pub(super) to_drop: SmallVec<[Waker; 2]>,
    /// Leaving the lock takes more than an unlock.
    pub(super) slow_unlock: bool,
    /// A leader has left, and may have been the only one to turn the poller.
    is_unattended: bool,
}

impl Waiters {
    /// Has the next [`Self::notify`] of `list` wake the future that is being polled. It does
    /// nothing while that future spins.
    #[inline]
    pub fn register(&mut self, list: &mut WaitList) {
        if let Some(registration) = self.parking {
            self.push(registration, list);
        }
    }

    #[cold]
    fn push(&self, registration: Registration, WaitList(list): &mut WaitList) {
        if list.len() == list.capacity() {
            list.retain(|entry| self.is_current(*entry));
            list.reserve(list.len());
        }
        list.push(registration);
    }

    #[inline]
    pub fn notify(&mut self, list: &mut WaitList) {
        // With nobody parked its entries are stale, and the next `push` drops them.
        if self.parked > 0 && !list.0.is_empty() {
            self.notify_all(list);
        }
    }

    /// Whether [`Self::notify`] would wake anybody.
    #[inline]
    pub fn any_waits(&self, list: &WaitList) -> bool {
        self.parked > 0 && list.0.iter().any(|&registration| self.is_current(registration))
    }

    #[inline(never)]
    fn notify_all(&mut self, list: &mut WaitList) {
        list.0.iter().for_each(|&registration| self.wake(registration));
        list.0.clear();
    }

    /// Like [`Self::register`], for the [`Self::notify_up_to`] that reaches `value`.
    #[inline]
    pub fn register_for(&mut self, WaitQueue(queue): &mut WaitQueue, value: u64) {
        let Some(registration) = self.parking else { return };
        if queue.len() == queue.capacity() {
            queue.retain(|&(_, entry)| self.is_current(entry));
            queue.reserve(queue.len());
        }
        queue.insert(queue.partition_point(|&(other, _)| other <= value), (value, registration));
    }

    #[inline]
    pub fn notify_up_to(&mut self, WaitQueue(queue): &mut WaitQueue, reached: u64) {
        while let Some(&(_, registration)) = queue.front().filter(|entry| entry.0 <= reached) {
            queue.pop_front();
            self.wake(registration);
        }
    }

    /// Wakes the first in `queue` that is still parked, and says whether there was one.
    pub fn notify_one(&mut self, WaitQueue(queue): &mut WaitQueue) -> bool {
        let parked = self.parked;
        while self.parked == parked
            && let Some((_, registration)) = queue.pop_front()
        {
            self.wake(registration);
        }
        self.parked < parked
    }

    pub(super) fn is_current(&self, Registration { waiter, generation }: Registration) -> bool {
        self.waiters.get(waiter as usize).is_some_and(|waiter| waiter.generation == generation)
    }

    #[inline(never)]
    pub(super) fn wake(&mut self, registration: Registration) {
        if self.is_current(registration) {
            self.unpark(registration.waiter);
        }
    }

    fn unpark(&mut self, waiter: u32) {
        let entry = &mut self.waiters[waiter as usize];
        if let Some(waker) = entry.waker.take() {
            self.parked -= 1;
            self.parked_in_front -= usize::from(!entry.is_background);
            self.wake_later(waker);
        }
    }

    /// Wakes `waker` once the lock is left.
    #[inline]
    pub fn wake_later(&mut self, waker: Waker) {
        self.to_wake.push(waker);
        self.slow_unlock = true;
    }

    pub(super) fn wake_everyone(&mut self) {
        let keys: Vec<_> = self.waiters.iter().map(|(key, _)| key as u32).collect();
        keys.into_iter().for_each(|waiter| self.unpark(waiter));
    }

    #[inline]
    pub fn any_parked(&self) -> bool {
        self.parked > 0
    }

    pub(super) fn needs_leader(&self) -> bool {
        self.parked_in_front > 0 && self.leader.is_none()
    }

    /// Wakes a parked waiter to be the leader.
    pub(super) fn promote(&mut self) {
        let is_fit = |waiter: &Waiter| waiter.waker.is_some() && !waiter.is_background;
        self.leader = self.waiters.iter().find(|(_, it)| is_fit(it)).map(|(key, _)| key as u32);
        self.leader.into_iter().for_each(|leader| self.unpark(leader));
    }

    /// Whether none but `waiter` is spinning, or has been woken.
    #[inline]
    pub(super) fn is_alone(&self, waiter: Option<u32>) -> bool {
        let is_awake = waiter.is_some_and(|waiter| self.waiters[waiter as usize].waker.is_none());
        self.waiters.len() - self.parked == usize::from(is_awake)
    }

    pub(super) fn parking(&self) -> Option<Registration> {
        self.parking
    }

    pub(super) fn join(&mut self, is_background: bool, is_yielding: bool) -> u32 {
        let waiter = Waiter { is_background, is_yielding, ..Waiter::default() };
        let waiter = self.waiters.insert(waiter) as u32;
        self.yielding += usize::from(is_yielding);
        self.newest = Some(waiter).filter(|_| !is_background).or(self.newest);
        waiter
    }

    pub(super) fn leave(&mut self, waiter: u32) {
        self.end_parking();
        self.resign(waiter);
        let Waiter { waker, spare, is_background, is_yielding, .. } =
            self.waiters.remove(waiter as usize);
        self.yielding -= usize::from(is_yielding);
        self.parked_in_front -= usize::from(waker.is_some() && !is_background);
        self.parked -= usize::from(waker.is_some());
        self.drop_later(waker);
        self.drop_later(spare);
    }

    fn drop_later(&mut self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            self.to_drop.push(waker);
            self.slow_unlock = true;
        }
    }

    fn resign(&mut self, waiter: u32) {
        self.newest.take_if(|newest| *newest == waiter);
        if self.leader.take_if(|leader| *leader == waiter).is_some() {
            self.slow_unlock |= self.parked > 0;
            self.is_unattended = true;
        }
    }

    /// Work is left for the next turn, so somebody must take that.
    #[inline]
    pub(super) fn on_work_left(&mut self) {
        self.slow_unlock |= std::mem::take(&mut self.is_unattended);
    }

    /// Whether `waiter` can park for the task of `waker`.
    pub(super) fn has_waker(&self, waiter: u32, waker: &Waker) -> bool {
        let entry = &self.waiters[waiter as usize];
        entry.spare.as_ref().or(entry.waker.as_ref()).is_some_and(|own| own.will_wake(waker))
    }

    pub(super) fn is_parked(&self, waiter: u32, waker: &Waker) -> bool {
        self.waiters[waiter as usize].waker.as_ref().is_some_and(|own| own.will_wake(waker))
    }

    pub(super) fn set_waker(&mut self, waiter: u32, waker: Waker) {
        let stale = self.waiters[waiter as usize].spare.replace(waker);
        self.drop_later(stale);
    }

    /// Parks `waiter`, and takes its registrations until [`Self::end_parking`].
    pub(super) fn begin_parking(&mut self, waiter: u32) {
        self.resign(waiter);
        self.generation = self.generation.wrapping_add(1).max(1);
        self.parking = Some(Registration { waiter, generation: self.generation });
        let entry = &mut self.waiters[waiter as usize];
        entry.generation = self.generation;
        if let Some(waker) = entry.spare.take() {
            let stale = entry.waker.replace(waker);
            self.parked += usize::from(stale.is_none());
            self.parked_in_front += usize::from(stale.is_none() && !entry.is_background);
            self.drop_later(stale);
        }
        self.slow_unlock = true;
    }

    pub(super) fn end_parking(&mut self) {
        self.parking = None;
    }
}
