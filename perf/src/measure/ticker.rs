//! A periodic wake-up that costs the measured task one load for each poll.

use std::{
    future::poll_fn,
    io,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    task::{Poll, Waker},
    time::Duration,
};

pub const TICK: Duration = Duration::from_millis(50);

/// A thread that raises a flag at each tick. It ends with its `Ticker`.
#[derive(Debug)]
pub struct Ticker(Arc<Alarm>);

#[derive(Debug, Default)]
struct Alarm {
    due: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Ticker {
    pub fn start() -> io::Result<Self> {
        let alarm = Arc::<Alarm>::default();
        let weak = Arc::downgrade(&alarm);
        std::thread::Builder::new().name("ticker".into()).spawn(move || {
            while let Some(alarm) = weak.upgrade() {
                std::thread::sleep(TICK);
                alarm.due.store(true, Ordering::Relaxed);
                let waker = alarm.waker.lock().unwrap_or_else(PoisonError::into_inner);
                waker.iter().for_each(Waker::wake_by_ref);
            }
        })?;
        Ok(Self(alarm))
    }

    /// Has each tick wake the calling task, which is the only one.
    pub async fn wake_me(&self) {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        *self.0.waker.lock().unwrap_or_else(PoisonError::into_inner) = Some(waker);
    }

    #[inline]
    pub fn has_ticked(&self) -> bool {
        self.0.due.load(Ordering::Relaxed) && self.0.due.swap(false, Ordering::Relaxed)
    }
}
