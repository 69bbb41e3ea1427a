//! The private, verbs-shaped seam, and the fabrics behind it.
//!
//! A [`Fabric`] is an open device: memory and routes, shared between threads. It gives each poller
//! a [`Driver`]: that poller's queues, always called under its lock and never blocking.

mod completion;
mod dead;
mod descriptor;
mod driver;
mod event;
mod mapping;
mod net;
mod open;
mod request;
mod selector;
mod shm;
mod soft;
mod spec;
#[cfg(feature = "verbs")]
mod verbs;

pub(crate) use completion::{Completion, Status};
pub(crate) use dead::DeadDriver;
use descriptor::Descriptor;
pub(crate) use driver::{
    CmId, ConnectionManager, Driver, Job, Polled, Posted, QueueId, ReceiveTarget, SharedQueueId,
};
pub(crate) use event::{CmAddresses, CmEvent, Event};
pub(crate) use mapping::{HUGE_PAGE, Mapping, locked_memory_limit};
pub(crate) use open::{OpenOptions, list, open};
pub(crate) use request::{ReceiveRequest, SendRequest, Sge, Verb, WorkId};
pub(crate) use selector::{Interest, Ready, Selector};
pub use spec::{Access, CompletionQueues};
pub(crate) use spec::{Path, PortChoice, QueueGrant, QueueSpec, Service, TransportKind};

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz {
    pub(crate) use super::{net::fuzz as net, shm::fuzz as shm, soft::meeting_frame};
}

use crate::{
    Error, Result,
    address::{Gid, Lid, LocalKey, RemoteAddress, RemoteKey},
    info::{DeviceInfo, PortInfo},
};
use std::{any::Any, ffi::c_void, os::fd::BorrowedFd, ptr::NonNull, sync::Arc};

/// Bytes before a datagram's payload in its receive buffer, on every fabric.
///
/// With [`Completion::HAS_GRH`] they hold an IPv6-shaped header (version 6 in the first nibble,
/// the source GID at byte 8) or, on RoCE v2 over IPv4, an IPv4 header at byte 20.
pub(crate) const GRH_LEN: usize = 40;

/// An open device with one protection domain. Whatever it returns keeps it open.
pub(crate) trait Fabric: Send + Sync + 'static {
    /// The device as it was at opening.
    fn info(&self) -> &DeviceInfo;

    /// The port and GID that queues use unless told otherwise.
    fn default_port(&self) -> PortChoice;

    /// Checks a port and picks its best GID if none is given. A port that is down is an error.
    fn choose_port(&self, number: u8, gid_index: Option<u8>) -> Result<PortChoice>;

    /// The ports as they are now.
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

    /// A driver for one poller. It adds its descriptors to `selector`.
    fn driver(&self, selector: Arc<Selector>) -> Result<Box<dyn Driver>>;

    /// The `ibv_context` and the `ibv_pd`.
    fn raw_handles(&self) -> Option<[NonNull<c_void>; 2]> {
        None
    }
}

/// Registered memory. Dropping it deregisters, then unmaps what the fabric mapped.
pub(crate) trait Region: Send + Sync {
    fn start(&self) -> NonNull<u8>;

    fn key(&self) -> LocalKey;
}

/// Memory that is open to peers.
pub(crate) trait Exposure: Send + Sync {
    fn key(&self) -> RemoteKey;

    /// The address by which peers name the first byte. It equals the span's modulo 8.
    fn address(&self) -> RemoteAddress;

    /// Where the owner finds the bytes meanwhile: the span, or a stand-in for it (aligned alike
    /// modulo 8) that revoking copies back.
    fn local(&self) -> NonNull<u8>;

    /// Refuses new accesses, and returns whether those under way have ended. Call it again until
    /// they have. After an error the memory may still be open, so the caller leaks it.
    fn try_revoke(&mut self) -> Result<bool>;
}

/// A port that datagrams are sent to, and the way there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RouteTarget {
    pub from: PortChoice,
    pub gid: Gid,
    pub lid: Lid,
    pub path: Path,
}

/// An address handle. It outlives every request that names it.
pub(crate) struct Route {
    pub target: RouteTarget,
    /// The fabric's own name for the route, such as a pointer or an index, read for each request.
    #[cfg_attr(not(feature = "verbs"), allow(dead_code, reason = "only a card uses it"))]
    pub token: usize,
    /// Frees what `token` names when dropped.
    pub _owner: Box<dyn Any + Send + Sync>,
}
