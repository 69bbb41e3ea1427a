use crate::{
    fabric::Selector,
    sync::atomic::{AtomicBool, Ordering, fence},
};
use std::sync::Arc;

/// Tells a poller, from any thread and with no lock, that memory has come back or a job is done.
///
/// Either the raiser sees that the poller is asleep and rings, or the poller, which looks once more
/// after saying that it sleeps, sees it raised.
pub(crate) struct Wakeup {
    raised: AtomicBool,
    asleep: AtomicBool,
    selector: Arc<Selector>,
}

impl Wakeup {
    pub fn new(selector: Arc<Selector>) -> Self {
        Self { raised: AtomicBool::new(false), asleep: AtomicBool::new(false), selector }
    }

    pub fn raise(&self) {
        self.raised.swap(true, Ordering::Release);
        fence(Ordering::SeqCst);
        if self.asleep.load(Ordering::Relaxed) {
            self.selector.ring();
        }
    }

    #[inline]
    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn take(&self) -> bool {
        self.is_raised() && self.raised.swap(false, Ordering::Acquire)
    }

    pub fn fall_asleep(&self) {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn wake_up(&self) {
        self.asleep.store(false, Ordering::Relaxed);
    }
}
