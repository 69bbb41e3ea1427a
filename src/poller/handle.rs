use super::{
    Core, Engine, PollerCounters, Wait,
    core::Backing,
    watch::{Alarm, Watcher},
};
use crate::{
    Error, Result,
    defer::contain,
    fabric::{Fabric, Selector},
    memory::{Allocator, Notice, Pool},
    reactor::Reactor,
    sync::{Mutex, MutexGuard, Process, atomic::AtomicUsize},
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
};

/// Turns a device's completions into wake-ups. Get it from [`Device::poller`](crate::Device::poller).
///
/// Most programs never touch it: a polled future drives it, and its [reactor](crate::reactor) takes
/// over when none does. An event loop of your own can drive it instead; see [`turn`](Self::turn).
#[derive(Clone)]
pub struct Poller(pub(super) Arc<Shared>);

// With the lock first, a guard's two references are one address.
#[repr(C)]
pub(super) struct Shared {
    pub core: ManuallyDrop<Mutex<Core>>,
    pub watcher: ManuallyDrop<Mutex<Watcher>>,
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
            watcher: ManuallyDrop::new(Mutex::new(Watcher::new(reactor, Alarm(shared.clone())))),
            watch_requests: AtomicUsize::new(0),
            selector,
            process: Process::current(),
        });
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

    /// Takes the lock in a `Drop`, except in a forked child, which must leave everything alone.
    #[inline]
    pub(crate) fn lock_to_drop(&self) -> Option<Guard<'_>> {
        self.0.process.is_current().then(|| self.lock())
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
        Guard { core: ManuallyDrop::new(core), shared: self }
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
        let jobs = std::mem::take(&mut core.engine.jobs);
        let waiters = &mut core.engine.waiters;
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
        jobs.into_iter().for_each(|job| self.run_job(job));
        if rewatch {
            self.watch();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: neither is used again.
            unsafe {
                ManuallyDrop::drop(&mut self.watcher);
                ManuallyDrop::drop(&mut self.core);
            }
        }
    }
}

/// The poller's lock. Leaving it delivers wake-ups, and sees to it that somebody drives the poller.
pub(crate) struct Guard<'a> {
    core: ManuallyDrop<MutexGuard<'a, Core>>,
    shared: &'a Shared,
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
        let core = unsafe { ManuallyDrop::take(&mut self.core) };
        if core.engine.waiters.chores_due {
            self.shared.unlock_with_chores(core);
        }
    }
}
