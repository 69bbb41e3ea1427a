//! The parts of a driver that a link borrows while it sends.

use super::super::{exports::Exports, peer::Peer};
use crate::fabric::soft::Outbox;

/// What a link needs of its driver in order to send.
pub(in super::super) struct SendContext<'a> {
    pub peer: &'a Peer,
    pub exports: &'a Exports,
    pub outbox: &'a mut Outbox,
}
