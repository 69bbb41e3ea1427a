//! The benchmarks. Each module sets up its lanes (queue pairs or connections), and gives
//! [`Session::measure`] a workload for each size.

mod atomic;
mod batches;
mod call;
mod connection;
mod lanes;
mod memory;
mod messages;
mod pipeline;
mod queue_pairs;
mod read;
mod send;
mod slots;
mod tagged;
mod transfer;
mod wiring;
mod write;

use crate::{
    cli::{Operation, TransportName},
    session::Session,
};
use anyhow::Result;
use lanes::largest;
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
        (Operation::Call, _) => call::run(session, largest(sizes)).await,
        (Operation::Tagged, _) => tagged::run(session, largest(sizes)).await,
        (Operation::Transfer, _) => transfer::run(session, largest(sizes)).await,
    }
}
