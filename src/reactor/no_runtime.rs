//! What stands for `runtime.rs` without the feature `tokio`: there never is one.

use futures_core::future::BoxFuture;
use std::{
    os::fd::OwnedFd,
    task::{Context, Poll},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub runtime: u64,
    pub is_worker: bool,
}

pub(crate) fn place() -> Option<Place> {
    None
}

pub(crate) fn workers() -> usize {
    1
}

#[inline]
pub(crate) fn is_task(_: &Context<'_>) -> bool {
    false
}

pub(crate) fn yield_now(cx: &mut Context<'_>) {
    cx.waker().wake_by_ref();
}

pub(crate) fn spawn(_: OwnedFd, _: impl FnMut(&mut Context<'_>, bool) -> Poll<()>) {}

pub(crate) fn spread(work: BoxFuture<'static, ()>) -> BoxFuture<'static, ()> {
    work
}
