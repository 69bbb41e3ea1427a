//! Registered memory, and memory that is open to peers.

use super::spec::Access;
use crate::{
    Result,
    address::{LocalKey, RemoteAddress, RemoteKey},
};
use std::ptr::NonNull;

/// Registered memory. Dropping it deregisters, then unmaps what the fabric mapped.
pub(crate) trait Region: Send + Sync {
    fn start(&self) -> NonNull<u8>;

    fn key(&self) -> LocalKey;

    /// Its `ibv_mr`, if memory windows can be bound to it.
    fn handle(&self) -> Option<Handle> {
        None
    }

    fn registered(&self) -> Registered {
        Registered { key: self.key(), handle: self.handle() }
    }
}

/// The address of one of a card's objects, with its provenance exposed.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
pub(crate) struct Handle(pub(in crate::fabric) usize);

/// How one member of a device knows a region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registered {
    pub key: LocalKey,
    pub handle: Option<Handle>,
}

/// A memory window of type 2. Its key opens a range of a region to the peer of one queue pair.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
pub(crate) struct MemoryWindow {
    pub handle: Handle,
    /// The last that it was bound with, or the one that it was made with.
    pub key: RemoteKey,
}

impl MemoryWindow {
    /// The longest that every card binds.
    pub const MAX_LEN: u64 = 1 << 31;

    /// The key of its next binding. The program chooses the last byte.
    pub fn next_key(self) -> RemoteKey {
        let key = self.key.get();
        RemoteKey::new(key & !0xff | key.wrapping_add(1) & 0xff)
    }
}

/// What a window is bound to, under its [next key](MemoryWindow::next_key).
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
pub(crate) struct Binding {
    pub window: MemoryWindow,
    pub region: Handle,
    pub address: u64,
    pub len: u64,
    pub access: Access,
}

/// Memory that is open to peers.
pub(crate) trait Exposure: Send + Sync {
    fn key(&self) -> RemoteKey;

    /// The address by which peers name the first byte. It equals the span's modulo 8.
    fn address(&self) -> RemoteAddress;

    /// Where the owner finds the bytes meanwhile: the span, or a stand-in for it (aligned alike
    /// modulo 8) that revoking copies back.
    fn local(&self) -> NonNull<u8>;

    /// Refuses new accesses, and returns whether those under way have ended. Call it again until
    /// they have. After an error the memory may still be open, so the caller leaks it.
    fn try_revoke(&mut self) -> Result<bool>;
}
