use super::Reactor;
use async_io::{Async, Timer};
use std::{
    io,
    os::fd::OwnedFd,
    pin::Pin,
    task::{Context, Poll},
    time::Instant,
};

/// The default: async-io's reactor, whose one thread for the whole process serves any executor.
#[derive(Debug, Default)]
pub struct AsyncIo {
    descriptor: Option<Async<OwnedFd>>,
    timer: Option<(Instant, Timer)>,
}

impl AsyncIo {
    /// The reactor.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Reactor for AsyncIo {
    fn attach(&mut self, descriptor: OwnedFd) -> io::Result<()> {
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
