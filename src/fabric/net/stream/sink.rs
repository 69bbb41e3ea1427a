//! The destination of an incoming payload.

use super::super::windows::WindowGuard;
use crate::fabric::{Sge, soft::Cursor};

/// Where a payload's next bytes go.
pub(super) enum Sink<'a> {
    Memory {
        sges: &'a [Sge],
        cursor: &'a mut Cursor,
        /// Set if the memory is a window's.
        guard: Option<WindowGuard>,
    },
    Stash(&'a mut Vec<u8>),
    Nowhere,
    /// A window that has been closed since the WRITE began.
    Revoked,
}
