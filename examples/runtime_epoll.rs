//! A bare epoll loop with a small executor of its own. The process has one thread.

mod support;

use rustix::event::{Timespec, epoll};
use std::{
    error::Error,
    mem::MaybeUninit,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::Instant,
};
use verbline::{Device, Wait};

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

struct Task<T> {
    future: Pin<Box<dyn Future<Output = T>>>,
    woken: Arc<Woken>,
}

impl<T> Task<T> {
    fn new(future: impl Future<Output = T> + 'static) -> Self {
        Self { future: Box::pin(future), woken: Arc::new(Woken(AtomicBool::new(true))) }
    }

    fn is_woken(&self) -> bool {
        self.woken.0.load(Ordering::Acquire)
    }

    fn poll_if_woken(&mut self) -> Poll<T> {
        if !self.woken.0.swap(false, Ordering::Acquire) {
            return Poll::Pending;
        }
        self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.woken.clone())))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::builder().hosted().wait(Wait::Sleep).open()?;
    let poller = device.poller();
    let (client, server) = poller.block_on(support::connected_pair(&device))?;

    // Your sockets and timers go into the same set.
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(&set, poller, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;

    let mut tasks = vec![Task::new(support::echo(server)), Task::new(support::ping(client))];
    let mut finished = Vec::new();
    while !tasks.is_empty() {
        // Sleep only if `arm` says that the descriptor will tell of whatever comes next.
        if !tasks.iter().any(Task::is_woken) && poller.arm() {
            let left = poller.deadline().map(|at| at.saturating_duration_since(Instant::now()));
            let timeout = left.map(Timespec::try_from).transpose()?;
            let mut events = [MaybeUninit::uninit(); 8];
            rustix::io::retry_on_intr(|| {
                epoll::wait(&set, &mut events, timeout.as_ref()).map(drop)
            })?;
        }
        poller.turn(256);
        tasks.retain_mut(|task| task.poll_if_woken().map(|end| finished.push(end)).is_pending());
    }
    finished.into_iter().try_for_each(|end| end.map(drop))?;

    println!("{} round trips on {} in an epoll loop", support::ROUNDS, device.name());
    Ok(())
}
