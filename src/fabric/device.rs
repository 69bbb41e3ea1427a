//! The half of the seam that threads share: an open device.

use super::{
    driver::Driver,
    options::Site,
    region::{Exposure, Region, Registered},
    request::Sge,
    route::{Route, RouteTarget},
    selector::Selector,
    spec::{Access, PortChoice},
};
use crate::{
    Error, Result,
    address::{LocalKey, RemoteKey},
    info::{DeviceInfo, PortInfo},
};
use std::{
    ffi::c_void, net::SocketAddr, os::fd::BorrowedFd, ptr::NonNull, sync::Arc, time::Instant,
};

/// An open device with one protection domain. Whatever it returns keeps it open.
pub(crate) trait Fabric: Send + Sync + 'static {
    /// The device as it was at opening.
    fn info(&self) -> &DeviceInfo;

    /// Of the default device: the fabrics among which connections choose. The first is this one.
    fn members(&self) -> Option<&[Arc<dyn Fabric>]> {
        None
    }

    /// The IP address that the user chose for it, from which its TCP connections come.
    fn source(&self) -> Option<SocketAddr> {
        None
    }

    /// The port and GID that queues use unless told otherwise.
    fn default_port(&self) -> PortChoice;

    /// What its queue pairs take unless told otherwise.
    fn site(&self) -> Site {
        Site::default()
    }

    /// Whether a port is down, or has been seen down after `since`. Under a lock it does not ask
    /// the card until that has been left, and otherwise it may block.
    fn has_fallen(&self, _port: u8, _since: Instant) -> bool {
        false
    }

    /// Has pages that are yet to be touched come from the device's NUMA node.
    fn place(&self, _start: NonNull<u8>, _len: usize) {}

    /// Checks a port and picks its best GID if none is given. A port that is down is an error.
    fn choose_port(&self, number: u8, gid_index: Option<u8>) -> Result<PortChoice>;

    /// The ports as they are now or, under a lock, as they were last seen.
    fn ports(&self) -> Result<Vec<PortInfo>> {
        Ok(self.info().ports.clone())
    }

    /// Maps and registers `len` zeroed bytes (whole pages), for local access alone.
    fn allocate(&self, len: usize) -> Result<Box<dyn Region>>;

    /// Registers the caller's memory, for local access alone. `len` is above 0.
    ///
    /// # Safety
    /// The memory stays mapped, and writable if `writable`, until the region is dropped.
    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<Box<dyn Region>>;

    /// How a member knows the live region that has this `key`. It may have to register that now.
    fn registered_with(&self, _member: u8, key: LocalKey) -> Result<Registered> {
        Ok(Registered { key, handle: None })
    }

    /// Registers part of a dma-buf. The region's `start` is the address for SGEs, not a mapping.
    fn register_dmabuf(
        &self,
        _fd: BorrowedFd<'_>,
        _offset: u64,
        _len: usize,
        _access: Access,
    ) -> Result<(Box<dyn Region>, RemoteKey)> {
        Err(Error::unsupported(&self.info().name, "dma-buf registration"))
    }

    /// Opens exactly `span`, which is not empty, to peers under a key of its own.
    ///
    /// # Safety
    /// `span` lies in a live, writable region. The caller keeps it, and makes no reference to it,
    /// until [`Exposure::try_revoke`] has returned true.
    unsafe fn expose(&self, span: Sge, access: Access) -> Result<Box<dyn Exposure>>;

    /// Makes what datagrams to `target` need. It may block if [`Self::routes_block`].
    fn route(&self, target: &RouteTarget) -> Result<Route>;

    /// Whether [`Self::route`] may take long enough to be kept off the executor.
    fn routes_block(&self) -> bool {
        false
    }

    /// Whether its drivers can [share](Driver::share) arenas with their peers.
    fn shares_arenas(&self) -> bool {
        false
    }

    /// A driver for one poller. It adds its descriptors to `selector`.
    fn driver(&self, selector: Arc<Selector>) -> Result<Box<dyn Driver>>;

    /// The `ibv_context` and the `ibv_pd`.
    fn raw_handles(&self) -> Option<[NonNull<c_void>; 2]> {
        None
    }
}

impl dyn Fabric {
    /// Its members, or else itself.
    pub fn each_member(&self) -> impl Iterator<Item = (u8, &dyn Fabric)> {
        let count = self.members().map_or(1, <[_]>::len);
        (0..count as u8).map(move |number| (number, self.member(number)))
    }

    #[inline]
    pub fn member(&self, number: u8) -> &dyn Fabric {
        self.members().map_or(self, |members| &*members[usize::from(number)])
    }
}
