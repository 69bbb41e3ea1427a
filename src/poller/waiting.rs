//! How a future waits: it turns the poller, and then spins or parks.

use super::{
    Core, OperationKey, Poller, QueueKey,
    core::Backing,
    handle::{Guard, Shared},
    timers::RETRY_PAUSE,
};
use crate::memory::{Progress, Ticket, Until};
use std::{
    task::{Context, Poll},
    time::{Duration, Instant},
};

/// What a future does while its operation is not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wait {
    /// Poll the device, yielding to the executor in between: the lowest latency, for a whole core.
    Spin,
    /// Sleep until the device raises an event: no CPU is spent, but each wake-up takes microseconds.
    Sleep,
    /// Spin until nothing has happened for this long, then sleep. The default, with 100 µs.
    SpinThenSleep(Duration),
}

impl Default for Wait {
    fn default() -> Self {
        Self::SpinThenSleep(Duration::from_micros(100))
    }
}

/// The turns between two yields of a future that spins alone on its poller. Where turns take only
/// nanoseconds there are enough for a round trip, as a reply that meets a yield waits it out.
const BURST: usize = 16;
const QUICK_BURST: usize = 128;

impl<'a> Guard<'a> {
    /// Drives the poller until `attempt` gives a value, and keeps the lock if it does.
    #[inline(always)]
    fn poll_until<T>(
        self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        yield_first: impl Fn(&Core) -> bool,
        mut attempt: impl FnMut(&mut Core) -> Option<T>,
    ) -> Poll<(T, Self)> {
        let mut guard = self;
        guard.budget -= 1;
        // A task whose operations are always ready must not keep its thread for ever.
        if guard.budget == 0 {
            return give_way(guard, cx);
        }
        let mut step = Step::First;
        // The one call of `attempt` is in a loop, so that it is inlined only once.
        loop {
            let core = &mut *guard;
            if let Some(value) = attempt(core) {
                if let Some(waiter) = ticket.0 {
                    ticket.0 = None;
                    core.engine.waiters.leave(waiter);
                }
                return Poll::Ready((value, guard));
            }
            if step == Step::First && !yield_first(core) {
                core.turn();
                step = Step::Turned;
                continue;
            }
            step = match step {
                Step::First | Step::Last | Step::CloneWaker => return give_way(guard, cx),
                Step::Turned | Step::Early | Step::Cloned => {
                    match core.next_step(cx, ticket, step) {
                        Some(Step::CloneWaker) => {
                            guard = guard.lend_waker(cx, ticket);
                            Step::Cloned
                        }
                        Some(next) => next,
                        None => return give_way(guard, cx),
                    }
                }
                Step::Parking => {
                    core.engine.waiters.end_parking();
                    core.budget = u8::MAX;
                    return Poll::Pending;
                }
            };
        }
    }

    /// Gives the waiter a clone of the task's waker to park with. Cloning is the executor's code.
    #[cold]
    fn lend_waker(self, cx: &Context<'_>, ticket: &Ticket) -> Self {
        let (mut guard, waker) = self.unlocked(|| cx.waker().clone());
        guard.engine.waiters.lend_waker(ticket.0.expect("it has joined"), waker);
        guard
    }

    /// Drives the poller until a send is done. If this is its `first` poll and its queue is crowded,
    /// other tasks run before the turn, so that what they send shares its doorbell.
    #[inline(never)]
    pub fn poll_sent(
        self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        (queue, key): (QueueKey, OperationKey),
        first: bool,
    ) -> Poll<Self> {
        let yield_first = |core: &Core| first && core.engine.is_crowded(queue);
        self.poll_until(cx, ticket, yield_first, |core| {
            core.engine.is_sent(queue, key).then_some(())
        })
        .map(|((), guard)| guard)
    }
}

/// Lets other tasks run, and has this one polled again after them.
#[inline(always)]
fn give_way<T>(mut core: Guard<'_>, cx: &Context<'_>) -> Poll<T> {
    core.budget = u8::MAX;
    drop(core);
    cx.waker().wake_by_ref();
    Poll::Pending
}

/// Which attempt of one poll is being made.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    First,
    Turned,
    /// It follows a burst by a future that has not joined the waiters.
    Early,
    /// If it fails, the future wakes itself.
    Last,
    /// The future is to park, and has no waker to leave yet.
    CloneWaker,
    /// It follows that.
    Cloned,
    /// It says what the future waits for.
    Parking,
}

