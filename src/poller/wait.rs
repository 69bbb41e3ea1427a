//! How a future waits: it turns the poller, and then spins or parks.

use super::{
    core::Core,
    shared::{Guard, Shared},
    waiters::Ticket,
};
use crate::reactor::runtime;
use std::{
    borrow::Borrow,
    future::PollFn,
    task::{Context, Poll, Waker},
    time::Instant,
};

/// Which attempt of one poll is being made.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    First,
    Turned,
    /// It follows a burst by a future that has not joined the waiters.
    Early,
    /// The future is to park, and must first clone its waker outside the lock.
    CloneWaker,
    Cloned,
    /// It registers for all that the future waits for.
    Parking,
    /// If it fails, the future wakes itself.
    Last,
}

impl Shared {
    /// Turns the poller until `attempt` gives a value.
    ///
    /// An attempt that gives none registers for all that could change its mind. The caller gives
    /// the ticket back with [`Self::abandon`] if it stops polling early.
    #[inline(always)]
    pub fn poll_until<T>(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        mut attempt: impl FnMut(&mut Core) -> Option<T>,
    ) -> Poll<T> {
        let mut guard = self.lock();
        // A task whose operations are always ready must not keep its thread for ever.
        let mut step = if guard.spend_budget() { Step::First } else { return give_way(guard, cx) };
        // The one call of `attempt` is in a loop, so that it is inlined only once.
        loop {
            if let Some(value) = attempt(&mut guard) {
                if let Some(waiter) = ticket.waiter.take() {
                    guard.io.waiters.leave(waiter);
                }
                guard.unlock();
                return Poll::Ready(value);
            }
            step = match step {
                Step::First => {
                    guard.turn();
                    Step::Turned
                }
                Step::Last => return yield_now(self, guard, cx),
                Step::Parking => {
                    guard.io.waiters.end_parking();
                    guard.io.budget = u8::MAX;
                    guard.unlock();
                    return Poll::Pending;
                }
                _ => match self.next_step(&mut guard, cx, ticket, step) {
                    Some(Step::CloneWaker) => {
                        guard = clone_waker(guard, cx, ticket);
                        Step::Cloned
                    }
                    Some(next) => next,
                    None => return yield_now(self, guard, cx),
                },
            };
        }
    }

    #[inline]
    pub fn abandon(&self, ticket: &mut Ticket) {
        #[cold]
        fn leave(shared: &Shared, waiter: u32) {
            if shared.process.is_current() {
                shared.with(|core| core.io.waiters.leave(waiter));
            }
        }
        if let Some(waiter) = ticket.waiter.take() {
            leave(self, waiter);
        }
    }

    /// [`Self::poll_until`] as a future.
    #[inline]
    pub fn until<T, F>(&self, mut attempt: F) -> PollFn<impl FnMut(&mut Context<'_>) -> Poll<T>>
    where
        F: FnMut(&mut Core) -> Option<T>,
    {
        let mut waiting = Waiting::new(self);
        std::future::poll_fn(
            #[inline(always)]
            move |cx| waiting.poll(cx, &mut attempt),
        )
    }

    /// Like [`Self::until`], but gives `None` at the deadline.
    pub async fn until_deadline<T>(
        &self,
        deadline: Instant,
        mut attempt: impl FnMut(&mut Core) -> Option<T>,
    ) -> Option<T> {
        self.until(|core| match attempt(core) {
            None => core.io.is_past(deadline).then_some(None),
            found => Some(found),
        })
        .await
    }

    /// Runs a call that may block off the executor.
    pub async fn unblock<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let job = self.with(|core| core.io.offload(job));
        self.until(|core| {
            core.io.register_for_wakeup();
            job.take()
        })
        .await
    }
}

/// Lets other tasks run, as this one has had its share.
#[cold]
fn give_way<T>(mut guard: Guard<'_>, cx: &mut Context<'_>) -> Poll<T> {
    guard.hand_over();
    guard.task.stands_back = guard.task.is_coming();
    guard.unlock();
    runtime::yield_now(cx);
    Poll::Pending
}

/// Lets other tasks run, and has this one polled again soon.
#[inline]
fn yield_now<T>(shared: &Shared, mut guard: Guard<'_>, cx: &mut Context<'_>) -> Poll<T> {
    guard.io.budget = u8::MAX;
    let yields_core = guard.spin.take_yield();
    guard.unlock();
    if yields_core {
        shared.yield_core();
    }
    runtime::yield_now(cx);
    Poll::Pending
}

#[cold]
fn clone_waker<'a>(guard: Guard<'a>, cx: &Context<'_>, ticket: &Ticket) -> Guard<'a> {
    let (mut guard, waker) = guard.unlocked(|| cx.waker().clone());
    guard.io.waiters.set_waker(ticket.waiter.expect("it has joined the waiters"), waker);
    guard
}

