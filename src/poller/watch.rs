//! Driving the poller from its reactor, so that no wake-up depends on any one future.
//!
//! An armed poller has the reactor wait for its descriptor. One that is awake has it wait for a
//! short time instead: if no future has turned it by then, the reactor does, and arms it.

use super::{Core, Wait, core::Backing, handle::Shared};
use crate::{
    defer::contain,
    reactor::{ProgressThread, Reactor},
    sync::atomic::Ordering,
};
use std::{
    io,
    os::fd::AsFd,
    sync::{Arc, Weak},
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

/// How long an awake poller may go unturned. It doubles while futures keep turning it, so that the
/// reactor seldom interrupts a busy core.
const LEAST_PATIENCE: Duration = Duration::from_millis(1);
const MOST_PATIENCE: Duration = Duration::from_millis(4);

/// The waker that the reactor is given. Waking it does the poller's work on the spot.
pub(super) struct Alarm(pub Weak<Shared>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            shared.watch();
        }
    }
}

pub(super) struct Watcher {
    reactor: Box<dyn Reactor>,
    /// The user's reactor has failed, and this one is ours.
    is_fallback: bool,
    waker: Waker,
    /// The deadline that the reactor has. It is only ever brought forward, as moving it costs a
    /// system call and an early wake-up does no harm.
    deadline: Option<Instant>,
    patience: Duration,
    turns_seen: u32,
}

impl Watcher {
    pub fn new(reactor: Box<dyn Reactor>, alarm: Alarm) -> Self {
        let (waker, patience) = (Arc::new(alarm).into(), LEAST_PATIENCE);
        Self { reactor, is_fallback: false, waker, deadline: None, patience, turns_seen: 0 }
    }

    fn poll(&mut self, readable: bool, wanted: Option<Instant>) -> Poll<io::Result<()>> {
        let wanted = if readable { wanted } else { Some(Instant::now() + self.patience) };
        self.deadline = self.deadline.into_iter().chain(wanted).min();
        let (mut outcome, cx) = (None, &mut Context::from_waker(&self.waker));
        contain(|| outcome = Some(self.reactor.poll_wait(cx, readable, self.deadline)));
        let outcome = outcome.unwrap_or_else(|| Poll::Ready(Err(io::Error::other("it panicked"))));
        if outcome.is_ready() {
            self.deadline.take_if(|deadline| *deadline <= Instant::now());
        }
        outcome
    }

    /// Whether futures have turned the poller since this was last asked.
    fn is_driven(&mut self, core: &Core) -> bool {
        let driven = std::mem::replace(&mut self.turns_seen, core.turns()) != core.turns();
        self.patience = if driven { MOST_PATIENCE.min(self.patience * 2) } else { LEAST_PATIENCE };
        driven
    }
}

impl Shared {
    /// Brings the reactor up to date, and does the work if its wait is over. Calls that come
    /// meanwhile, from other threads or from within, leave it to the first.
    pub fn watch(&self) {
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
            let mut core = self.core.lock();
            let (watched, armed) = (core.is_watched(), core.armed);
            let deadline = core.engine.deadline().map(|at| earliest.map_or(at, |e| at.max(e)));
            let jobs = std::mem::take(&mut core.engine.jobs);
            drop(core);
            for job in jobs {
                contain(|| watcher.reactor.offload(Box::new(move || drop(job))));
            }
            if !watched {
                return;
            }
            match watcher.poll(armed, deadline) {
                Poll::Pending => return,
                Poll::Ready(Ok(())) => self.stand_in(watcher, armed),
                Poll::Ready(Err(error)) => self.replace_reactor(watcher, error),
            }
            // Timers that are always due must not keep the reactor's thread here.
            earliest = Some(Instant::now() + Duration::from_micros(20));
        }
    }

    /// Does the work that no future may be there to do.
    fn stand_in(&self, watcher: &mut Watcher, was_armed: bool) {
        let mut core = self.lock();
        if !core.is_watched() {
            return;
        }
        let driven = watcher.is_driven(&core) && !was_armed;
        core.service();
        core.work();
        if driven {
            return;
        }
        // The keeper is stuck or was abandoned.
        core.engine.waiters.keeper = None;
        let woken_will_spin = core.wait != Wait::Sleep && !core.engine.waiters.to_wake.is_empty();
        if !woken_will_spin && !core.try_arm() {
            // There is more to do: come back after the reactor has served its other sources.
            self.selector.ring();
            core.set_armed(true);
        }
    }

    /// A runtime that is shut down takes its reactor along, but the device may be in use still.
    #[cold]
    fn replace_reactor(&self, watcher: &mut Watcher, error: io::Error) {
        let mut thread = ProgressThread::new();
        let attach = |descriptor| thread.attach(descriptor);
        if !std::mem::replace(&mut watcher.is_fallback, true)
            && self.selector.as_fd().try_clone_to_owned().and_then(attach).is_ok()
        {
            let failed = std::mem::replace(&mut watcher.reactor, Box::new(thread));
            contain(|| drop(failed));
            return contain(
                || crate::log::info!(%error, "the reactor failed: a thread takes over"),
            );
        }
        let mut core = self.lock();
        core.backing = Backing::Nothing;
        core.engine.waiters.wake_everyone();
        drop(core);
        crate::log::error!(%error, "the reactor failed, so futures spin from now on");
    }
}
