//! The failures that end a link.

use super::super::ring::Fault;

/// Why a link cannot go on.
pub(in super::super) enum LinkError {
    /// A request has completed with an error.
    RequestFailed,
    /// A receive has, and the peer's send must too.
    Refused,
    Corrupt(Fault),
}

impl From<Fault> for LinkError {
    fn from(fault: Fault) -> Self {
        Self::Corrupt(fault)
    }
}
