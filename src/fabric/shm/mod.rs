//! The shm fabric: queue pairs between one user's processes on one host.
//!
//! Drivers find each other by GID on abstract Unix sockets ([`control`]), and pass sealed memfds
//! over them. Two queue pairs share a [`link`], whose rings ([`ring`]) carry small messages and
//! name large ones in the sender's arenas ([`exports`]). `docs/wire/shm.md` has the layout.

mod backlog;
mod control;
mod driver;
mod exports;
mod groups;
mod link;
mod peer;
mod receives;
mod record;
mod ring;
mod segment;

mod windows;

use super::{Access, Driver, Exposure, Fabric, OpenOptions, PortChoice, Region, Route};
use super::{RouteTarget, Selector, Sge};
use crate::{
    Error, ErrorKind, Result,
    address::{Lid, LocalKey, Mtu, PKey},
    info::{Capabilities, DeviceInfo, FabricKind, LinkLayer, PortInfo, PortState},
};
use exports::{Exports, UNSHARED};
use std::{ptr::NonNull, sync::Arc};

pub(super) const NAME: &str = "shm";
const PORT: PortChoice = PortChoice { number: 1, gid_index: 0 };

pub(super) fn info() -> DeviceInfo {
    DeviceInfo {
        name: NAME.into(),
        fabric: FabricKind::Shm,
        description: "shared memory between this user's processes on this host".into(),
        ports: vec![PortInfo {
            number: PORT.number,
            state: PortState::Active,
            link_layer: LinkLayer::Other,
            active_mtu: Mtu::MAX,
            lid: Lid::default(),
            subnet_manager_lid: Lid::default(),
            // Each poller draws a GID of its own.
            gids: Vec::new(),
            pkeys: vec![PKey::new(0xffff)],
        }],
        capabilities: Capabilities {
            reliable_connected: true,
            unreliable_connected: true,
            unreliable_datagram: true,
            connect_by_address: true,
            atomics: true,
            multicast: true,
            shared_receive_queues: true,
            selective_signalling: true,
            locks_memory: false,
            max_message_size: record::LARGEST_MESSAGE,
            max_queue_depth: 1 << 16,
            max_shared_queue_depth: 1 << 20,
            max_segments: 32,
            max_read_segments: 32,
            max_reads: 128,
        },
    }
}

pub(super) fn open(options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    let fabric = Shm { info: info(), exports: Arc::new(Exports::new()?) };
    fabric.choose_port(options.port.unwrap_or(PORT.number), options.gid_index)?;
    Ok(Arc::new(fabric))
}

fn broken_protocol(fault: ring::Fault) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the shm protocol: {fault}"))
}

struct Shm {
    info: DeviceInfo,
    exports: Arc<Exports>,
}

impl Fabric for Shm {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn default_port(&self) -> PortChoice {
        PORT
    }

    fn choose_port(&self, number: u8, gid_index: Option<u8>) -> Result<PortChoice> {
        let message = match (number, gid_index.unwrap_or(0)) {
            (1, 0) => return Ok(PORT),
            (1, index) => format!("shm has no GID index {index}: its only one is 0"),
            _ => format!("shm has no port {number}: its only one is 1"),
        };
        Err(Error::new(ErrorKind::NotFound, message))
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(self.exports.allocate(len)?))
    }

    unsafe fn register(&self, start: NonNull<u8>, _: usize, _: bool) -> Result<Box<dyn Region>> {
        Ok(Box::new(Unshared(start)))
    }

    unsafe fn expose(&self, span: Sge, access: Access) -> Result<Box<dyn Exposure>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { windows::Opening::new(&self.exports, span, access) }?))
    }

    fn route(&self, target: &RouteTarget) -> Result<Route> {
        Ok(Route { target: *target, token: 0, _owner: Box::new(()) })
    }

    fn driver(&self, selector: Arc<Selector>) -> Result<Box<dyn Driver>> {
        Ok(Box::new(driver::ShmDriver::new(self.exports.clone(), selector)?))
    }
}

/// The caller's own memory, which peers cannot map.
struct Unshared(NonNull<u8>);

// SAFETY: the pointer is only handed back.
unsafe impl Send for Unshared {}
// SAFETY: as above.
unsafe impl Sync for Unshared {}

impl Region for Unshared {
    fn start(&self) -> NonNull<u8> {
        self.0
    }

    fn key(&self) -> LocalKey {
        UNSHARED
    }
}
