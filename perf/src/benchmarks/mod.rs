//! The benchmarks. Each module sets up its lanes (queue pairs or connections), and gives
//! [`Session::measure`] a workload for each size.

mod atomic;
mod batches;
mod connection;
mod messages;
mod pipeline;
mod queue_pairs;
mod read;
mod send;
mod slots;
mod tagged;
mod write;

use crate::{
    cli::{Operation, TransportName},
    session::Session,
};
use anyhow::Result;
use futures_util::future::try_join_all;
use verbline::queue::{Rc, Uc, Ud};

/// Runs each of `sizes` on one set of lanes. Only a stock peer makes that more than one size.
pub async fn run(session: &mut Session<'_>, sizes: &[usize]) -> Result<()> {
    match (session.settings.test.operation, session.settings.flags.connection) {
        (Operation::Send, TransportName::Rc) => send::run::<Rc>(session, sizes).await,
        (Operation::Send, TransportName::Uc) => send::run::<Uc>(session, sizes).await,
        (Operation::Send, TransportName::Ud) => send::run::<Ud>(session, sizes).await,
        (Operation::Write, TransportName::Uc) => write::run::<Uc>(session, sizes).await,
        (Operation::Write, _) => write::run::<Rc>(session, sizes).await,
        (Operation::Read, _) => read::run(session, sizes).await,
        (Operation::Atomic, _) => atomic::run(session).await,
        (Operation::Connection, _) => connection::run(session, largest(sizes)).await,
        (Operation::Tagged, _) => tagged::run(session, largest(sizes)).await,
    }
}

/// Runs `work` on all lanes at once, each with its index.
async fn on_each<'a, L, F: Future<Output = Result<()>>>(
    lanes: &'a [L],
    work: impl Fn(usize, &'a L) -> F,
) -> Result<()> {
    match lanes {
        [only] => work(0, only).await,
        _ => try_join_all((0..).zip(lanes).map(|(index, lane)| work(index, lane))).await.map(drop),
    }
}

fn largest(sizes: &[usize]) -> usize {
    sizes.iter().copied().max().unwrap_or(0)
}
