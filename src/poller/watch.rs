//! Driving the poller from its reactor, so that no wake-up depends on any one future.
//!
//! An armed poller has the reactor wait for its descriptor. One that is awake has it wait for a
//! short time instead: if no future has turned it by then, the reactor does, and arms it.

use super::{Core, Wait, core::Backing, handle::Shared};
use crate::{reactor::Reactor, sync::atomic::Ordering};
use std::{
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
    reactor: Option<Box<dyn Reactor>>,
    waker: Waker,
    /// The deadline that the reactor has. It is only ever brought forward, as moving it costs a
    /// system call and an early wake-up does no harm.
    deadline: Option<Instant>,
    patience: Duration,
    turns_seen: u32,
}

impl Watcher {
    pub fn new(reactor: Option<Box<dyn Reactor>>, alarm: Alarm) -> Self {
        let waker = Arc::new(alarm).into();
        Self { reactor, waker, deadline: None, patience: LEAST_PATIENCE, turns_seen: 0 }
    }

    fn poll(&mut self, readable: bool, wanted: Option<Instant>) -> Poll<std::io::Result<()>> {
        let Some(reactor) = &mut self.reactor else { return Poll::Pending };
        let wanted = if readable { wanted } else { Some(Instant::now() + self.patience) };
        self.deadline = self.deadline.into_iter().chain(wanted).min();
        let outcome =
            reactor.poll_wait(&mut Context::from_waker(&self.waker), readable, self.deadline);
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
        struct OnPanic<'a>(&'a Shared);
        impl Drop for OnPanic<'_> {
            fn drop(&mut self) {
                // The reactor panicked. The next touch of the poller starts the watch again.
                self.0.core.lock().armed = true;
                self.0.watch_requests.store(0, Ordering::Release);
            }
        }

        if self.watch_requests.fetch_add(1, Ordering::AcqRel) > 0 {
            return;
        }
        let on_panic = OnPanic(self);
        let mut served = 1;
        while served > 0 {
            self.watch_once();
            served = self.watch_requests.fetch_sub(served, Ordering::AcqRel) - served;
        }
        std::mem::forget(on_panic);
    }

    fn watch_once(&self) {
        let mut earliest = None;
        loop {
            let (armed, deadline) = {
                let core = self.core.lock();
                if !core.is_watched() {
                    return;
                }
                (core.armed, core.engine.deadline().map(|at| earliest.map_or(at, |e| at.max(e))))
            };
            let outcome = self.watcher.lock().poll(armed, deadline);
            match outcome {
                Poll::Pending => return,
                Poll::Ready(Ok(())) => self.stand_in(armed),
                Poll::Ready(Err(error)) => {
                    crate::log::error!(%error, "the reactor failed, so futures spin from now on");
                    let mut core = self.lock();
                    core.backing = Backing::Nothing;
                    return core.engine.waiters.wake_everyone();
                }
            }
            // Timers that are always due must not keep the reactor's thread here.
            earliest = Some(Instant::now() + Duration::from_micros(20));
        }
    }

    /// Does the work that no future may be there to do.
    fn stand_in(&self, was_armed: bool) {
        let mut core = self.lock();
        if !core.is_watched() {
            return;
        }
        let driven = self.watcher.lock().is_driven(&core) && !was_armed;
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

    /// Runs a call that may block: through the reactor, or under a host, which lends no thread, here.
    pub fn run_job(&self, job: Box<dyn FnOnce() + Send>) {
        let mut watcher = self.watcher.lock();
        match &mut watcher.reactor {
            Some(reactor) => reactor.offload(job),
            None => {
                drop(watcher);
                job();
            }
        }
    }
}
