//! The byte that a peer READs on iWARP, to learn that all before the READ has arrived.
//!
//! An empty READ would need no key. But cards differ over those, and siw, if it is sending just then,
//! answers one from a stale buffer and ends the connection.

use super::{
    context::Context,
    memory::{Registration, WRITABLE, remote_rights},
};
use crate::{
    Result,
    address::{RemoteAddress, RemoteKey},
    fabric::{Access, Exposure, Region, Sge, Verb},
};
use std::sync::Arc;

/// Marks the address and the key, which follow the rest of the private data.
const MARK: &[u8; 8] = b"VLflush1";

/// A page that holds nothing. Its first byte is read by peers, and takes the answers to this end's READs.
pub(super) struct FlushRegion(Registration);

/// A peer's [`FlushRegion`].
#[derive(Clone, Copy)]
pub(super) struct FlushTarget {
    address: RemoteAddress,
    key: RemoteKey,
}

impl FlushRegion {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let lands_as_write = context.quirks.reads_land_as_writes;
        let access = if lands_as_write { Access::READ | Access::WRITE } else { Access::READ };
        let page = rustix::param::page_size();
        Registration::with_rights(context, page, WRITABLE | remote_rights(access)).map(Self)
    }

    pub fn sink(&self) -> Sge {
        Sge { address: self.address(), len: 1, key: Region::key(&self.0) }
    }

    fn address(&self) -> u64 {
        Region::start(&self.0).addr().get() as u64
    }

    /// `private_data`, and after it what the peer needs to read this.
    pub fn announce(&self, private_data: &[u8]) -> Vec<u8> {
        let key = Exposure::key(&self.0).get();
        [private_data, MARK, &self.address().to_le_bytes(), &key.to_le_bytes()].concat()
    }
}

impl FlushTarget {
    pub fn announced_in(private_data: &[u8]) -> Option<Self> {
        let at = private_data.windows(MARK.len()).rposition(|bytes| bytes == MARK)?;
        let (address, rest) = private_data[at + MARK.len()..].split_first_chunk()?;
        Some(Self {
            address: RemoteAddress::new(u64::from_le_bytes(*address)),
            key: RemoteKey::new(u32::from_le_bytes(*rest.first_chunk()?)),
        })
    }

    pub fn read(self) -> Verb {
        Verb::Read { address: self.address, key: self.key }
    }
}
