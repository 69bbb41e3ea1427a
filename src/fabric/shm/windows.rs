//! The table in which a device lists its windows, for peers to check their own accesses against.
//!
//! A visitor shows the key, fences and reads the entry. The owner shuts the entry, fences and reads
//! what visitors show. So either the visitor is refused, or the owner sees it inside.

use super::{
    exports::{Arena, Exports, UNSHARED},
    ring::{WORD, Words},
    segment::Segment,
};
use crate::{
    Result,
    address::{LocalKey, RemoteAddress, RemoteKey},
    fabric::{Access, Exposure, Region, Sge},
};
use std::{
    ptr::{self, NonNull},
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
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
    Segment::fence(SeqCst);
}

pub(super) fn vacate(table: &Segment, key: RemoteKey) {
    table.store(entry(key), 0, Relaxed);
}

/// An open window.
pub(super) struct Opening {
    exports: Arc<Exports>,
    key: RemoteKey,
    /// The owner's memory, and where peers reach its bytes.
    span: Sge,
    shared: Sge,
    _stand_in: Option<Arena>,
    revoked: bool,
}

impl Opening {
    /// # Safety
    /// As for [`Fabric::expose`](crate::fabric::Fabric::expose).
    pub unsafe fn new(exports: &Arc<Exports>, span: Sge, access: Access) -> Result<Self> {
        let (mut shared, mut stand_in) = (span, None);
        if span.key == UNSHARED {
            let skew = span.address as usize % WORD;
            let arena = exports.allocate(skew + span.len as usize)?;
            shared.address = (arena.start().as_ptr().expose_provenance() + skew) as u64;
            shared.key = arena.key();
            // SAFETY: the span is live, and the new arena has room for it.
            unsafe { ptr::copy_nonoverlapping(span.as_ptr(), shared.as_ptr(), span.len as usize) };
            stand_in = Some(arena);
        }
        let Sge { address, len, key: arena } = shared;
        let key = exports.open_window(Window { access, arena, address, len: len.into() })?;
        Ok(Self {
            exports: exports.clone(),
            key,
            span,
            shared,
            _stand_in: stand_in,
            revoked: false,
        })
    }
}

impl Exposure for Opening {
    fn key(&self) -> RemoteKey {
        self.key
    }

    fn address(&self) -> RemoteAddress {
        RemoteAddress::new(self.shared.address)
    }

    fn local(&self) -> NonNull<u8> {
        NonNull::new(self.shared.as_ptr()).expect("an address in an arena")
    }

    fn try_revoke(&mut self) -> Result<bool> {
        if !self.revoked && self.exports.try_close_window(self.key) {
            self.revoked = true;
            if self.span.key == UNSHARED {
                let (from, len) = (self.shared.as_ptr(), self.span.len as usize);
                // SAFETY: the caller of `new` keeps the span for this, and nobody is inside.
                unsafe { ptr::copy_nonoverlapping(from, self.span.as_ptr(), len) };
            }
        }
        Ok(self.revoked)
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        if !self.revoked {
            // If a visitor is inside, the entry stays shut for good.
            self.exports.try_close_window(self.key);
        }
    }
}
