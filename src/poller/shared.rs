//! The poller's lock, and what happens on leaving it: wakers are woken and the reactor is updated.

use super::{
    core::{Backing, Core},
    spin::Wait,
    watch::Watcher,
};
use crate::{
    defer::{Section, contain},
    fabric::Selector,
    reactor::Reactor,
    sync::{
        Mutex, MutexGuard, Process,
        atomic::{AtomicUsize, Ordering},
    },
};
use smallvec::SmallVec;
use std::{
    mem::{self, ManuallyDrop},
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
    task::{Poll, Wake, Waker},
    time::{Duration, Instant},
};

// With the lock first, a guard's two references are one address.
#[repr(C)]
pub(crate) struct Shared {
    core: ManuallyDrop<Mutex<Core>>,
    /// `None` on a hosted poller, and while it is in use.
    watcher: ManuallyDrop<Mutex<Option<Watcher>>>,
    /// How often the watcher was asked to run. Whoever takes this from 0 runs it.
    watch_requests: AtomicUsize,
    /// The `Poller`s. Other references are a reactor's or a pool's, which can send nothing.
    pub(super) handles: std::sync::atomic::AtomicUsize,
    pub(super) selector: Arc<Selector>,
    pub(super) process: Process,
}

/// The waker that the reactor is given. Waking it does the poller's work on the spot.
struct ReactorWaker(Weak<Shared>);

impl Wake for ReactorWaker {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().into_iter().for_each(|shared| shared.watch());
    }
}

impl Shared {
    pub(super) fn new(core: Core, reactor: Option<Box<dyn Reactor>>) -> Arc<Self> {
        Arc::new_cyclic(|this| {
            let watch =
                |reactor| Watcher::new(reactor, Arc::new(ReactorWaker(this.clone())).into());
            Self {
                selector: core.io.selector.clone(),
                core: ManuallyDrop::new(Mutex::new(core)),
                watcher: ManuallyDrop::new(Mutex::new(reactor.map(watch))),
                watch_requests: AtomicUsize::new(0),
                handles: 1.into(),
                process: Process::current(),
            }
        })
    }

    /// Runs `call` under the lock.
    #[inline(always)]
    pub fn with<T>(&self, call: impl FnOnce(&mut Core) -> T) -> T {
        let mut guard = self.lock();
        let value = call(&mut guard);
        guard.unlock();
        value
    }

    /// Like [`Self::with`], for a `Drop`. A forked child, and a poller that has failed as a whole,
    /// must leave everything alone.
    #[inline]
    pub fn clean_up(&self, call: impl FnOnce(&mut Core)) {
        if self.process.is_current() {
            self.with(|core| (!core.is_aborted).then(|| call(core)));
        }
    }

    /// Reads something, without disturbing a poller that sleeps.
    pub fn inspect<T>(&self, read: impl FnOnce(&mut Core) -> T) -> T {
        read(&mut self.core.lock())
    }

