//! A thread that does a reactor's waiting, by whichever system call it is given.

use crate::sync::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    task::{Context, Poll, Waker},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// What a blocking wait found readable.
#[derive(Default)]
pub(super) struct Readable {
    pub descriptor: bool,
    pub bell: bool,
}

pub(super) trait Sleeper: Send + 'static {
    /// Blocks until the bell or the descriptor is readable, or the time is up. It may return early.
    fn sleep(
        &mut self,
        bell: BorrowedFd<'_>,
        descriptor: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) -> io::Result<Readable>;
}

#[derive(Debug)]
pub(super) struct Worker {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    bell: OwnedFd,
    wish: Mutex<Wish>,
}

#[derive(Debug, Default)]
struct Wish {
    readable: bool,
    deadline: Option<Instant>,
    waker: Option<Waker>,
    outcome: Option<io::Result<()>>,
    stop: bool,
}

impl Worker {
    pub fn start(descriptor: OwnedFd, sleeper: impl Sleeper) -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let shared = Arc::new(Shared { bell, wish: Mutex::default() });
        let theirs = shared.clone();
        let thread = thread::Builder::new().name("verbline".into());
        let thread = Some(thread.spawn(move || theirs.serve(descriptor, sleeper))?);
        Ok(Self { shared, thread })
    }

    pub fn poll_wait(
        &self,
        cx: &mut Context<'_>,
        readable: bool,
        deadline: Option<Instant>,
    ) -> Poll<io::Result<()>> {
        let mut wish = self.shared.wish.lock();
        if let Some(outcome) = wish.outcome.take() {
            return Poll::Ready(outcome);
        }
        let sooner = deadline.is_some_and(|new| wish.deadline.is_none_or(|old| new < old));
        let wants_more = sooner || (readable && !wish.readable);
        (wish.readable, wish.deadline, wish.waker) = (readable, deadline, Some(cx.waker().clone()));
        drop(wish);
        if wants_more && !self.is_current_thread() {
            self.shared.ring();
        }
        Poll::Pending
    }

    fn is_current_thread(&self) -> bool {
        self.thread.as_ref().is_some_and(|handle| handle.thread().id() == thread::current().id())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.wish.lock().stop = true;
        self.shared.ring();
        if !self.is_current_thread() {
            // A panic there has been reported already.
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

impl Shared {
    fn ring(&self) {
        // The only failure is a full counter, which is readable already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn serve(&self, descriptor: OwnedFd, mut sleeper: impl Sleeper) {
        let mut wish = self.wish.lock();
        while !wish.stop {
            let watched = wish.readable.then(|| descriptor.as_fd());
            let timeout = wish.deadline.map(|at| at.saturating_duration_since(Instant::now()));
            drop(wish);
            let found = sleeper.sleep(self.bell.as_fd(), watched, timeout);
            if found.as_ref().is_ok_and(|found| found.bell) {
                let _ = rustix::io::read(&self.bell, &mut [0; 8]);
            }
            wish = self.wish.lock();
            let due = wish.deadline.is_some_and(|at| at <= Instant::now());
            if due || found.as_ref().map_or(true, |found| found.descriptor && wish.readable) {
                (wish.readable, wish.deadline) = (false, None);
                wish.stop |= found.is_err();
                wish.outcome = Some(found.map(drop));
                let waker = wish.waker.take();
                drop(wish);
                waker.into_iter().for_each(Waker::wake);
                wish = self.wish.lock();
            }
        }
    }
}

/// Implements `Reactor` for a type whose field `worker` is started with this sleeper.
macro_rules! reactor_on_worker {
    ($type:ty, $sleeper:expr) => {
        impl super::Reactor for $type {
            fn attach(&mut self, descriptor: std::os::fd::OwnedFd) -> io::Result<()> {
                self.worker = Some(Worker::start(descriptor, $sleeper)?);
                Ok(())
            }

            fn poll_wait(
                &mut self,
                cx: &mut std::task::Context<'_>,
                readable: bool,
                deadline: Option<std::time::Instant>,
            ) -> std::task::Poll<io::Result<()>> {
                let wait = |worker: &Worker| worker.poll_wait(cx, readable, deadline);
                self.worker.as_ref().map_or(std::task::Poll::Pending, wait)
            }
        }
    };
}
pub(super) use reactor_on_worker;