impl Core {
    /// Decides how a future goes on that a turn did not finish. `None` is to wake itself.
    #[inline(never)]
    fn next_step(&mut self, cx: &Context<'_>, ticket: &mut Ticket, step: Step) -> Option<Step> {
        // A wait that ends within the first burst is spared joining the waiters and leaving them.
        let early = step == Step::Turned && self.engine.waiters.len() == 0 && self.may_spin();
        if early && self.burst() {
            return Some(Step::Early);
        }
        let waiters = &mut self.engine.waiters;
        let me = *ticket.0.get_or_insert_with(|| waiters.join());
        let keeps = *waiters.keeper.get_or_insert(me) == me;
        let (newest, alone) = (waiters.newest == Some(me), waiters.len() == 1);
        let unbacked = matches!(self.backing, Backing::Nothing | Backing::Exit) && self.hosts == 0;
        if unbacked || ((keeps || newest) && self.may_spin()) {
            return (alone && !early && self.burst()).then_some(Step::Last);
        }
        if step != Step::Cloned && !self.engine.waiters.has_waker(me, cx.waker()) {
            return Some(Step::CloneWaker);
        }
        // The keeper may be a future that nobody polls any more.
        if (keeps || !self.may_spin()) && self.is_watched() && !self.try_arm() {
            return Some(Step::Last);
        }
        self.engine.waiters.begin_parking(me);
        Some(Step::Parking)
    }

    /// Turns until something happens, or it is time to yield.
    #[inline(always)]
    fn burst(&mut self) -> bool {
        let turns = if self.turns_are_quick { QUICK_BURST } else { BURST };
        (0..turns).any(|_| self.turn())
    }
}

impl Poller {
    /// Drives the poller until `attempt` gives a value.
    ///
    /// An attempt that gives none [enlists](super::Engine::enlist) on all that could change its
    /// mind. The caller gives the ticket back with [`Self::abandon`] if it stops polling early.
    #[inline(always)]
    pub(crate) fn poll_until<T>(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        attempt: impl FnMut(&mut Core) -> Option<T>,
    ) -> Poll<T> {
        self.lock().poll_until(cx, ticket, |_| false, attempt).map(|(value, _)| value)
    }

    #[inline]
    pub(crate) fn abandon(&self, ticket: &mut Ticket) {
        self.0.abandon(ticket);
    }

    /// [`Self::poll_until`] as a future.
    #[inline]
    pub(crate) fn until<T, F>(
        &self,
        mut attempt: F,
    ) -> std::future::PollFn<impl FnMut(&mut Context<'_>) -> Poll<T>>
    where
        F: FnMut(&mut Core) -> Option<T>,
    {
        let mut waiting = Waiting::new(self);
        std::future::poll_fn(move |cx| waiting.poll(cx, &mut attempt))
    }

    /// Like [`Self::until`], but gives `None` at the deadline.
    pub(crate) async fn until_deadline<T>(
        &self,
        deadline: Instant,
        mut attempt: impl FnMut(&mut Core) -> Option<T>,
    ) -> Option<T> {
        self.until(|core| match attempt(core) {
            None => core.engine.is_past(deadline).then_some(None),
            found => Some(found),
        })
        .await
    }

    /// Runs a call that may block off the executor.
    pub(crate) async fn unblock<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let job = self.lock().engine.offload(job);
        self.until(|core| core.engine.take_offloaded(&job)).await
    }
}

/// A ticket that gives itself back. `P` is a `Poller` or a reference to one.
#[derive(Debug)]
pub(crate) struct Waiting<P: std::borrow::Borrow<Poller>> {
    pub poller: P,
    pub ticket: Ticket,
}

impl<P: std::borrow::Borrow<Poller>> Waiting<P> {
    #[inline]
    pub fn new(poller: P) -> Self {
        Self { poller, ticket: Ticket::default() }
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

impl<P: std::borrow::Borrow<Poller>> Drop for Waiting<P> {
    #[inline]
    fn drop(&mut self) {
        self.poller.borrow().abandon(&mut self.ticket);
    }
}

impl Progress for Shared {
    fn poll_attempt(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        until: Until,
        attempt: &mut dyn FnMut() -> bool,
    ) -> Poll<()> {
        let attempt = |core: &mut Core| {
            match until {
                Until::Noticed => core.engine.enlist_for_notice(),
                Until::Later => _ = core.engine.is_past(core.engine.now() + RETRY_PAUSE),
            }
            attempt().then_some(())
        };
        self.lock().poll_until(cx, ticket, |_| false, attempt).map(drop)
    }

    #[inline]
    fn abandon(&self, ticket: &mut Ticket) {
        if let Some(waiter) = ticket.0.take()
            && self.process.is_current()
        {
            self.lock().engine.waiters.leave(waiter);
        }
    }

    fn finish_later(&self, chore: Box<dyn FnMut() -> bool + Send>) {
        self.lock().engine.add_chore(chore);
    }
}
