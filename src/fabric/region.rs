//! Registered memory, and memory that is open to peers.

use crate::{
    Result,
    address::{LocalKey, RemoteAddress, RemoteKey},
};
use std::ptr::NonNull;

/// Registered memory. Dropping it deregisters, then unmaps what the fabric mapped.
pub(crate) trait Region: Send + Sync {
    fn start(&self) -> NonNull<u8>;

    fn key(&self) -> LocalKey;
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
