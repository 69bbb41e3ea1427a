//! The ways to wait, and loops that own the poller.

use crate::support::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    io,
    os::fd::OwnedFd,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};
use verbline::{
    Device, DeviceBuilder, ErrorKind, Poller, Wait,
    queue::Ud,
    reactor::{self, Reactor},
};

/// Round trips with pauses between them, so that both ends fall asleep.
async fn converse(ends: &Ends) -> Outcome {
    let (near, far) = ends.rings::<Ud>().await?;
    for round in 0..scaled(50) {
        let (question, answer) = (numbered(near.pool(), round).await?, far.recv());
        let ask = async {
            pause(round as u64 % 3).await;
            near.tell(question).await.map_err(verbline::Error::from)
        };
        let (message, _) = futures::try_join!(answer, ask)?;
        far.tell(message.into_buffers()).await?;
        assert_eq!(serial_of(&near.recv().await?), round);
    }
    Ok(())
}

fn converse_under<R: Reactor>(reactor: impl Fn() -> R) -> Outcome {
    for wait in [Wait::Sleep, Wait::default()] {
        let ends = Ends::with(|builder| builder.wait(wait).reactor(reactor()));
        block_on(converse(&ends))?;
        let slept = ends.far.poller().counters().sleeps > 0;
        assert!(slept == reactor().can_wait() || wait != Wait::Sleep);
    }
    Ok(())
}

#[test]
fn a_progress_thread_wakes_sleeping_futures() {
    skippable(|| converse_under(reactor::ProgressThread::new));
}

#[test]
fn an_io_uring_wakes_sleeping_futures() {
    skippable(|| {
        if let Err(error) = io_uring::IoUring::new(2) {
            skip(format_args!("io_uring is not available: {error}"));
        }
        converse_under(reactor::IoUring::new)
    });
}

#[test]
fn futures_with_no_reactor_spin_to_their_end() {
    skippable(|| converse_under(reactor::Spin::new));
}

#[cfg(feature = "tokio")]
#[test]
fn tokios_reactor_wakes_sleeping_futures_and_its_end_strands_none() {
    skippable(|| {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_io().build()?;
        let reactor = || reactor::Tokio::new(runtime.handle().clone());
        converse_under(reactor)?;
        let ends = Ends::with(|builder| builder.wait(Wait::Sleep).reactor(reactor()));
        drop(runtime);
        block_on(converse(&ends))
    });
}

#[test]
fn futures_outlast_a_reactor_that_fails() {
    struct Failing(u32);
    impl Reactor for Failing {
        fn attach(&mut self, _: OwnedFd) -> io::Result<()> {
            Ok(())
        }

        fn poll_wait(
            &mut self,
            _: &mut Context<'_>,
            _: bool,
            _: Option<Instant>,
        ) -> Poll<io::Result<()>> {
            self.0 += 1;
            assert_eq!(self.0, 1, "a failed reactor is not called again");
            Poll::Ready(Err(io::Error::other("out of order")))
        }
    }
    skippable(|| block_on(converse(&Ends::with(|builder| builder.reactor(Failing(0))))));
}

#[test]
fn a_reactor_that_cannot_attach_fails_the_opening() {
    struct Refusing;
    impl Reactor for Refusing {
        fn attach(&mut self, _: OwnedFd) -> io::Result<()> {
            Err(io::Error::from_raw_os_error(libc::EMFILE))
        }

        fn poll_wait(
            &mut self,
            _: &mut Context<'_>,
            _: bool,
            _: Option<Instant>,
        ) -> Poll<io::Result<()>> {
            unreachable!()
        }
    }
    let error = near_builder().reactor(Refusing).open().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfResources, "{error}");
}

struct Woken(AtomicBool);
impl futures::task::ArcWake for Woken {
    fn wake_by_ref(woken: &Arc<Self>) {
        woken.0.store(true, Ordering::Release);
    }
}

