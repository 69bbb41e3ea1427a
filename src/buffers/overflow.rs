//! Buffers in ordinary memory, for when the pool is short. Registered memory buys speed, and
//! progress must not depend on it.

use super::{Buffer, Span, charge::Charge, foreign::Foreign};
use crate::{Error, ErrorKind, Result, error::ByteSize, fabric::Fabric};
use std::{
    alloc::{Layout, alloc_zeroed},
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize},
    },
};

const LINE: usize = 64;

/// What one pool has had to put into ordinary memory.
#[derive(Default)]
pub(super) struct Overflow {
    pub count: AtomicU64,
    /// The bytes that `alloc` has given out from there, which count against a bound.
    pub allocated: Arc<AtomicUsize>,
}

impl Overflow {
    /// An empty buffer. Unless it is to be `registered`, only connections and endpoints can send it.
    pub fn take(
        &self,
        fabric: &Arc<dyn Fabric>,
        size: usize,
        registered: bool,
        charge: Option<Charge>,
    ) -> Result<Buffer> {
        // Only `alloc` promises a cache line of its own.
        let padding = if charge.is_some() { 2 * LINE } else { 1 };
        let mut bytes = zeroed(size + padding)?;
        let skipped = if charge.is_some() { bytes.as_ptr().align_offset(LINE) } else { 0 };
        let start =
            NonNull::new(bytes.as_mut_ptr().wrapping_add(skipped)).expect("a vector's bytes");
        // SAFETY: the `Foreign` drops the region before the bytes.
        let region = registered.then(|| unsafe { fabric.register(start, size.max(1), true) });
        let (is_charged, owner) = (charge.is_some(), Box::new((bytes, charge)));
        let mut slot = Foreign::leak(fabric, region.transpose()?, owner, start, true);
        // SAFETY: nothing else has the slot yet.
        unsafe { slot.as_mut() }.is_charged = is_charged;
        // SAFETY: the slot is new, with one count and `size` initialised bytes.
        Ok(Buffer(unsafe { Span::whole(slot, size as u32) }))
    }
}

/// A peer chooses the length, so a lack of memory must be an error rather than an abort.
fn zeroed(len: usize) -> Result<Vec<u8>> {
    // SAFETY: `len` is not 0.
    let start = Layout::array::<u8>(len).ok().map(|layout| unsafe { alloc_zeroed(layout) });
    let Some(start) = start.filter(|start| !start.is_null()) else {
        let message = format!("cannot allocate {}: the system is out of memory", ByteSize(len));
        return Err(Error::new(ErrorKind::OutOfResources, message));
    };
    // SAFETY: the global allocator has just given `len` initialised bytes, with a vector's layout.
    Ok(unsafe { Vec::from_raw_parts(start, len, len) })
}
