use super::Reactor;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use std::{
    future::poll_fn,
    io,
    os::fd::OwnedFd,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::Handle,
    task::unconstrained,
};

/// tokio's own reactor, so that no other thread is started. Needs the feature `tokio`.
///
/// It stands in for futures only while the runtime runs: on a single-threaded one, not while a task
/// computes.
///
/// ```
/// use verbline::{Device, reactor};
/// let runtime = tokio::runtime::Runtime::new()?;
/// let device = Device::builder().reactor(reactor::Tokio::new(runtime.handle().clone())).open()?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Tokio {
    runtime: Handle,
    sources: Option<Sources>,
}

#[derive(Debug)]
struct Sources {
    descriptor: AsyncFd<OwnedFd>,
    /// tokio's own timers count in milliseconds, and panic once the runtime is shut down.
    timer: AsyncFd<OwnedFd>,
    deadline: Option<Instant>,
}

impl Tokio {
    /// Waits on `runtime`, which must have I/O enabled. Inside one, pass `Handle::current()`.
    pub fn new(runtime: Handle) -> Self {
        Self { runtime, sources: None }
    }

    #[allow(deprecated, reason = "it is sound for an `OwnedFd`, and older tokio has no successor")]
    fn register(&self, descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
        let _entered = self.runtime.enter();
        // tokio has no other way to tell that its I/O driver is off.
        catch_unwind(AssertUnwindSafe(|| AsyncFd::with_interest(descriptor, Interest::READABLE)))
            .unwrap_or_else(|_| Err(io::Error::other("the tokio runtime needs `enable_io`")))
    }
}

impl Reactor for Tokio {
    fn attach(&mut self, descriptor: OwnedFd) -> io::Result<()> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = self.register(timerfd_create(TimerfdClockId::Monotonic, flags)?)?;
        self.sources =
            Some(Sources { descriptor: self.register(descriptor)?, timer, deadline: None });
        Ok(())
    }

    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        readable: bool,
        deadline: Option<Instant>,
    ) -> Poll<io::Result<()>> {
        let Some(sources) = &mut self.sources else { return Poll::Pending };
        if std::mem::replace(&mut sources.deadline, deadline) != deadline {
            // A time of zero turns the timer off.
            let left = deadline.map_or(Duration::ZERO, |at| {
                at.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1))
            });
            let it_value = Timespec::try_from(left).map_err(io::Error::other)?;
            let setting = Itimerspec { it_value, it_interval: Timespec::default() };
            timerfd_settime(&sources.timer, TimerfdTimerFlags::empty(), &setting)?;
        }
        if poll_edge(&sources.timer, cx)?.is_ready() {
            sources.deadline = None;
            let _ = rustix::io::read(&sources.timer, &mut [0; 8]);
            return Poll::Ready(Ok(()));
        }
        if readable { poll_edge(&sources.descriptor, cx) } else { Poll::Pending }
    }

    fn offload(&mut self, job: Box<dyn FnOnce() + Send>) {
        // A runtime that is shut down drops the job, which runs it.
        self.runtime.spawn_blocking(job);
    }
}

/// The budget of whichever task happens to be running is not this wait's.
fn poll_edge(source: &AsyncFd<OwnedFd>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    let ready = poll_fn(|cx| source.poll_read_ready(cx).map_ok(|mut ready| ready.clear_ready()));
    pin!(unconstrained(ready)).poll(cx)
}
