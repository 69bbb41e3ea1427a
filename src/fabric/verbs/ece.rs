//! Enhanced connection establishment. It is optional, so a failure means going without.

use super::{handle::check, sys::ibv_ece};
use crate::fabric::Ece;
use std::ffi::c_int;

/// What `call` writes, if that names a vendor.
pub(super) fn read(call: impl FnOnce(*mut ibv_ece) -> c_int) -> Option<Ece> {
    let mut raw = ibv_ece { vendor_id: 0, options: 0, comp_mask: 0 };
    check(call(&mut raw)).ok()?;
    (raw.vendor_id != 0).then_some(Ece { vendor: raw.vendor_id, options: raw.options })
}

pub(super) fn write(Ece { vendor, options }: Ece, call: impl FnOnce(*mut ibv_ece) -> c_int) {
    call(&mut ibv_ece { vendor_id: vendor, options, comp_mask: 0 });
}
