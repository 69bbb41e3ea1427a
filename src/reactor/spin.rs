use super::Reactor;
use std::{
    io,
    os::fd::OwnedFd,
    task::{Context, Poll},
    time::Instant,
};

/// No reactor: every pending future keeps waking itself, whatever the [`Wait`](crate::Wait) policy.
///
/// Nothing happens while no future is polled. [`Poller::run`](crate::Poller::run) covers such gaps.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Spin;

impl Spin {
    /// The reactor.
    pub fn new() -> Self {
        Self
    }
}

impl Reactor for Spin {
    fn attach(&mut self, _: OwnedFd) -> io::Result<()> {
        Ok(())
    }

    fn poll_wait(
        &mut self,
        _: &mut Context<'_>,
        _: bool,
        _: Option<Instant>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(Err(io::ErrorKind::Unsupported.into()))
    }

    fn can_wait(&self) -> bool {
        false
    }
}
