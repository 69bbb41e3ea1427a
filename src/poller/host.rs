//! Driving the poller by hand: from an event loop of the user's, or from [`Poller::block_on`].

use super::handle::Poller;
use crate::sync::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

impl Poller {
    /// Does what can be done without blocking, for up to `budget` completions, and wakes their
    /// futures. True means that there may be more.
    ///
    /// This, [`arm`](Self::arm), [`deadline`](Self::deadline) and the [descriptor](AsFd) let a loop
    /// of your own drive a [hosted](crate::DeviceBuilder::hosted) poller:
    ///
    /// ```
    /// # use std::os::fd::{AsFd, BorrowedFd};
    /// # fn run_woken_tasks() -> bool { false }
    /// # fn wait_until_readable(_: BorrowedFd, _: Option<std::time::Instant>) {}
    /// let device = verbline::Device::builder().hosted().open()?;
    /// let poller = device.poller();
    /// for _ in 0..3 {
    ///     poller.turn(256);
    ///     if !run_woken_tasks() && poller.arm() {
    ///         wait_until_readable(poller.as_fd(), poller.deadline());
    ///     }
    /// }
    /// # Ok::<(), verbline::Error>(())
    /// ```
    pub fn turn(&self, budget: usize) -> bool {
        self.0.with_host(|core, slept| {
            if slept {
                core.wake_up();
            }
            let mut left = budget;
            while left > 0 {
                let before = core.io.counters.completions;
                if !core.turn_up_to(left) {
                    return core.has_work();
                }
                let handled = (core.io.counters.completions - before) as usize;
                left = left.saturating_sub(handled.max(1));
            }
            true
        })
    }

    /// Prepares to sleep, free of races. True means that whatever happens from now on, on the device
    /// or through another thread, makes the descriptor readable or falls due at the
    /// [`deadline`](Self::deadline). On false, do not sleep: there was work, and tasks may be woken.
    ///
    /// Only wait on the descriptor, level- or edge-triggered; never read it.
    #[must_use = "sleeping after `false` can miss a completion"]
    pub fn arm(&self) -> bool {
        self.0.with_host(|core, _| {
            core.host_asleep = core.try_arm() && core.io.waiters.to_wake.is_empty();
            core.host_asleep
        })
    }

    /// When the next [`turn`](Self::turn) is due even if the descriptor stays quiet. Ask after
    /// [`arm`](Self::arm).
    pub fn deadline(&self) -> Option<Instant> {
        self.0.inspect(|core| core.io.deadline())
    }

    /// Runs `future` on this thread and drives the poller meanwhile, sleeping on its descriptor
    /// directly. That wakes sooner than any reactor, and needs no other thread.
    ///
    /// ```
    /// let device = verbline::Device::builder().hosted().open()?;
    /// let buffer = device.poller().block_on(device.pool().alloc(64))?;
    /// assert_eq!(buffer.capacity(), 64);
    /// # Ok::<(), verbline::Error>(())
    /// ```
    pub fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        let _hosting = Hosting::begin(self);
        let signal = Arc::new(Signal { state: AtomicU8::new(WOKEN), bell: Mutex::new(None) });
        let waker = Waker::from(signal.clone());
        let mut cx = Context::from_waker(&waker);
        let mut future = pin!(future.into_future());
        let (mut polls, mut turned) = (0u8, false);
        loop {
            if signal.state.swap(RUNNING, Ordering::Acquire) == WOKEN {
                // The turn used up the arming that another host may sleep on, and the future may
                // keep this thread for long.
                if std::mem::take(&mut turned) && self.0.inspect(|core| core.hosts > 1) {
                    self.0.selector.ring();
                }
                if let Poll::Ready(output) = future.as_mut().poll(&mut cx) {
                    return output;
                }
                // A future that keeps waking itself need not be one that turns the poller.
                polls = polls.wrapping_add(1);
                if polls != 0 {
                    continue;
                }
            }
            turned = true;
            let spins = self.turn(64) || self.0.inspect(|core| core.may_spin());
            if !spins && signal.state.load(Ordering::Relaxed) != WOKEN && self.arm() {
                signal.sleep(self.as_fd(), self.deadline());
            }
        }
    }
}

/// The descriptor to wait on after [`Poller::arm`].
impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.selector.as_fd()
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

/// While it lives, the reactor stands back.
struct Hosting<'a>(&'a Poller);

impl<'a> Hosting<'a> {
    fn begin(poller: &'a Poller) -> Self {
        poller.0.with(|core| core.hosts += 1);
        Self(poller)
    }
}

impl Drop for Hosting<'_> {
    fn drop(&mut self) {
        if !self.0.0.process.is_current() {
            return;
        }
        self.0.0.with(|core| {
            core.hosts -= 1;
            core.host_asleep = core.hosts > 0;
            if core.host_asleep {
                // Another host may sleep on an arming that this one has used up.
                core.io.selector.ring();
            } else if !core.is_watched() {
                core.io.waiters.wake_everyone();
            }
            core.set_armed(false);
        });
    }
}

const RUNNING: u8 = 0;
const WOKEN: u8 = 1;
const ASLEEP: u8 = 2;

/// The waker of `block_on`. It has a bell of its own, as others may silence the poller's.
struct Signal {
    state: AtomicU8,
    bell: Mutex<Option<Arc<OwnedFd>>>,
}

impl Signal {
    fn sleep(&self, poller: BorrowedFd<'_>, deadline: Option<Instant>) {
        let mut slot = self.bell.lock();
        if slot.is_none() {
            *slot = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok().map(Arc::new);
        }
        let bell = slot.clone();
        drop(slot);
        if self
            .state
            .compare_exchange(RUNNING, ASLEEP, Ordering::AcqRel, Ordering::Relaxed)
            .is_err()
        {
            return;
        }
        // With no descriptor to spare for the bell, short naps stand in for it.
        let nap = bell.is_none().then_some(Duration::from_millis(1));
        let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let timeout =
            left.into_iter().chain(nap).min().and_then(|left| Timespec::try_from(left).ok());
        let own = bell.as_ref().map_or(poller, |bell| bell.as_fd());
        let mut descriptors = [poller, own].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        // An interruption is one more early wake-up.
        let _ = rustix::event::poll(&mut descriptors, timeout.as_ref());
        if let Some(bell) = bell.as_ref().filter(|_| !descriptors[1].revents().is_empty()) {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
        let _ = self.state.compare_exchange(ASLEEP, RUNNING, Ordering::Relaxed, Ordering::Relaxed);
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    #[inline]
    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, Ordering::AcqRel) == ASLEEP
            && let Some(bell) = &*self.bell.lock()
        {
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        }
    }
}
