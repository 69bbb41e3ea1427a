//! The poller's lock, and what happens on leaving it: wakers are woken and the reactor is updated.

use super::{
    core::{Backing, Core},
    spin::QUICK_YIELD,
    watch::{Watched, Watcher},
};
use crate::{
    defer::{Section, contain},
    fabric::Selector,
    reactor::{Reactor, runtime},
    sync::{
        Mutex, MutexGuard, Process,
        atomic::{AtomicUsize, Ordering},
    },
};
use smallvec::SmallVec;
use std::{
    mem::{self, ManuallyDrop},
    ops::{Deref, DerefMut},
    os::fd::AsFd,
    sync::{Arc, Weak},
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

/// A thread that finds the lock taken tries for this long before it sleeps, which costs more.
const CONTENDED_SPIN: Duration = Duration::from_micros(20);

// With the lock first, a guard's two references are one address.
#[repr(C)]
pub(crate) struct Shared {
    core: ManuallyDrop<Mutex<Core>>,
    /// The threads that wait for the lock. A future that spins under it gives way to them.
    contenders: std::sync::atomic::AtomicUsize,
    this: Weak<Self>,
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
                contenders: 0.into(),
                this: this.clone(),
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
        self.guard(self.core.try_lock().unwrap_or_else(|| self.lock_contended()))
    }

    #[cold]
    fn lock_contended(&self) -> MutexGuard<'_, Core> {
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let began = Instant::now();
        let tries = std::iter::repeat_with(|| self.core.try_lock());
        let mut tries = tries.take_while(|it| it.is_some() || began.elapsed() < CONTENDED_SPIN);
        let core = tries.find_map(|core| core).unwrap_or_else(|| self.core.lock());
        self.contenders.fetch_sub(1, Ordering::Relaxed);
        core
    }

    pub(super) fn burst(&self, core: &mut Core) -> bool {
        core.burst(|| self.contenders.load(Ordering::Relaxed) > 0)
    }

    #[cold]
    pub(super) fn yield_core(&self) {
        let began = Instant::now();
        std::thread::yield_now();
        if let loss = began.elapsed()
            && loss > QUICK_YIELD
        {
            self.inspect(|core| core.spin.on_slow_yield(began, loss));
        }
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
        guard.hand_over();
        let starts_task = guard.is_watched() && guard.task.begin();
        self.wake_after(guard.into_inner(), false);
        if starts_task {
            self.start_task();
        }
    }

    #[cold]
    fn start_task(&self) {
        /// The task's hold on the poller, which hears of its end.
        struct Hold(Weak<Shared>);
        impl Drop for Hold {
            fn drop(&mut self) {
                let shared = self.0.upgrade().filter(|shared| shared.process.is_current());
                shared.inspect(|shared| shared.with(|core| core.end_task()));
            }
        }

        let hold = Hold(self.this.clone());
        if let Ok(descriptor) = self.selector.as_fd().try_clone_to_owned() {
            runtime::spawn(descriptor, move |cx, is_readable| {
                let Some(shared) = hold.0.upgrade() else { return Poll::Ready(()) };
                shared.run_task(cx, is_readable);
                Poll::Pending
            });
        }
    }

    fn run_task(&self, cx: &mut Context<'_>, is_readable: bool) {
        let mut guard = self.lock();
        let goes_on = self.turn_for_task(&mut guard, is_readable);
        match goes_on {
            true => guard.task.stay_awake(),
            false => guard.task.rest(cx.waker()),
        }
        // Whoever touches a poller that is left awake must hand it over again.
        let is_left_awake = !goes_on && !guard.armed;
        let yields_core = guard.spin.take_yield() && goes_on;
        self.wake_after(guard.into_inner(), is_left_awake);
        if yields_core {
            self.yield_core();
        }
        if goes_on {
            runtime::yield_now(cx);
        }
    }

    /// Does the work of the poller's task, and says whether that is to go on at once.
    fn turn_for_task(&self, core: &mut Core, is_readable: bool) -> bool {
        core.task.on_run(Instant::now(), core.io.turns);
        core.rewatch = true;
        if !core.is_watched() {
            core.io.may_be_ready |= is_readable;
            return false;
        }
        if is_readable {
            core.wake_up();
        }
        if mem::take(&mut core.task.stands_back) && !is_readable {
            return false;
        }
        let progress = core.turn();
        let waiters = &core.io.waiters;
        if waiters.leader.is_some() {
            return false;
        }
        if core.may_spin_in_task() {
            let has_woken = !waiters.to_wake.is_empty();
            if waiters.needs_leader() && !has_woken && !progress {
                match waiters.yielding {
                    0 => _ = self.burst(core),
                    _ => core.on_vain_turn(),
                }
            }
            let waiters = &core.io.waiters;
            if waiters.needs_leader() || !waiters.to_wake.is_empty() {
                return waiters.needs_leader();
            }
        }
        !core.try_arm() && !core.try_arm()
    }

    fn wake_after(&self, mut core: MutexGuard<'_, Core>, stays_slow: bool) {
        let rewatch = mem::take(&mut core.rewatch) && core.must_tell_reactor();
        // A host lends no thread, so blocking calls run here.
        let (exiting, has_jobs) = (core.backing == Backing::Exit, !core.io.jobs.is_empty());
        let here = exiting || core.backing == Backing::Host;
        let jobs = if here { mem::take(&mut core.io.jobs) } else { Vec::new() };
        let waiters = &mut core.io.waiters;
        if exiting {
            waiters.to_wake.drain(..).for_each(mem::forget);
        }
        waiters.slow_unlock = stays_slow;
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
            let (told, jobs) = self.inspect(|core| {
                core.told = core.watched();
                (core.told, mem::take(&mut core.io.jobs))
            });
            jobs.into_iter().for_each(|job| watcher.offload(job));
            let Some((watched, deadline)) = told else { return };
            match watcher.poll(watched, deadline.map(|at| earliest.map_or(at, |e| at.max(e)))) {
                Poll::Pending => return,
                Poll::Ready(Ok(())) => self.with(|core| turn_for_futures(core, watcher, watched)),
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
fn turn_for_futures(core: &mut Core, watcher: &mut Watcher, watched: Watched) {
    if !core.is_watched() {
        return;
    }
    let driven = watcher.is_driven(core.io.turns) && matches!(watched, Watched::Futures { .. });
    if core.task.is_in_charge() && watcher.take_check(core.io.now) {
        core.task.check();
    }
    match watched {
        Watched::Descriptor => core.wake_up(),
        _ => _ = core.service(),
    }
    core.work();
    if driven {
        return;
    }
    // The leader is stuck or was abandoned.
    core.io.waiters.leader = None;
    let woken_will_spin = core.may_spin() && !core.io.waiters.to_wake.is_empty();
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
        self.shared.wake_after(core, false);
    }
}