    /// Like [`Self::with`] for a host, which is awake by that token. `call` is told if it slept.
    pub(super) fn with_host<T>(&self, call: impl FnOnce(&mut Core, bool) -> T) -> T {
        let mut core = self.core.lock();
        let slept = mem::take(&mut core.host_asleep);
        let mut guard = self.guard(core);
        let value = call(&mut guard, slept);
        guard.unlock();
        value
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_> {
        self.guard(self.core.lock())
    }

    #[inline(always)]
    fn guard<'a>(&'a self, mut core: MutexGuard<'a, Core>) -> Guard<'a> {
        if core.armed {
            core.disarm();
        }
        Guard { core: ManuallyDrop::new(core), shared: self }
    }

    /// Unlocks, then runs all that is the user's code: wakers, the reactor and offloaded jobs.
    #[cold]
    fn unlock_slowly(&self, mut guard: Guard<'_>) {
        let watched = guard.is_watched();
        // An idle poller is armed again on the spot: a leader might be the very task that touches
        // it after each parking, and would then never rest.
        if watched
            && !guard.armed
            && guard.io.waiters.needs_leader()
            && (guard.may_spin()
                || guard.spin.is_active(guard.io.counters.doorbells)
                || !guard.try_arm())
        {
            guard.io.waiters.promote();
        }
        self.wake_after(guard.into_inner());
    }

    fn wake_after(&self, mut core: MutexGuard<'_, Core>) {
        let rewatch = mem::take(&mut core.rewatch) && core.is_watched();
        // A host lends no thread, so blocking calls run here.
        let (exiting, has_jobs) = (core.backing == Backing::Exit, !core.io.jobs.is_empty());
        let here = exiting || core.backing == Backing::Host;
        let jobs = if here { mem::take(&mut core.io.jobs) } else { Vec::new() };
        let waiters = &mut core.io.waiters;
        if exiting {
            waiters.to_wake.drain(..).for_each(mem::forget);
        }
        waiters.slow_unlock = false;
        let stale = mem::take(&mut waiters.to_drop);
        if waiters.to_wake.len() <= 8 {
            let wakers: SmallVec<[Waker; 8]> = waiters.to_wake.drain(..).collect();
            drop(core);
            wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
        } else {
            let mut wakers = mem::take(&mut waiters.to_wake);
            drop(core);
            wakers.drain(..).for_each(|waker| contain(|| waker.wake()));
            // The list's memory goes back, so that the steady path allocates nothing.
            let kept = &mut self.core.lock().io.waiters.to_wake;
            if kept.capacity() < wakers.capacity() && kept.is_empty() {
                *kept = wakers;
            }
        }
        stale.into_iter().for_each(|waker| contain(|| drop(waker)));
        jobs.into_iter().for_each(|job| contain(|| drop(job)));
        if rewatch || (has_jobs && !here) {
            self.watch();
        }
    }

    /// Brings the reactor up to date, and does the work if its wait is over. Calls that come
    /// meanwhile, from other threads or from within, leave it to the first.
    fn watch(&self) {
        if self.watch_requests.fetch_add(1, Ordering::AcqRel) > 0 {
            return;
        }
        let mut served = 1;
        while served > 0 {
            // The reactor is the user's code, so it is taken out from under the lock.
            let taken = self.watcher.lock().take();
            if let Some(mut watcher) = taken {
                contain(|| self.watch_once(&mut watcher));
                *self.watcher.lock() = Some(watcher);
            }
            served = self.watch_requests.fetch_sub(served, Ordering::AcqRel) - served;
        }
    }

    fn watch_once(&self, watcher: &mut Watcher) {
        let mut earliest = None;
        loop {
            let (watched, armed, deadline, jobs) = self.inspect(|core| {
                (core.is_watched(), core.armed, core.io.deadline(), mem::take(&mut core.io.jobs))
            });
            jobs.into_iter().for_each(|job| watcher.offload(job));
            if !watched {
                return;
            }
            match watcher.poll(armed, deadline.map(|at| earliest.map_or(at, |e| at.max(e)))) {
                Poll::Pending => return,
                Poll::Ready(Ok(())) => self.with(|core| turn_for_futures(core, watcher, armed)),
                Poll::Ready(Err(error)) if watcher.fall_back(&self.selector) => {
                    crate::log::info!(%error, "the reactor failed, so a thread takes over");
                }
                Poll::Ready(Err(error)) => self.with(|core| {
                    crate::log::error!(%error, "the reactor failed, so futures spin from now on");
                    core.backing = Backing::Nothing;
                    core.io.waiters.wake_everyone();
                }),
            }
            // Timers that are always due must not keep the reactor's thread here.
            earliest = Some(Instant::now() + Duration::from_micros(20));
        }
    }
}

/// Does the work that no future may be there to do.
fn turn_for_futures(core: &mut Core, watcher: &mut Watcher, was_armed: bool) {
    if !core.is_watched() {
        return;
    }
    let driven = watcher.is_driven(core.io.turns) && !was_armed;
    core.service();
    core.work();
    if driven {
        return;
    }
    // The leader is stuck or was abandoned.
    core.io.waiters.leader = None;
    let woken_will_spin = core.spin.wait != Wait::Sleep && !core.io.waiters.to_wake.is_empty();
    // The first try often finds only what the turn above has left for the next.
    if !woken_will_spin && !core.try_arm() && !core.try_arm() {
        // There is more to do: come back after the reactor has served its other sources.
        core.io.selector.ring();
        core.set_armed(true);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: it is not used again.
            contain(|| unsafe { ManuallyDrop::drop(&mut self.watcher) });
            // The panic of one registered buffer's `Drop` must not meet another's.
            let _section = Section::enter();
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.core) };
        }
    }
}

/// The poller's lock, which is left through [`Self::unlock`]. Only a panic of our own drops it, and
/// that fails the whole poller.
pub(super) struct Guard<'a> {
    core: ManuallyDrop<MutexGuard<'a, Core>>,
    shared: &'a Shared,
}

impl<'a> Guard<'a> {
    /// Delivers wake-ups, and sees to it that somebody turns the poller.
    #[inline(always)]
    pub fn unlock(self) {
        if self.core.io.waiters.slow_unlock {
            self.shared.unlock_slowly(self);
        } else {
            drop(self.into_inner());
        }
    }

    /// Leaves the lock while `call`, which is the user's, runs.
    #[cold]
    pub fn unlocked<T>(self, call: impl FnOnce() -> T) -> (Self, T) {
        /// The rest of [`Guard::unlock`] is put off, unless `call` panics.
        struct OnPanic<'a>(&'a Shared);
        impl Drop for OnPanic<'_> {
            fn drop(&mut self) {
                self.0.lock().unlock();
            }
        }

        let shared = self.shared;
        drop(self.into_inner());
        let on_panic = OnPanic(shared);
        let value = call();
        mem::forget(on_panic);
        (shared.lock(), value)
    }

    #[inline(always)]
    fn into_inner(self) -> MutexGuard<'a, Core> {
        // SAFETY: the guard is neither used again nor dropped.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).core) }
    }
}

impl Deref for Guard<'_> {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.core
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.core
    }
}

impl Drop for Guard<'_> {
    #[cold]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut core = unsafe { ManuallyDrop::take(&mut self.core) };
        core.abort();
        self.shared.wake_after(core);
    }
}
