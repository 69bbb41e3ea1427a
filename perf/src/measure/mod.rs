//! Running one size of a benchmark, and making figures of it.
//!
//! Between two verbline ends, a size runs in legs: both agree on a count, move that many messages,
//! and trade their tallies. The warm-up is a leg, `-D` adds legs until the time is up, and short
//! legs are the credits with which `--verify` keeps an unreliable transport from losing anything.

mod gauges;
mod huge_pages;
mod leg;
mod meter;
mod outcome;
mod pacer;
mod sequence;
mod supervisor;
mod ticker;

pub use gauges::Gauges;
pub use leg::{Leg, Workload};
pub use meter::Meter;
pub use outcome::{Bandwidth, Extras, Latency, Outcome};
pub use ticker::Ticker;
