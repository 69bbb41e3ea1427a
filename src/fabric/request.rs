use super::{Binding, Route};
use crate::address::{LocalKey, QKey, QueuePairNumber, RemoteAddress, RemoteKey};
use std::ptr::NonNull;

/// A stretch of registered memory, laid out as `ibv_sge`. A posted one is never empty.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Sge {
    /// A pointer whose provenance is exposed.
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) key: LocalKey,
}

impl Sge {
    /// A filler for scratch space.
    pub(crate) const EMPTY: Self = Self { address: 0, len: 0, key: LocalKey::new(0) };

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }
}

/// A `wr_id`. Fabrics hand it back in the completion and do not look inside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct WorkId(pub u64);

impl WorkId {
    /// The request's place in its queue.
    #[inline]
    pub fn place(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// What the ids of one send or receive queue have in common.
    #[cfg(feature = "verbs")]
    pub fn base(self) -> Self {
        Self(self.0 & u64::from(u32::MAX))
    }

    /// The id of the request `count` places further on in the same send queue.
    #[inline]
    pub fn after(self, count: usize) -> Self {
        Self(self.0.wrapping_add((count as u64) << 32))
    }
}

/// One request of a send queue. Its SGEs are the next `segments` of the batch's flat list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SendRequest {
    /// The sum of its SGEs' lengths.
    pub len: u32,
    pub segments: u8,
    pub flags: u8,
    /// In host order. It is 0 without [`Self::IMMEDIATE`].
    pub immediate: u32,
    pub verb: Verb,
}

impl SendRequest {
    // The first four are the values of `ibv_send_flags`.
    /// Starts only when earlier READs and atomics have finished.
    pub const FENCE: u8 = 1;
    /// Completes also on success. A fabric may merge successes: one stands for all before it.
    pub const SIGNALLED: u8 = 2;
    pub const SOLICITED: u8 = 4;
    /// Within the granted inline limit, so the payload may be copied while posting.
    pub const INLINE: u8 = 8;
    pub const IMMEDIATE: u8 = 16;
    /// Its SGEs bear the keys of its queue's own member of the device. All of a chain agree on this.
    pub const MEMBER_KEYS: u8 = 32;
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Verb {
    Send,
    /// No longer than the MTU. The queue pair number is 0xffffff for a multicast group.
    SendTo {
        route: NonNull<Route>,
        number: QueuePairNumber,
        qkey: QKey,
    },
    /// With an immediate it uses up one of the peer's receives, and leaves its buffers untouched.
    Write {
        address: RemoteAddress,
        key: RemoteKey,
    },
    Read {
        address: RemoteAddress,
        key: RemoteKey,
    },
    /// Atomics have one 8-byte SGE, which gets the old value in host order.
    CompareSwap {
        address: RemoteAddress,
        key: RemoteKey,
        expected: u64,
        new: u64,
    },
    FetchAdd {
        address: RemoteAddress,
        key: RemoteKey,
        add: u64,
    },
    /// Binds a window that was made for this queue pair. It has no SGE.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    Bind(NonNull<Binding>),
    /// Closes the window that has this key. It has no SGE.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    Invalidate(RemoteKey),
}

// SAFETY: each pointer stands for a shared reference to something that is `Sync`.
unsafe impl Send for Verb {}

/// A receive into one buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReceiveRequest {
    pub id: WorkId,
    pub sge: Sge,
}

#[cfg(test)]
impl Sge {
    /// Plain memory, which software fabrics reach without a key.
    pub(crate) fn over(bytes: &mut [u8]) -> Self {
        let address = bytes.as_mut_ptr().expose_provenance() as u64;
        Self { address, len: bytes.len() as u32, key: LocalKey::default() }
    }
}
