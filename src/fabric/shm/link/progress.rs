//! The position within a request that takes several steps.

use crate::fabric::soft::Cursor;

/// How far the oldest request of the backlog has got.
#[derive(Default)]
pub(super) struct Progress {
    pub begun: bool,
    pub bytes: usize,
    pub cursor: Cursor,
}
