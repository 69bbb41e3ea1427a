//! Running the tasks of one session side by side.

use anyhow::Result;
use futures_util::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};

pub type Task<'a> = LocalBoxFuture<'a, Result<()>>;

/// Runs tasks to their ends or, to `cut` the session off, until the first has ended. Each has a waker
/// of its own, so that a lost wake-up is not made good by another's.
pub async fn run_tasks(tasks: impl IntoIterator<Item = Task<'_>>, cut: bool) -> Result<()> {
    let mut tasks: FuturesUnordered<_> = tasks.into_iter().collect();
    while tasks.next().await.transpose()?.is_some() && !cut {}
    Ok(())
}
