//! Running a test: a limit against hangs, and saying so when it cannot run.

use std::{
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};
use verbline::{Device, info::FabricKind};

/// What a test's body gives, so that it can use `?`.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Only a hang takes this long, however busy the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a test's body, which may [`skip`].
#[track_caller]
pub fn run(body: impl Future<Output = Outcome>) {
    skippable(|| block_on(body));
}

/// Like [`run`], for a body that brings its own executor.
#[track_caller]
pub fn skippable(body: impl FnOnce() -> Outcome) {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => panic!("{error:?}"),
        Err(payload) if payload.is::<Skipped>() => {}
        Err(payload) => resume_unwind(payload),
    }
}

struct Skipped;

/// Ends the test, and prints past the harness's capture the line by which `cargo xtask test` counts
/// it as skipped. Call it within [`run`].
pub fn skip(reason: impl std::fmt::Display) -> ! {
    let line = format!("SKIPPED {}: {reason}\n", thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).expect("standard error is open");
    resume_unwind(Box::new(Skipped))
}

/// [`skip`]s unless the device has `feature`. On a device known to have everything, it fails.
#[track_caller]
pub fn require(device: &Device, present: bool, feature: &str) {
    if !present {
        let name = device.name();
        let complete = device.fabric() != FabricKind::Verbs || name.starts_with("rxe");
        assert!(!complete, "{name} should have {feature}");
        skip(format_args!("{name} lacks {feature}"));
    }
}

/// Polls `future` only when it was woken, so a lost wake-up is a hang, and a hang is a panic.
#[track_caller]
pub fn block_on<F: Future>(future: F) -> F::Output {
    block_on_long(Duration::ZERO, future)
}

/// Likewise, for a future that is meant to take `length`.
#[track_caller]
pub fn block_on_long<F: Future>(length: Duration, future: F) -> F::Output {
    struct Signal(Thread, AtomicBool);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            self.1.store(true, Ordering::Release);
            self.0.unpark();
        }
    }

    let signal = Arc::new(Signal(thread::current(), AtomicBool::new(true)));
    let waker = Waker::from(signal.clone());
    let deadline = Instant::now() + length + PATIENCE * if is_emulated() { 3 } else { 1 };
    let mut future = pin!(future);
    loop {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else {
            panic!("the test hangs");
        };
        if !signal.1.swap(false, Ordering::Acquire) {
            thread::park_timeout(left);
        } else if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
    }
}

/// Polls `future` once, with a waker that does nothing.
pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// A waker that remembers being woken.
pub struct WakeFlag(AtomicBool);

impl WakeFlag {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(AtomicBool::new(false)))
    }

    pub fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Poll<F::Output> {
        Pin::new(future).poll(&mut Context::from_waker(&self.clone().into()))
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

/// Lets others run for a while. Nothing may depend on how long.
pub async fn pause(milliseconds: u64) {
    smol::Timer::after(Duration::from_millis(milliseconds)).await;
}

/// Waits, without driving any poller, until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE / 2;
    while !condition() {
        assert!(Instant::now() < deadline, "it never came to be that {what}");
        pause(1).await;
    }
}

/// Whether this is the emulated machine of `scripts/softroce-vm`.
pub fn is_emulated() -> bool {
    std::env::var_os("SOFTROCE_VM").is_some()
}

/// `count`, or a tenth of it under emulation.
pub fn scaled(count: usize) -> usize {
    if is_emulated() { count.div_ceil(10) } else { count }
}
