//! A buffer carries the primary's lkey. Each other member's is made on first use, and found by that.

use crate::{
    Error, Result,
    address::LocalKey,
    fabric::{Fabric, Region, Registered, Sge},
    sync::Mutex,
};
use std::{
    collections::HashMap,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

pub(super) struct Keys {
    members: Arc<[Arc<dyn Fabric>]>,
    regions: Mutex<HashMap<LocalKey, Arc<Mutex<Registrations>>>>,
    /// How many regions have gone. A card gives their keys out again, which voids a [`KeyCache`].
    removed: AtomicU64,
}

/// One stretch of memory, as each member knows it.
struct Registrations {
    len: usize,
    writable: bool,
    by_member: Vec<Option<Box<dyn Region>>>,
    /// The member whose region keeps the memory mapped.
    owner: usize,
}

impl Drop for Registrations {
    fn drop(&mut self) {
        let _memory = self.by_member[self.owner].take();
        self.by_member.clear();
    }
}

impl Keys {
    pub fn new(members: Arc<[Arc<dyn Fabric>]>) -> Self {
        Self { members, regions: Mutex::default(), removed: AtomicU64::new(0) }
    }

    /// Takes over a region of the primary's.
    pub fn add(
        self: &Arc<Self>,
        region: Box<dyn Region>,
        len: usize,
        writable: bool,
    ) -> Box<dyn Region> {
        let (start, key) = (region.start().as_ptr().expose_provenance(), region.key());
        let mut by_member: Vec<_> = self.members.iter().map(|_| None).collect();
        by_member[0] = Some(region);
        let registrations = Registrations { len, writable, by_member, owner: 0 };
        self.regions.lock().insert(key, Arc::new(Mutex::new(registrations)));
        Box::new(Known { keys: self.clone(), start, key })
    }

    /// Registers with the primary an arena that `member` has made.
    pub fn add_arena(
        self: &Arc<Self>,
        member: usize,
        arena: Box<dyn Region>,
        len: usize,
    ) -> Result<Box<dyn Region>> {
        // SAFETY: the arena is kept below, and dropped after every other region of its memory.
        let known =
            self.add(unsafe { self.members[0].register(arena.start(), len, true) }?, len, true);
        let regions = self.regions.lock();
        let mut registrations = regions[&known.key()].lock();
        (registrations.by_member[member], registrations.owner) = (Some(arena), member);
        drop(registrations);
        Ok(known)
    }

    pub fn registered_with(&self, member: usize, key: LocalKey) -> Result<Registered> {
        let found = self.regions.lock().get(&key).cloned().ok_or_else(Error::foreign_buffer)?;
        let Registrations { len, writable, by_member, .. } = &mut *found.lock();
        let start = by_member[0].as_ref().ok_or_else(Error::foreign_buffer)?.start();
        Ok(match &mut by_member[member] {
            Some(region) => region.registered(),
            none => {
                // SAFETY: the memory is mapped for as long as these registrations last.
                let region = unsafe { self.members[member].register(start, *len, *writable) }?;
                none.insert(region).registered()
            }
        })
    }
}

/// The region that the pool holds.
struct Known {
    keys: Arc<Keys>,
    /// Its provenance is exposed.
    start: usize,
    key: LocalKey,
}

impl Region for Known {
    fn start(&self) -> NonNull<u8> {
        NonNull::new(std::ptr::with_exposed_provenance_mut(self.start)).expect("a region's address")
    }

    fn key(&self) -> LocalKey {
        self.key
    }
}

impl Drop for Known {
    fn drop(&mut self) {
        // Deregistering is slow, so it follows the unlock.
        let _registrations = self.keys.regions.lock().remove(&self.key);
        self.keys.removed.fetch_add(1, Ordering::Release);
    }
}

/// One driver's memory of the keys that it has looked up, so that the steady path takes no lock.
pub(super) struct KeyCache {
    keys: Arc<Keys>,
    member: usize,
    removed: u64,
    /// The primary's key and the member's. Arenas are few, as they double in size.
    known: Vec<(LocalKey, LocalKey)>,
}

impl KeyCache {
    const MOST: usize = 32;

    pub fn new(keys: Arc<Keys>, member: usize) -> Self {
        Self { keys, member, removed: 0, known: Vec::new() }
    }

    #[inline]
    pub fn translate(&mut self, sge: Sge) -> Result<Sge> {
        let removed = self.keys.removed.load(Ordering::Acquire);
        match self.known.iter().find(|known| known.0 == sge.key) {
            Some(&(_, key)) if removed == self.removed => Ok(Sge { key, ..sge }),
            _ => self.look_up(sge.key, removed).map(|key| Sge { key, ..sge }),
        }
    }

    #[cold]
    fn look_up(&mut self, key: LocalKey, removed: u64) -> Result<LocalKey> {
        if std::mem::replace(&mut self.removed, removed) != removed
            || self.known.len() == Self::MOST
        {
            self.known.clear();
        }
        let own = self.keys.registered_with(self.member, key)?.key;
        self.known.push((key, own));
        Ok(own)
    }
}
