//! Delivering accepted messages after the program has let go: of a poller's last handle, or of the
//! whole process.

use super::{core::Core, shared::Shared};
use crate::{defer, sync::PerProcess};
use std::{
    sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

/// How long to wait without progress where there is no `peer_timeout`.
pub(crate) const DEFAULT_PATIENCE: Duration = Duration::from_secs(10);

/// A deadline that starts again whenever the peer makes progress.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Linger {
    patience: Duration,
    progress: u64,
    pub deadline: Instant,
}

impl Linger {
    pub fn new(patience: Duration, progress: u64) -> Self {
        let patience = patience.min(Duration::from_secs(1 << 30));
        Self { patience, progress, deadline: Instant::now() + patience }
    }

    /// Whether to give up. `progress` is any count that changes when the peer takes something.
    pub fn has_expired(&mut self, progress: u64, now: Instant) -> bool {
        if progress != self.progress {
            *self = Self::new(self.patience, progress);
        }
        now >= self.deadline
    }
}

/// Turns `pollers` until none of them `is_owing`. It naps rather than sleeps on their descriptors,
/// which a reactor or the user's loop may still be waiting on.
fn drain(pollers: &[Arc<Shared>], is_owing: impl Fn(&mut Core) -> bool) {
    let mut nap = Duration::ZERO;
    loop {
        let (mut busy, mut owing) = (false, false);
        for poller in pollers {
            poller.with(|core| {
                core.service();
                busy |= core.work();
                owing |= is_owing(core);
            });
        }
        if !owing {
            return;
        }
        nap = if busy { Duration::ZERO } else { nap + nap / 8 + Duration::from_micros(1) };
        nap = nap.min(Duration::from_millis(10));
        if nap > Duration::from_micros(20) {
            thread::sleep(nap);
        }
    }
}

/// The last handle is gone, and with it perhaps the runtime or loop that drove the poller.
pub(super) fn after_last_handle(poller: &Arc<Shared>) {
    if !poller.process.is_current() || !poller.inspect(Core::is_lingering) {
        return;
    }
    let finish = |poller| drain(&[poller], Core::is_lingering);
    let moved = poller.clone();
    let thread = thread::Builder::new().name("verbline-linger".into());
    if thread.spawn(move || finish(moved)).is_err() {
        finish(poller.clone());
    }
}

fn pollers() -> MutexGuard<'static, Vec<Weak<Shared>>> {
    static POLLERS: PerProcess<Mutex<Vec<Weak<Shared>>>> = PerProcess::new();
    POLLERS.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has a normal exit of the process wait for what `poller` has accepted.
pub(super) fn register(poller: &Arc<Shared>) {
    static HOOK: Once = Once::new();
    // SAFETY: the handler takes no argument and does not unwind.
    HOOK.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let mut pollers = pollers();
    pollers.retain(|other| other.strong_count() > 0);
    pollers.push(Arc::downgrade(poller));
}

extern "C" fn at_exit() {
    // Only a signal handler can exit from under a lock of ours, and taking that again would hang.
    if defer::is_locked() {
        return;
    }
    defer::contain(|| {
        let pollers: Vec<_> = pollers().iter().filter_map(Weak::upgrade).collect();
        pollers.iter().for_each(|poller| poller.with(Core::begin_exit));
        drain(&pollers, Core::is_lingering);
        let deadline = Instant::now() + DEFAULT_PATIENCE;
        drain(&pollers, |core| core.io.driver.has_undelivered() && Instant::now() < deadline);
        // The runtimes that their reactors belong to may be half destroyed.
        std::mem::forget(pollers);
    });
}
