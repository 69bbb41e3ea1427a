//! The tokio runtime that a future is polled in, which the default way of waiting uses unasked.

use futures_core::future::BoxFuture;
use std::{
    future::poll_fn,
    os::fd::OwnedFd,
    pin::pin,
    sync::OnceLock,
    task::{Context, Poll, RawWakerVTable},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::{Handle, Id, RuntimeFlavor},
};

/// That of the wakers of tokio's tasks, once one of ours has run.
static TASK_WAKER: OnceLock<&'static RawWakerVTable> = OnceLock::new();

/// Where the calling thread is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub runtime: Id,
    /// A task that it wakes runs on the same thread, at no cost.
    pub is_worker: bool,
}

pub(crate) fn place() -> Option<Place> {
    let runtime = Handle::try_current().ok()?;
    let is_single = runtime.runtime_flavor() == RuntimeFlavor::CurrentThread;
    Some(Place { runtime: runtime.id(), is_worker: is_single || tokio::task::try_id().is_some() })
}

pub(crate) fn workers() -> usize {
    Handle::try_current().map_or(1, |runtime| runtime.metrics().num_workers())
}

/// Whether `cx` wakes a task of tokio's directly.
#[inline]
pub(crate) fn is_task(cx: &Context<'_>) -> bool {
    TASK_WAKER.get().is_some_and(|&known| std::ptr::eq(known, cx.waker().vtable()))
}

/// Has the caller polled again after others. A task of tokio's that woke itself would wake another
/// worker too, and move to it.
#[inline]
pub(crate) fn yield_now(cx: &mut Context<'_>) {
    if is_task(cx) {
        let _ = pin!(tokio::task::yield_now()).poll(cx);
    } else {
        cx.waker().wake_by_ref();
    }
}

/// Spawns a task that calls `step` whenever it is woken or `descriptor` has become readable, and tells
/// it the latter. It ends when `step` is ready, or with its runtime.
#[allow(deprecated, reason = "it is sound for an `OwnedFd`, and older tokio has no successor")]
pub(crate) fn spawn(
    descriptor: OwnedFd,
    mut step: impl FnMut(&mut Context<'_>, bool) -> Poll<()> + Send + 'static,
) {
    tokio::spawn(async move {
        // Without `enable_io` this panics, as tokio has no other way to tell, and the task ends.
        let Ok(descriptor) = AsyncFd::with_interest(descriptor, Interest::READABLE) else { return };
        poll_fn(|cx| {
            TASK_WAKER.get_or_init(|| cx.waker().vtable());
            let mut is_readable = false;
            while let Poll::Ready(ready) = descriptor.poll_read_ready(cx) {
                let Ok(mut ready) = ready else { return Poll::Ready(()) };
                ready.clear_ready();
                is_readable = true;
            }
            step(cx, is_readable)
        })
        .await;
    });
}

/// Gives `work` a task of its own inside a runtime, and a future that waits for that and aborts it when
/// it is dropped. Elsewhere it gives `work` back.
pub(crate) fn spread(work: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
    struct Abort(tokio::task::JoinHandle<()>);
    impl Drop for Abort {
        fn drop(&mut self) {
            self.0.abort();
        }
    }

    let Ok(runtime) = Handle::try_current() else { return work };
    let task = Abort(runtime.spawn(work));
    Box::pin(async move { _ = (&mut { task }.0).await })
}
