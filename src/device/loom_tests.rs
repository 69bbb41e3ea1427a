//! The pool's lock and the wake-up protocol under loom, on a real device.

use super::Device;
use crate::{
    Wait,
    reactor::Reactor,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};
use futures::{FutureExt, task::ArcWake};
use loom::thread;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

/// The pool's whole limit, so that it has one buffer.
const ALL: usize = 64 << 10;

/// Runs `body` in every order that has at most so many `preemptions`.
fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let body = Arc::new(body);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let body = body.clone();
        spawn(move || body()).join().unwrap();
    });
}

/// loom's own stacks are too small for a device.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

fn builder() -> super::DeviceBuilder {
    Device::builder().name("shm").pool_limit(ALL).wait(Wait::Sleep)
}

fn is_readable(descriptor: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

#[derive(Default)]
struct Woken(AtomicBool);

impl ArcWake for Woken {
    fn wake_by_ref(woken: &Arc<Self>) {
        woken.0.swap(true, Ordering::Release);
    }
}

/// Polls `future` for as long as it is woken, and says whether it finished.
fn finishes(future: &mut (impl Future + Unpin), woken: &Arc<Woken>) -> bool {
    let waker = futures::task::waker(woken.clone());
    while woken.0.swap(false, Ordering::Acquire) {
        if future.poll_unpin(&mut Context::from_waker(&waker)).is_ready() {
            return true;
        }
    }
    false
}

fn fresh() -> Arc<Woken> {
    Arc::new(Woken(AtomicBool::new(true)))
}

#[test]
fn a_slot_returns_once_however_its_parts_and_its_pool_are_dropped() {
    model(3, || {
        let device = builder().hosted().open().unwrap();
        let fabric = Arc::downgrade(device.seam());
        let mut front = device.pool().try_alloc(ALL).unwrap();
        let back = front.split_off(100);
        let threads = [front, back].map(|part| spawn(move || drop(part)));
        drop(device);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(fabric.strong_count(), 0, "the pool's memory was not freed");
    });
}

#[test]
fn two_threads_never_get_the_same_slot() {
    model(3, || {
        let device = builder().hosted().open().unwrap();
        drop(device.pool().try_alloc(ALL));
        let pool = device.pool().clone();
        let other = spawn(move || pool.try_alloc(ALL).ok());
        let mine = device.pool().try_alloc(ALL).ok();
        assert!(mine.is_some() != other.join().unwrap().is_some());
    });
}

#[test]
fn a_host_that_armed_hears_of_a_buffer_freed_at_any_moment() {
    model(1, || {
        let device = builder().hosted().open().unwrap();
        let (poller, only) = (device.poller(), device.pool().try_alloc(ALL).unwrap());
        let freer = spawn(move || drop(only));
        let (mut waiting, woken) = (device.pool().alloc(ALL), fresh());
        let finished = finishes(&mut waiting, &woken);
        let asleep = !finished && poller.arm();
        freer.join().unwrap();
        assert!(!asleep || is_readable(poller), "the host would sleep for ever");
        poller.turn(1);
        assert!(finished || finishes(&mut waiting, &woken));
    });
}

/// A reactor that the test runs by hand. It has no clock: each deadline is one wake-up that is owed.
#[derive(Clone, Default)]
struct ByHand(Arc<Mutex<Wish>>);

#[derive(Default)]
struct Wish {
    descriptor: Option<OwnedFd>,
    readable: bool,
    timed: bool,
    fired: bool,
    waker: Option<Waker>,
}

impl Reactor for ByHand {
    fn attach(&mut self, descriptor: OwnedFd) -> io::Result<()> {
        self.0.lock().descriptor = Some(descriptor);
        Ok(())
    }

    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        readable: bool,
        deadline: Option<Instant>,
    ) -> Poll<io::Result<()>> {
        let mut wish = self.0.lock();
        if std::mem::take(&mut wish.fired) {
            return Poll::Ready(Ok(()));
        }
        // An armed poller must not need its timer.
        (wish.readable, wish.timed) = (readable, deadline.is_some() && !readable);
        wish.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl ByHand {
    fn fire_if_due(&self, timers_too: bool) {
        let mut wish = self.0.lock();
        let readable = wish.readable && is_readable(wish.descriptor.as_ref().unwrap());
        let due = readable || (wish.timed && timers_too);
        let waker = wish.waker.take_if(|_| due);
        wish.fired |= waker.is_some();
        drop(wish);
        waker.into_iter().for_each(Waker::wake);
    }
}

#[test]
fn a_future_is_woken_although_another_was_abandoned_and_the_reactor_races_it() {
    model(1, || {
        let reactor = ByHand::default();
        let device = builder().reactor(reactor.clone()).open().unwrap();
        let only = device.pool().try_alloc(ALL).unwrap();
        let mut abandoned = Box::pin(device.poller().run());
        assert!(!finishes(&mut abandoned, &fresh()));

        let theirs = reactor.clone();
        let other = spawn(move || {
            drop(only);
            theirs.fire_if_due(false);
        });
        let (mut waiting, woken) = (device.pool().alloc(ALL), fresh());
        let finished = finishes(&mut waiting, &woken);
        other.join().unwrap();
        let finished = finished
            || (0..3).any(|_| {
                reactor.fire_if_due(true);
                finishes(&mut waiting, &woken)
            });
        assert!(finished, "the wake-up was lost");
    });
}
