//! The protocol's fixed limits, and the error of a peer that breaks a rule.

use crate::{Error, ErrorKind};

/// The size of every receive buffer of the main queue pair.
pub(crate) const FRAME_SIZE: usize = 8 << 10;
pub(crate) const MAX_MESSAGE_SIZE: usize = 1 << 30;
/// The most credits that one end holds.
pub(crate) const MAX_DEPTH: usize = 1024;
/// The most receives that one end has posted on its bulk queue pair.
pub(crate) const MAX_FETCHES: usize = 32;

/// The credits that a message in one frame uses. Only on TCP is that ever more than one.
#[inline]
pub(crate) fn credits_for(len: usize) -> usize {
    1 + len.saturating_sub(1) / FRAME_SIZE
}

/// What a peer did that the protocol forbids. It completes the words "the peer sent …".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

impl From<Violation> for Error {
    #[cold]
    fn from(Violation(what): Violation) -> Self {
        Self::new(ErrorKind::Protocol, format!("closed the connection: the peer sent {what}"))
    }
}
