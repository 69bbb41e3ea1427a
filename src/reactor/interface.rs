//! The trait that a runtime implements.

use super::offload;
use std::{
    io,
    os::fd::OwnedFd,
    task::{Context, Poll},
    time::Instant,
};

/// All that a runtime supplies: a wait for one descriptor or a deadline.
///
/// The waker that it is given is not a task's. Waking it does a bounded turn of the poller on the
/// spot and calls [`poll_wait`](Self::poll_wait) again, so hold no lock that this needs meanwhile.
/// Every method may be called from any thread, one at a time. Methods that later releases add
/// will have defaults.
pub trait Reactor: Send + 'static {
    /// Takes the poller's descriptor, once, before any wait. It is only ever waited on, never read.
    ///
    /// # Errors
    /// An error fails the opening of the device.
    fn attach(&mut self, descriptor: OwnedFd) -> io::Result<()>;

    /// Ready once `deadline` has passed or, if `readable`, the descriptor has become readable.
    /// Each call replaces the wish of the one before. Edge-triggered readiness is enough, and being
    /// ready without cause does no harm.
    ///
    /// # Errors
    /// After an error or a panic it is dropped, and a [`ProgressThread`](super::ProgressThread) takes over.
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        readable: bool,
        deadline: Option<Instant>,
    ) -> Poll<io::Result<()>>;

    /// Runs a call that can block for seconds, such as resolving a name or a RoCE neighbour. By
    /// default it goes to a pool of threads that exist only while there is such work.
    fn offload(&mut self, job: Box<dyn FnOnce() + Send>) {
        offload::spawn(job);
    }

    /// If false, it is never attached or asked to wait, and every pending future spins.
    fn can_wait(&self) -> bool {
        true
    }
}
