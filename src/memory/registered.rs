//! The memory behind a region, as each member of its device knows it.

use super::claims::{ClaimId, Claims, Conflict, Extent, Holder};
use crate::{
    Error, ErrorKind, Result,
    address::LocalKey,
    buffers::{Domain, Span, Wakeup},
    fabric::{Fabric, Region, Registered},
    info::FabricKind,
    sync::{Mutex, Process},
};
use std::{any::Any, sync::Arc};

/// It holds no poller, so a poller's owners may hold it.
pub(crate) struct Memory {
    /// With its provenance exposed. On a device it is only a name.
    pub address: u64,
    pub len: usize,
    pub is_writable: bool,
    /// Only cards can reach it.
    pub is_on_device: bool,
    pub domain: Domain,
    /// By member. A card that has none copies it through frames, and so does shm.
    members: Vec<Option<Registered>>,
    claims: Mutex<Claims>,
    /// Raised when a claim that somebody waits for has ended.
    wakeup: Option<Arc<Wakeup>>,
    keep: Option<Keep>,
    process: Process,
}

/// Dropped in this order, so that the cards let go first.
struct Keep {
    regions: Vec<Box<dyn Region>>,
    owner: Box<dyn Any + Send>,
    _fabric: Arc<dyn Fabric>,
}

// SAFETY: nothing is reached through a shared reference to it.
unsafe impl Sync for Keep {}

/// Whether transfers go over this member with no copy.
fn carries_rails(member: &dyn Fabric) -> bool {
    let has = &member.info().capabilities;
    has.memory_windows && has.connect_by_address
}

impl Memory {
    /// Memory that no member knows yet.
    ///
    /// # Safety
    /// While `owner` is left alone, the `len` bytes at `address` are valid, and writable if that is
    /// said. Nothing else writes them, nor reads them if they are writable.
    pub(super) unsafe fn new(
        fabric: &Arc<dyn Fabric>,
        (address, len): (u64, usize),
        is_writable: bool,
        owner: Box<dyn Any + Send>,
        wakeup: Option<Arc<Wakeup>>,
    ) -> Self {
        Self {
            address,
            len,
            is_writable,
            is_on_device: false,
            domain: Domain::of(fabric),
            members: fabric.each_member().map(|_| None).collect(),
            claims: Mutex::default(),
            wakeup,
            keep: Some(Keep { regions: Vec::new(), owner, _fabric: fabric.clone() }),
            process: Process::current(),
        }
    }

    /// The bytes in use of a message's buffer, under the keys that its arena has.
    ///
    /// # Safety
    /// If it `is_writable`, no other view has these bytes.
    pub unsafe fn of_span(fabric: &Arc<dyn Fabric>, span: Span, is_writable: bool) -> Arc<Self> {
        let (sge, is_known) = (span.filled(), span.domain() == Domain::of(fabric));
        let bytes = (sge.address, span.len());
        // SAFETY: the span keeps its bytes, and the rest is the caller's promise.
        let mut memory = unsafe { Self::new(fabric, bytes, is_writable, Box::new(span), None) };
        for (member, _) in Self::cards(&**fabric).filter(|_| is_known) {
            memory.members[usize::from(member)] = fabric.registered_with(member, sge.key).ok();
        }
        Arc::new(memory)
    }

    /// The members of a device that can carry rails.
    pub fn cards(fabric: &dyn Fabric) -> impl Iterator<Item = (u8, &dyn Fabric)> {
        fabric.each_member().filter(|(_, member)| carries_rails(*member))
    }

    pub(super) fn shm(fabric: &dyn Fabric) -> Option<(u8, &dyn Fabric)> {
        fabric.each_member().find(|(_, member)| member.info().fabric == FabricKind::Shm)
    }

    /// Takes over a member's registration of it.
    pub(super) fn add_region(&mut self, member: u8, region: Box<dyn Region>) {
        self.members[usize::from(member)] = Some(region.registered());
        self.keep.iter_mut().zip([region]).for_each(|(keep, it)| keep.regions.push(it));
    }

    /// It lies in the arena that shm knows by this key.
    pub(super) fn set_shared(&mut self, member: u8, key: LocalKey) {
        self.members[usize::from(member)] = Some(Registered { key, handle: None });
    }

    #[inline]
    pub fn on(&self, member: u8) -> Option<Registered> {
        self.members[usize::from(member)]
    }

    /// The byte at `offset`. Only a holder of a claim may use it.
    #[inline]
    pub fn at(&self, offset: u64) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address.wrapping_add(offset) as usize)
    }

    /// Deregisters it and gives its owner back, if that is an `M`.
    pub(super) fn take_owner<M: 'static>(&mut self) -> Option<M> {
        let Keep { regions, owner, .. } = self.keep.take_if(|keep| keep.owner.is::<M>())?;
        drop(regions);
        owner.downcast().ok().map(|owner| *owner)
    }

    /// The span of one that was made [of that](Self::of_span), once nothing else holds it.
    pub fn into_span(self: Arc<Self>) -> Option<Span> {
        Arc::into_inner(self)?.take_owner()
    }

    /// Claims bytes for a lease or a transfer. `None` means that an ending one still has them.
    pub fn claim(self: &Arc<Self>, extent: Extent, writes: bool) -> Result<Option<Claim>> {
        self.claim_for(Holder::Device, extent, writes)
    }

    pub(super) fn claim_for(
        self: &Arc<Self>,
        holder: Holder,
        extent: Extent,
        writes: bool,
    ) -> Result<Option<Claim>> {
        let bounds = extent.bounds();
        if bounds.start > bounds.end || bounds.end > self.len as u64 {
            let message = format!("the bytes {bounds:?} lie outside a region of {}", self.len);
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        } else if writes && !self.is_writable {
            return Err(Error::invalid("cannot write to a region that was registered read-only"));
        }
        let mut claims = self.claims.lock();
        let cause = match claims.check(holder, &extent, writes) {
            Ok(()) => {
                let id = claims.add(holder, extent, writes);
                return Ok(Some(Claim { memory: self.clone(), id }));
            }
            Err(Conflict::Ending) => {
                claims.is_awaited = true;
                return Ok(None);
            }
            Err(Conflict::With(Holder::Program)) => {
                "borrowed by the program. Drop what `bytes` or `bytes_mut` gave first"
            }
            Err(Conflict::With(Holder::Device)) => {
                "lent, or in a transfer. End that first, or copy them with `read` or `write`"
            }
        };
        Err(Error::new(ErrorKind::Busy, format!("bytes among {bounds:?} of a region are {cause}")))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let keep = self.keep.take();
        if !self.process.is_current() {
            // Another thread may have held a lock of the device's at the fork.
            return std::mem::forget(keep);
        }
        // Deregistering is slow, and the owner's `Drop` is the user's.
        crate::defer::until_unlocked(move || drop(keep));
    }
}

/// The right to use some bytes of a region, which it keeps alive.
pub(crate) struct Claim {
    pub memory: Arc<Memory>,
    id: ClaimId,
}

impl Claim {
    /// From now on others wait for it, rather than fail or race with it.
    pub fn begin_ending(&self) {
        self.memory.claims.lock().begin_ending(self.id);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.memory.process.is_current() {
            return;
        }
        let mut claims = self.memory.claims.lock();
        claims.remove(self.id);
        if std::mem::take(&mut claims.is_awaited) {
            self.memory.wakeup.iter().for_each(|wakeup| wakeup.raise());
        }
    }
}
