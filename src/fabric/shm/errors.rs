//! The error for a peer that writes nonsense into shared memory or a socket.

use super::ring;
use crate::{Error, ErrorKind};

pub(super) fn broken_protocol(fault: ring::Fault) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the shm protocol: {fault}"))
}
