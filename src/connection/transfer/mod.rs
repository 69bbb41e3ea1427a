//! A connection's leases and transfers, under the poller's lock.
//!
//! A transfer is a [job] that is cut into slices. A [rail] carries a slice with one-sided
//! requests through the memory windows of a [lease](leases). Where there is no rail, the slice is
//! [copied](copies) through the connection's own frames, and the [lender] checks it.

mod copies;
mod engine;
mod job;
mod jobs;
mod leases;
mod lender;
mod payload;
mod rail;
mod rails;
mod route;
mod striping;

pub(super) use engine::{MessageEvent, Transfers};
pub(super) use job::{JobId, Order, Outcome};
pub(super) use payload::{Outgoing, Way};
pub(super) use rail::Direction;
pub(super) use rails::RailTerms;
