//! The default device: several fabrics behind one pool and one poller.
//!
//! Member 0, the *primary*, is what the program sees, and has all queue pairs but those that
//! connections make on the others.

mod driver;
mod keys;

use super::{
    Access, Driver, Exposure, Fabric, PortChoice, Region, Registered, Route, RouteTarget, Selector,
    Sge, Site,
};
use crate::{
    Result,
    address::{LocalKey, RemoteKey},
    info::{DeviceInfo, FabricKind, PortInfo},
};
use keys::Keys;
use std::{ffi::c_void, net::SocketAddr, os::fd::BorrowedFd, ptr::NonNull, sync::Arc};

pub(super) struct Composite {
    members: Arc<[Arc<dyn Fabric>]>,
    /// The member that makes arenas, so that its peers can map them.
    shm: Option<usize>,
    /// `None` if the primary is net, which takes memory under any key.
    keys: Option<Arc<Keys>>,
}

impl Composite {
    pub fn new(members: Vec<Arc<dyn Fabric>>) -> Self {
        let members: Arc<[_]> = members.into();
        let is_on = |member: usize, fabric| members[member].info().fabric == fabric;
        Self {
            shm: (0..members.len()).find(|&member| is_on(member, FabricKind::Shm)),
            keys: is_on(0, FabricKind::Verbs).then(|| Arc::new(Keys::new(members.clone()))),
            members,
        }
    }

    fn primary(&self) -> &dyn Fabric {
        &*self.members[0]
    }

    /// Without a card, memory that shm has not made is to it as the program's own.
    fn unshared(&self) -> &dyn Fabric {
        &*self.members[self.shm.unwrap_or(0)]
    }
}

impl Fabric for Composite {
    fn info(&self) -> &DeviceInfo {
        self.primary().info()
    }

    fn members(&self) -> Option<&[Arc<dyn Fabric>]> {
        Some(&self.members)
    }

    fn source(&self) -> Option<SocketAddr> {
        self.primary().source()
    }

    fn default_port(&self) -> PortChoice {
        self.primary().default_port()
    }

    fn site(&self) -> Site {
        self.primary().site()
    }

    fn choose_port(&self, number: u8, gid_index: Option<u8>) -> Result<PortChoice> {
        self.primary().choose_port(number, gid_index)
    }

    fn ports(&self) -> Result<Vec<PortInfo>> {
        self.primary().ports()
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Region>> {
        // An arena that shm cannot make, for want of a descriptor, still serves every path.
        let shared = self.shm.and_then(|shm| Some((shm, self.members[shm].allocate(len).ok()?)));
        match (&self.keys, shared) {
            (Some(keys), Some((shm, arena))) => {
                self.primary().place(arena.start(), len);
                keys.add_arena(shm, arena, len)
            }
            (Some(keys), None) => Ok(keys.add(self.primary().allocate(len)?, len, true)),
            (None, Some((_, arena))) => Ok(arena),
            (None, None) => self.primary().allocate(len),
        }
    }

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<Box<dyn Region>> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match &self.keys {
                Some(keys) => {
                    Ok(keys.add(self.primary().register(start, len, writable)?, len, writable))
                }
                None => self.unshared().register(start, len, writable),
            }
        }
    }

    fn registered_with(&self, member: u8, key: LocalKey) -> Result<Registered> {
        match &self.keys {
            Some(keys) => keys.registered_with(member.into(), key),
            None => self.primary().registered_with(member, key),
        }
    }

    fn register_dmabuf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<(Box<dyn Region>, RemoteKey)> {
        self.primary().register_dmabuf(fd, offset, len, access)
    }

    unsafe fn expose(&self, span: Sge, access: Access) -> Result<Box<dyn Exposure>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.primary().expose(span, access) }
    }

    fn route(&self, target: &RouteTarget) -> Result<Route> {
        self.primary().route(target)
    }

    fn routes_block(&self) -> bool {
        self.primary().routes_block()
    }

    fn driver(&self, selector: Arc<Selector>) -> Result<Box<dyn Driver>> {
        let (members, keys) = (self.members.clone(), self.keys.clone());
        Ok(Box::new(driver::CompositeDriver::new(members, keys, selector)?))
    }

    fn raw_handles(&self) -> Option<[NonNull<c_void>; 2]> {
        self.primary().raw_handles()
    }
}
