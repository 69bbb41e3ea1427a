use super::{
    Core, Engine, PollerCounters, Wait,
    core::Backing,
    linger,
    watch::{Alarm, Watcher},
};
use crate::{
    Error, Result,
    defer::{Section, contain},
    fabric::{Fabric, Selector},
    memory::{Allocator, Notice, Pool},
    reactor::Reactor,
    sync::{
        Mutex, MutexGuard, Process,
        atomic::{AtomicUsize, Ordering},
    },
};
use smallvec::SmallVec;
use std::{
    convert::Infallible,
    fmt,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    os::fd::AsFd,
    sync::Arc,
    task::Waker,
    thread,
};

/// Turns a device's completions into wake-ups. Get it from [`Device::poller`](crate::Device::poller).
///
/// Most programs never touch it: a polled future drives it, and its [reactor](crate::reactor) takes
/// over when none does. An event loop of your own can drive it instead; see [`turn`](Self::turn).
pub struct Poller(pub(super) Arc<Shared>);

impl Clone for Poller {
    fn clone(&self) -> Self {
        self.0.handles.fetch_add(1, Ordering::Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        if self.0.handles.fetch_sub(1, Ordering::AcqRel) == 1 {
            linger::after_last_handle(&self.0);
        }
    }
}

// With the lock first, a guard's two references are one address.
#[repr(C)]
pub(super) struct Shared {
    pub core: ManuallyDrop<Mutex<Core>>,
    /// `None` on a hosted poller, and while it is in use.
    pub watcher: ManuallyDrop<Mutex<Option<Watcher>>>,
    /// The `Poller`s. Other references are a reactor's or a pool's, which can send nothing.
    handles: std::sync::atomic::AtomicUsize,
    /// How often the watcher was asked to run. Whoever takes this from 0 runs it.
    pub watch_requests: AtomicUsize,
    pub selector: Arc<Selector>,
    pub process: Process,
}

pub(crate) struct PollerSettings {
    pub wait: Wait,
    pub driving: Driving,
    pub poll_batch: usize,
    pub pool_limit: Option<usize>,
}

/// What drives the poller when no future does.
pub(crate) enum Driving {
    Reactor(Box<dyn Reactor>),
    Host,
}

impl Poller {
    /// A poller on `fabric`, with the pool that it refills from.
    pub(crate) fn new(fabric: Arc<dyn Fabric>, settings: PollerSettings) -> Result<(Self, Pool)> {
        let PollerSettings { wait, driving, poll_batch, pool_limit } = settings;
        let selector = Arc::new(Selector::new()?);
        let notice = Arc::new(Notice::new(selector.clone()));
        let driver = fabric.driver(selector.clone())?;
        let allocator = Arc::new(Allocator::new(fabric, pool_limit, notice.clone())?);
        let (backing, reactor) = match driving {
            Driving::Host => (Backing::Host, None),
            Driving::Reactor(reactor) if !reactor.can_wait() => (Backing::Nothing, Some(reactor)),
            Driving::Reactor(mut reactor) => {
                let attached =
                    selector.as_fd().try_clone_to_owned().and_then(|fd| reactor.attach(fd));
                attached.map_err(|cause| Error::os("attach the poller to its reactor", cause))?;
                (Backing::Reactor, Some(reactor))
            }
        };
        let engine = Engine::new(driver, allocator.clone(), selector.clone(), notice, poll_batch);
        let shared = Arc::new_cyclic(|shared| Shared {
            core: ManuallyDrop::new(Mutex::new(Core::new(engine, wait, backing))),
            watcher: ManuallyDrop::new(Mutex::new(
                reactor.map(|reactor| Watcher::new(reactor, Alarm(shared.clone()))),
            )),
            handles: 1.into(),
            watch_requests: AtomicUsize::new(0),
            selector,
            process: Process::current(),
        });
        if cfg!(not(verbline_loom)) {
            linger::register(&shared);
        }
        // From the start, device events are noticed with no future polled.
        drop(shared.lock());
        Ok((Self(shared.clone()), Pool::new(allocator, shared)))
    }

    /// Drives the poller for as long as it is polled, and never returns.
    ///
    /// Spawn it to keep the poller spinning under [`Wait::Spin`], or with the
    /// [`Spin`](crate::reactor::Spin) reactor, while no other future waits.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// use futures::FutureExt;
    /// let device = verbline::Device::open_default()?;
    /// futures::select! {
    ///     never = device.poller().run().fuse() => match never {},
    ///     buffer = device.pool().alloc(64).fuse() => assert_eq!(buffer?.capacity(), 64),
    /// }
    /// # Ok::<(), verbline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Cancel safety
    /// Cancelling loses nothing.
    pub async fn run(&self) -> Infallible {
        self.until(|_| None).await
    }

