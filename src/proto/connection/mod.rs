//! The connection protocol. `docs/wire/connection.md` is its specification.

mod credit;
mod fetch;
mod header;
mod hello;
mod limits;
mod liveness;
mod receiver;
mod sender;
mod supply;
mod unpack;

pub(crate) use credit::Budget;
pub(crate) use fetch::Fetch;
pub(crate) use header::{Frame, Header};
pub(crate) use hello::{Hello, Refusal};
pub(crate) use limits::{FRAME_SIZE, MAX_DEPTH, MAX_FETCHES, MAX_MESSAGE_SIZE, Violation};
pub(crate) use liveness::Liveness;
pub(crate) use receiver::{Next, Receiver};
pub(crate) use sender::{Sender, Shape};
pub(crate) use supply::{Level, Supply};
#[cfg(any(test, fuzzing))]
pub(crate) use {credit::Window, unpack::Unpacker};
