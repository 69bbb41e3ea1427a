//! The owner's side of a window: opening memory to peers, and revoking it.

use super::{
    exports::{Arena, Exports, UNSHARED},
    ring::WORD,
    windows::Window,
};
use crate::{
    Result,
    address::{RemoteAddress, RemoteKey},
    fabric::{Access, Exposure, Region, Sge},
};
use std::{
    ptr::{self, NonNull},
    sync::Arc,
};

/// An open window.
pub(super) struct ExposedWindow {
    exports: Arc<Exports>,
    key: RemoteKey,
    /// The owner's memory, and where peers reach its bytes.
    span: Sge,
    shared: Sge,
    _stand_in: Option<Arena>,
    revoked: bool,
}

impl ExposedWindow {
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

impl Exposure for ExposedWindow {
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

impl Drop for ExposedWindow {
    fn drop(&mut self) {
        if !self.revoked {
            // If a visitor is inside, the entry stays shut for good.
            self.exports.try_close_window(self.key);
        }
    }
}