    /// What it has done so far.
    pub fn counters(&self) -> PollerCounters {
        self.inspect(|core| core.engine.counters)
    }

    /// Takes the lock in order to change something.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_> {
        self.0.lock()
    }

    /// Takes the lock in a `Drop`, except in a forked child or a poller that has failed as a whole:
    /// there, everything is left alone.
    #[inline]
    pub(crate) fn lock_to_drop(&self) -> Option<Guard<'_>> {
        self.0.process.is_current().then(|| self.lock()).filter(|core| !core.engine.is_aborted)
    }

    /// Reads something, without disturbing a poller that sleeps.
    pub(crate) fn inspect<T>(&self, read: impl FnOnce(&Core) -> T) -> T {
        read(&self.0.core.lock())
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Poller").field(&self.counters()).finish()
    }
}

impl Shared {
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        self.guard(self.core.lock())
    }

    /// Takes the lock for a host, which is awake by that token. Says whether it had been asleep.
    pub fn lock_as_host(&self) -> (Guard<'_>, bool) {
        let mut core = self.core.lock();
        let slept = std::mem::take(&mut core.host_asleep);
        (self.guard(core), slept)
    }

    #[inline(always)]
    fn guard<'a>(&'a self, mut core: MutexGuard<'a, Core>) -> Guard<'a> {
        if core.armed {
            core.disturb();
        }
        Guard { core: ManuallyDrop::new(core), shared: self, was_unwinding: thread::panicking() }
    }

    /// Unlocks, then runs all that is foreign code: wakers, the reactor and offloaded jobs.
    #[cold]
    fn unlock_with_chores(&self, mut core: MutexGuard<'_, Core>) {
        let watched = core.is_watched();
        // An idle poller is armed again on the spot: a keeper might be the very task that touches
        // it after each parking, and would then never rest.
        if watched
            && !core.armed
            && core.engine.waiters.needs_keeper()
            && (core.may_spin() || core.was_active() || !core.try_arm())
        {
            core.engine.waiters.appoint_keeper();
        }
        let rewatch = std::mem::take(&mut core.rewatch) && watched;
        // A host lends no thread, so blocking calls run here.
        let (exiting, has_jobs) = (core.backing == Backing::Exit, !core.engine.jobs.is_empty());
        let here = exiting || core.backing == Backing::Host;
        let jobs = if here { std::mem::take(&mut core.engine.jobs) } else { Vec::new() };
        let waiters = &mut core.engine.waiters;
        if exiting {
            waiters.to_wake.drain(..).for_each(std::mem::forget);
        }
        waiters.chores_due = false;
        let stale = std::mem::take(&mut waiters.to_drop);
        if waiters.to_wake.len() <= 8 {
            let wakers: SmallVec<[Waker; 8]> = waiters.to_wake.drain(..).collect();
            drop(core);
            wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
        } else {
            let mut wakers = std::mem::take(&mut waiters.to_wake);
            drop(core);
            wakers.drain(..).for_each(|waker| contain(|| waker.wake()));
            // The list's memory goes back, so that the steady path allocates nothing.
            let kept = &mut self.core.lock().engine.waiters.to_wake;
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
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: it is not used again.
            contain(|| unsafe { ManuallyDrop::drop(&mut self.watcher) });
            // One owner's panic must not meet another's.
            let _section = Section::enter();
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.core) };
        }
    }
}

/// The poller's lock. Leaving it delivers wake-ups, and sees to it that somebody drives the poller.
pub(crate) struct Guard<'a> {
    core: ManuallyDrop<MutexGuard<'a, Core>>,
    shared: &'a Shared,
    /// It was taken by a `Drop` during a panic that began outside the lock.
    was_unwinding: bool,
}

impl Guard<'_> {
    /// Leaves the lock while `call`, which is the user's, runs.
    #[cold]
    pub(super) fn unlocked<T>(self, call: impl FnOnce() -> T) -> (Self, T) {
        /// What is due on leaving the lock is put off, unless `call` panics.
        struct OnPanic<'a>(&'a Shared);
        impl Drop for OnPanic<'_> {
            fn drop(&mut self) {
                drop(self.0.lock());
            }
        }

        let mut this = ManuallyDrop::new(self);
        // SAFETY: the guard is neither used again nor dropped.
        unsafe { ManuallyDrop::drop(&mut this.core) };
        let on_panic = OnPanic(this.shared);
        let value = call();
        std::mem::forget(on_panic);
        (this.shared.lock(), value)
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
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut core = unsafe { ManuallyDrop::take(&mut self.core) };
        if thread::panicking() && !self.was_unwinding {
            core.abort();
        }
        if core.engine.waiters.chores_due {
            self.shared.unlock_with_chores(core);
        }
    }
}
