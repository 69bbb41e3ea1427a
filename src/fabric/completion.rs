use super::WorkId;
use crate::{
    Error, ErrorKind,
    address::{Lid, QueuePairNumber},
};

/// The end of a request, laid out as `ibv_wc` so that a card's are polled in place.
///
/// After a failure only `id`, `status`, `vendor_error` and `queue_number` mean anything.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Completion {
    pub id: WorkId,
    pub status: Status,
    /// Read only to tell [`Self::WRITTEN`] from other receives.
    pub opcode: u32,
    pub vendor_error: u32,
    /// Of a receive: the bytes that arrived, with the GRH's 40 for a datagram.
    pub len: u32,
    /// Big-endian; meant only with [`Self::HAS_IMMEDIATE`].
    pub immediate: u32,
    /// The local queue pair. Read only for a shared receive queue's completions.
    pub queue_number: QueuePairNumber,
    pub source_number: QueuePairNumber,
    pub flags: u32,
    pub pkey_index: u16,
    pub source_lid: Lid,
    pub service_level: u8,
    pub path_bits: u8,
}

impl Completion {
    pub const HAS_GRH: u32 = 1;
    pub const HAS_IMMEDIATE: u32 = 2;
    /// The opcode of a receive that a WRITE with immediate used up.
    pub const WRITTEN: u32 = 129;
}

/// An `ibv_wc_status`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const LOCAL_LENGTH: Self = Self(1);
    /// What Soft-RoCE reports for a receive that is too small, and siw for a send that the end of its
    /// connection cuts short.
    pub const LOCAL_OPERATION: Self = Self(2);
    pub const LOCAL_PROTECTION: Self = Self(4);
    pub const FLUSHED: Self = Self(5);
    pub const REMOTE_INVALID_REQUEST: Self = Self(9);
    pub const REMOTE_ACCESS: Self = Self(10);
    pub const REMOTE_OPERATION: Self = Self(11);
    pub const RETRIES_EXCEEDED: Self = Self(12);
    pub const RNR_RETRIES_EXCEEDED: Self = Self(13);
    const FATAL: Self = Self(19);

    /// The failure in words. `receiving` tells which queue it came from.
    #[cold]
    pub fn to_error(self, receiving: bool, vendor_error: u32) -> Error {
        let (kind, cause) = match self {
            Self::LOCAL_LENGTH | Self::LOCAL_OPERATION if receiving => (
                ErrorKind::ReceiveTooSmall,
                "the message is larger than the receive buffers posted for it",
            ),
            Self::LOCAL_LENGTH => (ErrorKind::TooLarge, "the message is too large for the port"),
            Self::LOCAL_PROTECTION => {
                (ErrorKind::ForeignBuffer, "the device cannot reach the memory of a buffer")
            }
            Self::FLUSHED => {
                (ErrorKind::Other, "the device has stopped the queue pair, and gives no cause")
            }
            Self::REMOTE_INVALID_REQUEST | Self::REMOTE_OPERATION => (
                ErrorKind::RemoteOperation,
                "the peer refused the request: its receive buffer is too small, \
                 or it does not serve this operation",
            ),
            Self::REMOTE_ACCESS => (
                ErrorKind::RemoteAccess,
                "the peer refused the access: the key is wrong or revoked, \
                 or the window's bounds or rights forbid it",
            ),
            Self::RETRIES_EXCEEDED => (
                ErrorKind::PeerLost,
                "the peer does not answer: it is gone, not connected to this queue pair, \
                 or out of reach",
            ),
            Self::RNR_RETRIES_EXCEEDED => {
                (ErrorKind::ReceiverNotReady, "the peer has no receive posted")
            }
            Self::FATAL => (ErrorKind::DeviceFailed, "the device reported a fatal error"),
            _ => (ErrorKind::Other, "the device reported an error"),
        };
        let request = if receiving { "a receive" } else { "a request" };
        let codes = format!("completion status {}, vendor code {vendor_error:#x}", self.0);
        Error::new(kind, format!("{request} failed: {cause} ({codes})"))
    }
}

/// Bytes before a datagram's payload in its receive buffer, on every fabric.
///
/// With [`Completion::HAS_GRH`] they hold an IPv6-shaped header (version 6 in the first nibble,
/// the source GID at byte 8) or, on RoCE v2 over IPv4, an IPv4 header at byte 20.
pub(crate) const GRH_LEN: usize = 40;
