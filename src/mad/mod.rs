//! Management datagrams (MADs), from an ordinary UD queue pair.
//!
//! A [`MadAgent`] sends requests to a port's general services (QP1) or to the subnet administrator,
//! matches the responses, and hands out what comes unasked. It starts no task.
//!
//! ```no_run
//! # futures::executor::block_on(async {
//! use verbline::{Device, mad::*};
//! let agent = Device::open_default()?.mad_agent().build()?;
//! let administrator = agent.subnet_administrator().await?;
//! agent.subscribe(&administrator, InformInfo::generic(TrapNumber::GID_IN_SERVICE)).await?;
//! loop {
//!     let report = agent.recv().await?;
//!     if let Some(notice) = Notice::from_mad(&report) {
//!         println!("{notice:?}");
//!         agent.respond(&report, Status::SUCCESS, &report.data).await?;
//!     }
//! }
//! # Ok::<(), verbline::Error>(()) }).unwrap();
//! ```
//!
//! Each MAD stands alone: answers of several (RMPP) are not put together, and a redirection is
//! returned rather than followed. Subnet management (QP0) is out of an ordinary queue pair's reach.

mod agent;
mod builder;
mod exchange;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod notices;
mod numbers;
mod packet;

pub use agent::{MadAgent, Messages};
pub use builder::MadAgentBuilder;
pub use exchange::{MadCounters, Received};
pub use notices::{InformInfo, Notice};
pub use numbers::{AttributeId, Class, Method, Status, TransactionId, TrapNumber};
pub use packet::{Header, Mad};
