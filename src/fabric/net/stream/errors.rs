//! The errors with which a link or a channel ends.

use super::frame::Violation;
use crate::{Error, ErrorKind};
use rustix::io::Errno;

pub(super) fn lost(cause: Option<Errno>) -> Error {
    let why = cause.map_or("its process has ended".into(), |cause| cause.to_string());
    Error::new(ErrorKind::PeerLost, format!("the connection to the peer is lost: {why}"))
}

pub(super) fn violated(Violation(what): Violation) -> Error {
    crate::log::warn!(what, "closing a connection whose peer breaks the protocol");
    Error::new(ErrorKind::Protocol, format!("the connection is closed: the peer sent {what}"))
}
