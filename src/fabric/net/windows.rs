//! The memory that peers may reach, shared by all pollers of a device.
//!
//! A remote address is the window's slot and a random base, so finding a window takes no search,
//! and guessing one takes its 32-bit key and some thirty bits of its base.

use super::atomic_copy::AtomicBytes;
use crate::{
    Error, ErrorKind, Result,
    address::{RemoteAddress, RemoteKey},
    fabric::{Access, Exposure, Sge},
    random,
};
use slab::Slab;
use std::{
    ptr::NonNull,
    sync::{
        Arc, PoisonError, RwLock,
        atomic::{AtomicUsize, Ordering, fence},
    },
};

const SLOT_SHIFT: u32 = 43;
const MOST_WINDOWS: usize = 1 << 20;
/// Leaves room for the longest window before the next slot's addresses.
const BASE_MASK: u64 = (1 << (SLOT_SHIFT - 1)) - 4096;
const REVOKED: usize = 1 << (usize::BITS - 1);

#[derive(Default)]
pub(super) struct Windows(RwLock<Slab<Arc<Window>>>);

struct Window {
    span: Sge,
    address: u64,
    key: RemoteKey,
    access: Access,
    /// The guards that are held, and [`REVOKED`].
    state: AtomicUsize,
}

/// Bytes of a window that a peer has the right to. They are touched only under a [`WindowGuard`].
pub(super) struct Permit {
    window: Arc<Window>,
    pub span: Sge,
}

/// Holds off revocation. It never outlasts the driver's call that began it.
pub(super) struct WindowGuard(Arc<Window>);

struct Exposed {
    windows: Arc<Windows>,
    window: Arc<Window>,
}

impl Windows {
    pub fn expose(self: &Arc<Self>, span: Sge, access: Access) -> Result<Box<dyn Exposure>> {
        let secret = u128::from_le_bytes(random::bytes()?);
        let mut slots = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if slots.len() >= MOST_WINDOWS {
            let message = format!("cannot open a window: net has {MOST_WINDOWS} open already");
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        let base = (secret as u64 & BASE_MASK) | (span.address % 4096);
        let address = (slots.vacant_key() as u64) << SLOT_SHIFT | base;
        let key = RemoteKey::new((secret >> 64) as u32);
        let window = Arc::new(Window { span, address, key, access, state: AtomicUsize::new(0) });
        slots.insert(window.clone());
        Ok(Box::new(Exposed { windows: self.clone(), window }))
    }

    /// Checks a peer's key, bounds and rights.
    pub fn permit(
        &self,
        address: RemoteAddress,
        key: RemoteKey,
        len: u32,
        access: Access,
    ) -> Option<Permit> {
        let slots = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let window = slots.get((address.get() >> SLOT_SHIFT) as usize)?;
        let offset = address.get().checked_sub(window.address)?;
        let allowed = window.key == key
            && window.access.contains(access)
            && offset + u64::from(len) <= u64::from(window.span.len);
        allowed.then(|| Permit {
            window: window.clone(),
            span: Sge { address: window.span.address + offset, len, ..window.span },
        })
    }
}

impl Permit {
    /// `None` once the window is revoked.
    pub fn enter(&self) -> Option<WindowGuard> {
        let enter = |state| (state & REVOKED == 0).then_some(state + 1);
        self.window.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, enter).ok()?;
        // The owner's threads see accesses in the order of their requests.
        fence(Ordering::AcqRel);
        Some(WindowGuard(self.window.clone()))
    }
}

/// The addresses are this process's, and lie in a permit's span.
impl WindowGuard {
    fn bytes(&self) -> AtomicBytes<'_> {
        // SAFETY: a guard keeps its window open.
        unsafe { AtomicBytes::new(self.0.span.as_ptr(), self.0.span.len as usize) }
    }

    pub fn covers(&self, address: u64) -> bool {
        address.wrapping_sub(self.0.span.address) < self.0.span.len.into()
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.bytes().write((address - self.0.span.address) as usize, bytes);
    }

    /// Appends `len` bytes to `to`.
    pub fn read(&self, address: u64, len: usize, to: &mut Vec<u8>) {
        self.bytes().read((address - self.0.span.address) as usize, len, to);
    }
}

impl Drop for WindowGuard {
    fn drop(&mut self) {
        self.0.state.fetch_sub(1, Ordering::Release);
    }
}

impl Exposure for Exposed {
    fn key(&self) -> RemoteKey {
        self.window.key
    }

    fn address(&self) -> RemoteAddress {
        RemoteAddress::new(self.window.address)
    }

    fn local(&self) -> NonNull<u8> {
        NonNull::new(self.window.span.as_ptr()).expect("a window lies in a region")
    }

    fn try_revoke(&mut self) -> Result<bool> {
        Ok(self.window.state.fetch_or(REVOKED, Ordering::AcqRel) & !REVOKED == 0)
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.window.state.fetch_or(REVOKED, Ordering::AcqRel);
        let mut slots = self.windows.0.write().unwrap_or_else(PoisonError::into_inner);
        slots.remove((self.window.address >> SLOT_SHIFT) as usize);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_right_key_bounds_and_rights_give_a_permit() {
        let (windows, mut bytes) = (Arc::<Windows>::default(), [0; 64]);
        let window = windows.expose(Sge::over(&mut bytes), Access::READ).unwrap();
        let permits = |offset: i64, key: u32, len, access| {
            let address = RemoteAddress::new(window.address().get().wrapping_add_signed(offset));
            windows.permit(address, RemoteKey::new(window.key().get() ^ key), len, access).is_some()
        };
        assert!(permits(0, 0, 64, Access::READ) && permits(63, 0, 1, Access::READ));
        assert!(!permits(0, 1, 64, Access::READ) && !permits(0, 0, 64, Access::WRITE));
        for (offset, len) in [(-1, 1), (0, 65), (64, 1), (1, u32::MAX), (i64::MAX, 1)] {
            assert!(!permits(offset, 0, len, Access::READ));
        }
    }

    #[test]
    fn revoking_waits_for_an_access_and_refuses_the_next() {
        let (windows, mut bytes) = (Arc::<Windows>::default(), [0; 64]);
        let mut window = windows.expose(Sge::over(&mut bytes), Access::WRITE).unwrap();
        let permit = windows.permit(window.address(), window.key(), 8, Access::WRITE).unwrap();
        let guard = permit.enter().unwrap();
        assert!(!window.try_revoke().unwrap());
        assert!(permit.enter().is_none());
        drop(guard);
        assert!(window.try_revoke().unwrap());
    }
}
