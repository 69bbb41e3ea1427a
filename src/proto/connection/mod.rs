//! The connection protocol. `docs/wire/connection.md` is its specification.

mod announced;
mod credit;
mod fetch;
mod header;
mod hello;
mod limits;
mod liveness;
mod pacing;
mod receiver;
mod resume;
mod sender;
mod supply;
mod unconfirmed;
mod unpack;

pub(crate) use credit::Budget;
pub(crate) use fetch::Fetch;
pub(crate) use header::{Frame, Header};
pub(crate) use hello::{Candidate, Fabrics, Hello, Join, Refusal, Secret};
pub(crate) use limits::{FRAME_SIZE, MAX_DEPTH, MAX_FETCHES, MAX_MESSAGE_SIZE, Violation};
pub(crate) use liveness::Liveness;
pub(crate) use pacing::Pacing;
pub(crate) use receiver::{Next, Receiver};
pub(crate) use resume::{Resume, Step};
pub(crate) use sender::{Medium, Sender, Shape};
pub(crate) use supply::{Level, Supply};
#[cfg(any(test, fuzzing))]
pub(crate) use {credit::Window, unpack::Unpacker};