impl Shared {
    /// Decides how a future goes on that a turn did not finish. `None` is to wake itself.
    #[inline(never)]
    fn next_step(
        &self,
        core: &mut Core,
        cx: &Context<'_>,
        ticket: &mut Ticket,
        step: Step,
    ) -> Option<Step> {
        // A program that has asked for spinning may have nothing else to turn the poller.
        let (waiter, is_background) =
            (&mut ticket.waiter, ticket.is_background && core.spin.is_adaptive());
        let may_burst = !(is_background || ticket.is_yielding) && core.io.waiters.is_alone(*waiter);
        // A wait that ends within the first burst is spared joining the waiters and leaving them.
        let early = step == Step::Turned && may_burst && core.may_spin();
        if early && self.burst(core) {
            return Some(Step::Early);
        }
        let me =
            *waiter.get_or_insert_with(|| core.io.waiters.join(is_background, ticket.is_yielding));
        // Two tasks that keep waking each other make tokio wake another worker, so a lone one spins itself.
        let spins_itself = may_burst && runtime::is_task(cx) && core.may_spin_in_task();
        let is_left_to_task = !spins_itself && core.leave_to_task();
        let waiters = &mut core.io.waiters;
        let is_driver = !(is_left_to_task || is_background);
        let leads = is_driver && *waiters.leader.get_or_insert(me) == me;
        let may_spin = leads || (is_driver && waiters.newest == Some(me));
        if core.is_unbacked() || (may_spin && core.may_spin()) {
            core.spin.has_spun = true;
            return (may_burst && !early && self.burst(core)).then_some(Step::Last);
        }
        // `will_wake` may be false for a clone, so a fresh one is not asked.
        if step != Step::Cloned && !core.io.waiters.has_waker(me, cx.waker()) {
            return Some(Step::CloneWaker);
        }
        // The leader may be a future that nobody polls any more.
        let is_last = leads || core.io.waiters.leader.is_none() || !core.may_spin();
        if is_last && !is_left_to_task && core.is_watched() && !core.try_arm() {
            return Some(Step::Last);
        }
        core.io.waiters.begin_parking(me);
        Some(Step::Parking)
    }
}

/// When a waker that [listens](Waiting::listen) is to be woken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Listening {
    /// By what its attempt has registered for.
    On,
    NextTurn,
    Off,
}

/// A ticket that gives itself back. `P` is a reference to a [`Shared`], or an `Arc` of it.
pub(crate) struct Waiting<P: Borrow<Shared>> {
    pub poller: P,
    ticket: Ticket,
}

impl<P: Borrow<Shared>> Waiting<P> {
    #[inline]
    pub fn new(poller: P) -> Self {
        Self { poller, ticket: Ticket::default() }
    }

    /// For a wait that is long and in no hurry, such as that for a connection to accept.
    pub fn in_background(poller: P) -> Self {
        Self { poller, ticket: Ticket { is_background: true, ..Ticket::default() } }
    }

    /// Whether its task has handed work to others of its thread, which must then run between any two
    /// turns of a spin.
    #[inline]
    pub fn set_yielding(&mut self, is_yielding: bool) {
        if self.ticket.is_yielding != is_yielding {
            self.poller.borrow().abandon(&mut self.ticket);
            self.ticket.is_yielding = is_yielding;
        }
    }

    /// Whether it waits for the task of `cx` already, and has not been woken.
    pub fn is_parked(&self, cx: &Context<'_>) -> bool {
        let is_parked = |waiter| {
            self.poller.borrow().inspect(|core| core.io.waiters.is_parked(waiter, cx.waker()))
        };
        self.ticket.waiter.is_some_and(is_parked)
    }

    /// Makes one attempt for a waker that has no task, but does its work when it is woken. So it
    /// neither turns the poller nor spins. It must wait [in the background](Self::in_background).
    pub fn listen(&mut self, waker: &Waker, attempt: impl FnOnce(&mut Core) -> Listening) {
        let (waker, waiter) = (waker.clone(), &mut self.ticket.waiter);
        self.poller.borrow().with(|core| {
            let me = *waiter.get_or_insert_with(|| core.io.waiters.join(true, false));
            core.io.waiters.set_waker(me, waker);
            core.io.waiters.begin_parking(me);
            match attempt(core) {
                Listening::On => {}
                Listening::NextTurn => {
                    core.io.register_for_wakeup();
                    core.io.wakeup.raise();
                }
                Listening::Off => {
                    waiter.take().into_iter().for_each(|me| core.io.waiters.leave(me))
                }
            }
            core.io.waiters.end_parking();
        });
    }

    #[inline(always)]
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        attempt: impl FnMut(&mut Core) -> Option<T>,
    ) -> Poll<T> {
        self.poller.borrow().poll_until(cx, &mut self.ticket, attempt)
    }
}

impl<P: Borrow<Shared>> Drop for Waiting<P> {
    #[inline]
    fn drop(&mut self) {
        self.poller.borrow().abandon(&mut self.ticket);
    }
}

impl<P: Borrow<Shared>> std::fmt::Debug for Waiting<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.ticket.fmt(f)
    }
}
