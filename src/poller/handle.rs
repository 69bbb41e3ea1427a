use super::{
    core::{Backing, Core},
    io::{Io, PollerCounters},
    linger,
    shared::Shared,
    spin::Wait,
};
use crate::{
    Error, Result,
    buffers::{Allocator, Wakeup},
    fabric::{Fabric, Selector},
    reactor::{AsyncIo, Reactor},
};
use std::{
    convert::Infallible,
    fmt,
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering},
};

/// Turns a device's completions into wake-ups. Get it from [`Device::poller`](crate::Device::poller).
///
/// Most programs never touch it: a polled future drives it, and its [reactor](crate::reactor) takes
/// over when none does. An event loop of your own can drive it instead; see [`turn`](Self::turn).
pub struct Poller(pub(crate) Arc<Shared>);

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

pub(crate) struct PollerSettings {
    pub wait: Wait,
    pub driving: Driving,
    pub poll_batch: usize,
    pub pool_limit: Option<usize>,
}

/// What drives the poller when no future does.
pub(crate) enum Driving {
    /// The tokio runtime that polls its futures, and otherwise async-io.
    Default,
    Reactor(Box<dyn Reactor>),
    Host,
}

impl Poller {
    /// A poller on `fabric`, with the pool that it refills from.
    pub(crate) fn new(
        fabric: Arc<dyn Fabric>,
        settings: PollerSettings,
    ) -> Result<(Self, Arc<Allocator>)> {
        let PollerSettings { wait, driving, poll_batch, pool_limit } = settings;
        let selector = Arc::new(Selector::new()?);
        let wakeup = Arc::new(Wakeup::new(selector.clone()));
        let driver = fabric.driver(selector.clone())?;
        let allocator = Allocator::new(fabric, pool_limit, wakeup.clone())?;
        let is_default = matches!(driving, Driving::Default);
        let reactor: Option<Box<dyn Reactor>> = match driving {
            Driving::Default => Some(Box::new(AsyncIo::new())),
            Driving::Reactor(reactor) => Some(reactor),
            Driving::Host => None,
        };
        let (backing, reactor) = match reactor {
            None => (Backing::Host, None),
            Some(reactor) if !reactor.can_wait() => (Backing::Nothing, Some(reactor)),
            Some(mut reactor) => {
                let attached =
                    selector.as_fd().try_clone_to_owned().and_then(|fd| reactor.attach(fd));
                attached.map_err(|cause| Error::os("attach the poller to its reactor", cause))?;
                (Backing::Reactor, Some(reactor))
            }
        };
        let io = Io::new(driver, allocator.clone(), selector, wakeup);
        let shared = Shared::new(Core::new(io, wait, backing, is_default, poll_batch), reactor);
        if cfg!(not(verbline_loom)) {
            linger::register(&shared);
        }
        // From the start, device events are noticed with no future polled.
        shared.with(|_| ());
        Ok((Self(shared), allocator))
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
        self.0.until(|_| None).await
    }

    /// What it has done so far.
    pub fn counters(&self) -> PollerCounters {
        self.0.inspect(|core| core.io.counters)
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
