//! The protocol's formats and decisions, with no I/O and no clock. `docs/wire/connection.md` is
//! their specification.

mod credit;
mod header;
mod hello;
mod liveness;
mod pack;

pub(crate) use credit::{Budget, Window};
pub(crate) use header::{Frame, Header};
pub(crate) use hello::{Hello, Refusal};
pub(crate) use liveness::Liveness;
pub(crate) use pack::{Packer, Unpacker};

use crate::{Error, ErrorKind};

/// The size of every receive buffer of the main queue pair.
pub(crate) const FRAME_SIZE: usize = 8 << 10;
pub(crate) const MAX_MESSAGE_SIZE: usize = 1 << 30;
/// The most credits that one end holds.
pub(crate) const MAX_DEPTH: usize = 1024;
/// The most receives that one end has posted on its lane.
pub(crate) const MAX_PULLS: usize = 32;

/// What a peer did that the protocol forbids. It completes the words "the peer sent …".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

impl From<Violation> for Error {
    #[cold]
    fn from(Violation(what): Violation) -> Self {
        Self::new(ErrorKind::Protocol, format!("closed the connection: the peer sent {what}"))
    }
}