/// Polls `future` only when woken, and sleeps whenever `arm` allows it.
fn host<F: Future>(poller: &Poller, future: F) -> F::Output {
    let woken = Arc::new(Woken(AtomicBool::new(true)));
    let waker = futures::task::waker(woken.clone());
    let mut future = pin!(future);
    loop {
        if woken.0.swap(false, Ordering::Acquire) {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
        } else if poller.arm() {
            let left = poller.deadline().map(|at| at.saturating_duration_since(Instant::now()));
            let timeout = Timespec::try_from(left.unwrap_or(PATIENCE)).unwrap();
            let ready = poll(&mut [PollFd::new(poller, PollFlags::IN)], Some(&timeout));
            assert!(ready != Ok(0) || left.is_some(), "the host slept through its wake-up");
        }
        poller.turn(16);
    }
}

fn hosted(builder: DeviceBuilder) -> DeviceBuilder {
    builder.hosted().wait(Wait::Sleep)
}

#[test]
fn a_host_that_arms_never_sleeps_through_a_message() {
    skippable(|| {
        let ends = Ends { near: open_device(), far: hosted(far_builder()).open()? };
        let (near, far) = ends.far.poller().block_on(ends.rings::<Ud>())?;
        let rounds = scaled(2000);
        let asker = thread::spawn(move || {
            run(async {
                let mut random = fastrand::Rng::with_seed(5);
                for round in 0..rounds {
                    // The message comes at a different point of the host's arming each time.
                    (0..random.u32(..400)).for_each(|_| std::hint::spin_loop());
                    near.tell(numbered(near.pool(), round).await?).await?;
                    assert_eq!(serial_of(&near.recv().await?), round);
                }
                Ok(())
            });
        });
        host(ends.far.poller(), async {
            for _ in 0..rounds {
                far.tell(far.recv().await?.into_buffers()).await?;
            }
            Outcome::Ok(())
        })?;
        asker.join().unwrap();
        Ok(())
    });
}

#[test]
fn a_buffer_freed_on_another_thread_wakes_a_sleeping_host() {
    skippable(|| {
        let device = hosted(near_builder()).pool_limit(64 << 10).open()?;
        let everything = device.pool().try_alloc(64 << 10)?;
        let freer = thread::spawn(move || {
            thread::sleep(Duration::from_millis(20));
            drop(everything);
        });
        assert_eq!(host(device.poller(), device.pool().alloc(1))?.capacity(), 1);
        freer.join().unwrap();
        Ok(())
    });
}

#[test]
fn a_turn_keeps_to_its_budget() {
    skippable(|| {
        let ends = Ends { near: open_device(), far: hosted(far_builder()).open()? };
        let poller = ends.far.poller();
        let (near, _far) = poller.block_on(ends.rings::<Ud>())?;
        let _sent = near.tell_each(vec![(); 40]);
        let deadline = Instant::now() + PATIENCE;
        while poller.counters().receives < 40 {
            let before = poller.counters().completions;
            poller.turn(3);
            assert!(poller.counters().completions - before <= 3);
            assert!(Instant::now() < deadline, "the messages never came");
        }
        Ok(())
    });
}

#[test]
fn two_threads_can_block_on_one_poller() {
    skippable(|| {
        let device = hosted(near_builder()).open()?;
        let ends = Ends { near: device.clone(), far: device.clone() };
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| skippable(|| device.poller().block_on(converse(&ends))));
            }
        });
        Ok(())
    });
}

/// Other tests start threads, so the counting is done in a process of its own.
#[test]
fn a_hosted_poller_starts_no_thread() {
    const INSIDE: &str = "VERBLINE_TEST_COUNTS_THREADS";
    if std::env::var_os(INSIDE).is_none() {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            again.args(["--exact", thread::current().name().unwrap()]).env(INSIDE, "1").output();
        let output = output.unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
        return;
    }
    // The kernel's own io_uring workers and the stand-in's card are not the library's threads.
    let threads = || {
        let names = std::fs::read_dir("/proc/self/task").unwrap();
        let names =
            names.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok());
        names.filter(|name| !name.starts_with("iou-") && !name.starts_with("standin")).count()
    };
    let before = threads();
    let device: Device = hosted(near_builder()).open().unwrap();
    let ends = Ends { near: device.clone(), far: device.clone() };
    let outcome = host(device.poller(), async {
        async fn pass<T: Tested>(ends: &Ends) -> Outcome<usize> {
            let (near, far) = ends.rings::<T>().await?;
            near.tell(numbered(near.pool(), 7).await?).await?;
            Ok(serial_of(&far.recv().await?))
        }
        match device.capabilities().unreliable_datagram {
            true => pass::<Ud>(&ends).await,
            false => pass::<verbline::queue::Rc>(&ends).await,
        }
    });
    // A new thread has its parent's name until it has run.
    let settled = (0..3000).any(|_| {
        thread::sleep(std::time::Duration::from_millis(1));
        threads() == before
    });
    assert_eq!((outcome.unwrap(), settled), (7, true));
}

