//! Helpers for benchmarks that run on several queue pairs or connections.

use anyhow::Result;
use futures_util::future::try_join_all;

/// Runs `work` on all lanes at once, each with its index.
pub async fn on_each<'a, L, F: Future<Output = Result<()>>>(
    lanes: &'a [L],
    work: impl Fn(usize, &'a L) -> F,
) -> Result<()> {
    match lanes {
        [only] => work(0, only).await,
        _ => try_join_all((0..).zip(lanes).map(|(index, lane)| work(index, lane))).await.map(drop),
    }
}

pub fn largest(sizes: &[usize]) -> usize {
    sizes.iter().copied().max().unwrap_or(0)
}
