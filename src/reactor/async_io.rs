use super::{ProgressThread, Reactor};
use crate::sync::Process;
use async_io::{Async, Timer};
use std::{
    io,
    os::fd::OwnedFd,
    pin::Pin,
    sync::OnceLock,
    task::{Context, Poll},
    time::Instant,
};

/// async-io's reactor, whose one thread for the whole process serves any executor. It is the default,
/// except while a tokio runtime does the waiting.
///
/// That thread does not survive a fork, so in a child this is a [`ProgressThread`].
#[derive(Debug, Default)]
pub struct AsyncIo {
    descriptor: Option<Async<OwnedFd>>,
    timer: Option<(Instant, Timer)>,
    after_fork: Option<ProgressThread>,
}

impl AsyncIo {
    /// The reactor.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Reactor for AsyncIo {
    fn attach(&mut self, descriptor: OwnedFd) -> io::Result<()> {
        // A child also shares async-io's epoll set, and would wake its parent's tasks through it.
        static FIRST_USER: OnceLock<Process> = OnceLock::new();
        if !FIRST_USER.get_or_init(Process::current).is_current() {
            return self.after_fork.insert(ProgressThread::new()).attach(descriptor);
        }
        // async-io panics if its first use finds no room for its three descriptors.
        drop([descriptor.try_clone()?, descriptor.try_clone()?, descriptor.try_clone()?]);
        self.descriptor = Some(Async::new_nonblocking(descriptor)?);
        Ok(())
    }

    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        readable: bool,
        deadline: Option<Instant>,
    ) -> Poll<io::Result<()>> {
        if let Some(thread) = &mut self.after_fork {
            return thread.poll_wait(cx, readable, deadline);
        }
        if self.timer.as_ref().map(|(at, _)| *at) != deadline {
            self.timer = deadline.map(|at| (at, Timer::at(at)));
        }
        if self.timer.take_if(|(_, timer)| Pin::new(timer).poll(cx).is_ready()).is_some() {
            return Poll::Ready(Ok(()));
        }
        match &self.descriptor {
            Some(descriptor) if readable => descriptor.poll_readable(cx),
            _ => Poll::Pending,
        }
    }
}