#[test]
fn a_task_that_touches_the_poller_after_parking_comes_to_rest() {
    skippable(|| {
        let ends = Ends::open();
        let (near, far) = block_on(ends.rings::<Ud>())?;
        let woken = Arc::new(Woken(AtomicBool::new(true)));
        let waker = futures::task::waker(woken.clone());
        let mut receive = far.recv();
        let deadline = Instant::now() + PATIENCE / 2;
        while woken.0.swap(false, Ordering::Acquire) {
            assert!(pin!(&mut receive).poll(&mut Context::from_waker(&waker)).is_pending());
            assert!(far.try_recv()?.is_none());
            assert!(Instant::now() < deadline, "the task is woken for ever");
        }
        block_on(near.tell(()))?;
        block_on(eventually("the task is woken", || woken.0.load(Ordering::Acquire)));
        Ok(block_on(receive).map(drop)?)
    });
}

#[test]
fn a_future_that_parks_beside_an_abandoned_one_has_the_reactor_watch_the_device() {
    /// Never fires, so no timer makes up for a descriptor that it was not asked to watch.
    struct Idle(Arc<AtomicBool>);
    impl Reactor for Idle {
        fn attach(&mut self, _: OwnedFd) -> io::Result<()> {
            Ok(())
        }

        fn poll_wait(
            &mut self,
            _: &mut Context<'_>,
            readable: bool,
            _: Option<Instant>,
        ) -> Poll<io::Result<()>> {
            self.0.store(readable, Ordering::Release);
            Poll::Pending
        }
    }

    skippable(|| {
        needs(Feature::Datagrams);
        let watches = Arc::new(AtomicBool::new(false));
        let wait = Wait::SpinThenSleep(Duration::from_millis(20));
        let device = near_builder().wait(wait).reactor(Idle(watches.clone())).open()?;
        let pair = device.queue_pair::<Ud>().receive_ring(8).build()?;
        let (mut abandoned, mut receive) = (pair.recv(), pair.recv());
        // It is left while it spins, so it never gets to arm the poller.
        assert!(poll_once(&mut abandoned).is_pending());
        let deadline = Instant::now() + PATIENCE;
        loop {
            let flag = WakeFlag::new();
            assert!(flag.poll(&mut receive).is_pending());
            if !flag.is_raised() {
                break;
            }
            assert!(Instant::now() < deadline, "it never parks");
        }
        assert!(watches.load(Ordering::Acquire));
        Ok(())
    });
}

#[test]
fn a_host_whose_future_keeps_its_thread_does_not_strand_another_host() {
    skippable(|| {
        let ends = Ends { near: open_device(), far: hosted(far_builder()).open()? };
        let (poller, rounds) = (ends.far.poller(), scaled(300));
        let (near, far) = poller.block_on(ends.rings::<Ud>())?;
        let (heard, has_heard) = std::sync::mpsc::channel();
        // Detached, so that a host that sleeps for ever fails the test and does not hang it.
        let reader = thread::spawn(move || {
            far.device().poller().block_on(async {
                for _ in 0..rounds {
                    heard.send(serial_of(&far.recv().await.unwrap())).unwrap();
                }
            });
        });
        poller.block_on(async {
            for round in 0..rounds {
                // So many yields make this host turn the poller.
                for _ in 0..300 {
                    smol::future::yield_now().await;
                }
                block_on(near.tell(block_on(numbered(near.pool(), round))?))?;
                assert_eq!(has_heard.recv_timeout(PATIENCE)?, round);
            }
            Outcome::Ok(())
        })?;
        reader.join().unwrap();
        Ok(())
    });
}
