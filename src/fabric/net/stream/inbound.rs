//! How far a link has got with reading its current frame.

use super::frame::HeaderReader;
use crate::address::QueuePairNumber;

pub(super) struct Inbound {
    pub headers: HeaderReader,
    /// The rest of the current frame's payload.
    pub left: usize,
    pub recipient: Option<Recipient>,
    /// The last payload was large.
    pub bulk: bool,
}

/// The channel that takes a payload, if it is still there when the bytes come.
#[derive(Clone, Copy)]
pub(super) struct Recipient {
    pub key: usize,
    pub number: QueuePairNumber,
    /// For its requester and not its responder.
    pub answer: bool,
}

impl Inbound {
    pub fn new() -> Self {
        Self { headers: HeaderReader::new(), left: 0, recipient: None, bulk: false }
    }

    pub fn is_between_frames(&self) -> bool {
        self.left == 0 && self.headers.is_between_frames()
    }
}
