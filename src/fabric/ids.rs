//! The names by which a poller and its driver refer to queues and connections.

/// A queue pair, by a small index that the driver picks and may reuse after destroying it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueId(pub usize);

/// A shared receive queue, likewise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SharedQueueId(pub usize);

/// A listener, connection, look-up or membership of the connection manager. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CmId(pub u64);

/// On a composite device, eight bits of each id say which member's driver gave it out.
macro_rules! with_member {
    ($($id:ident($bits:ty) from bit $shift:literal),*) => {$(
        impl $id {
            #[inline]
            pub fn member(self) -> u8 {
                (self.0 >> $shift) as u8
            }

            /// As that driver knows it.
            #[inline]
            pub(super) fn local(self) -> Self {
                Self(self.0 & !(0xff << $shift))
            }

            pub(super) fn on(self, member: u8) -> Self {
                Self(self.0 | <$bits>::from(member) << $shift)
            }
        }
    )*};
}
with_member!(QueueId(usize) from bit 24, SharedQueueId(usize) from bit 24, CmId(u64) from bit 48);
