//! The table in which a device lists its windows, for peers to check their own accesses against.
//!
//! The initiator of an access (the *visitor*) publishes the key, fences and reads the entry. The
//! owner closes the entry, fences and reads the published keys. So either the access is refused, or
//! the owner sees that it is under way.

use super::{
    ring::{WORD, Words},
    segment::Segment,
};
use crate::{
    address::{LocalKey, RemoteAddress, RemoteKey},
    fabric::Access,
};
use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    fence,
};

const ENTRIES: usize = 1 << 15;
const ENTRY_LEN: usize = 4 * WORD;
pub(super) const TABLE_LEN: usize = ENTRIES * ENTRY_LEN;
/// A key picks its entry, so some must stay free for a random key to find one soon.
pub(super) const MOST_WINDOWS: usize = 30_000;
/// The first word of an entry that no key opens, but that a visitor may still be reading.
const SHUT: u64 = 1 << 63;

fn entry(key: RemoteKey) -> usize {
    key.get() as usize % ENTRIES * ENTRY_LEN
}

#[derive(Clone, Copy)]
pub(super) struct Window {
    pub access: Access,
    pub arena: LocalKey,
    pub address: u64,
    pub len: u64,
}

impl Window {
    /// Writes the entry of `key`, if that is a key and its entry is free.
    pub fn try_enter(self, table: &Segment, key: RemoteKey) -> bool {
        let at = entry(key);
        if key.get() == 0 || table.load(at, Relaxed) != 0 {
            return false;
        }
        table.store(at + WORD, self.arena.get().into(), Relaxed);
        table.store(at + 2 * WORD, self.address, Relaxed);
        table.store(at + 3 * WORD, self.len, Relaxed);
        table.store(at, u64::from(self.access.0) << 32 | u64::from(key.get()), Release);
        true
    }

    /// The window that `key` opens. It stays so while the caller shows that key.
    #[inline]
    pub fn look_up(table: &Segment, key: RemoteKey) -> Option<Self> {
        let at = entry(key);
        let first = table.load(at, Acquire);
        (first as u32 == key.get() && key.get() != 0).then(|| Self {
            access: Access((first >> 32) as u8),
            arena: LocalKey::new(table.load(at + WORD, Relaxed) as u32),
            address: table.load(at + 2 * WORD, Relaxed),
            len: table.load(at + 3 * WORD, Relaxed),
        })
    }

    #[inline]
    pub fn allows(&self, access: Access, address: RemoteAddress, len: u32) -> bool {
        let end = address.get().checked_sub(self.address).and_then(|at| at.checked_add(len.into()));
        self.access.contains(access) && end.is_some_and(|end| end <= self.len)
    }
}

pub(super) fn shut(table: &Segment, key: RemoteKey) {
    table.store(entry(key), SHUT, Relaxed);
    fence(SeqCst);
}

pub(super) fn vacate(table: &Segment, key: RemoteKey) {
    table.store(entry(key), 0, Relaxed);
}
