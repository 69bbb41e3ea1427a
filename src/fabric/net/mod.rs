//! The net fabric: connected queue pairs on TCP, datagrams on UDP, groups on IP multicast.
//!
//! A GID is an IP address and a LID is a port. `docs/net.md` says how it behaves, and
//! `docs/wire/net.md` what it sends.

pub(crate) mod datagram;
mod driver;
mod engine;
mod interface;
mod medium;
mod message;
mod numbers;
mod options;
mod output;
mod receives;
mod sends;
mod sockets;
pub(crate) mod stream;
mod windows;

use super::{
    Access, Driver, Exposure, Fabric, Mapping, OpenOptions, PortChoice, Region, Route, RouteTarget,
    Selector, Sge,
};
use crate::{
    Error, ErrorKind, Result,
    address::{Lid, LocalKey, PKey},
    info::{
        Capabilities, DeviceInfo, FabricKind, GidEntry, GidKind, LinkLayer, PortInfo, PortState,
    },
};
use engine::Choice;
use interface::Interface;
use std::{ptr::NonNull, sync::Arc};
use stream::frame::{MAX_MESSAGE, MAX_READS};
use windows::Windows;

pub(super) const NAME: &str = "net";
const PORT: PortChoice = PortChoice { number: 1, gid_index: 0 };

struct Net {
    info: DeviceInfo,
    interface: Interface,
    engine: Choice,
    windows: Arc<Windows>,
}

/// The device as it would open now. A bad `VERBLINE_ADDRESS` is left for opening to report.
pub(super) fn describe() -> DeviceInfo {
    info(&Interface::choose(None).unwrap_or_else(|_| Interface::loopback()), &Choice::probe())
}

pub(super) fn open(options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    let (interface, engine) = (Interface::choose(options.address)?, Choice::probe());
    let net = Net { info: info(&interface, &engine), interface, engine, windows: Arc::default() };
    net.choose_port(options.port.unwrap_or(PORT.number), options.gid_index)?;
    Ok(Arc::new(net))
}

fn info(interface: &Interface, engine: &Choice) -> DeviceInfo {
    let gid = GidEntry {
        index: PORT.gid_index,
        gid: interface.ip.into(),
        kind: GidKind::Other,
        interface: interface.name.clone(),
    };
    let port = PortInfo {
        number: PORT.number,
        state: PortState::Active,
        link_layer: LinkLayer::Other,
        active_mtu: interface.mtu,
        lid: Lid::default(),
        subnet_manager_lid: Lid::default(),
        gids: vec![gid],
        pkeys: vec![PKey::new(0xffff)],
    };
    let capabilities = Capabilities {
        reliable_connected: true,
        unreliable_connected: true,
        unreliable_datagram: true,
        connect_by_address: true,
        atomics: true,
        multicast: true,
        shared_receive_queues: true,
        selective_signalling: true,
        locks_memory: false,
        max_message_size: MAX_MESSAGE,
        max_queue_depth: 1 << 16,
        max_shared_queue_depth: 1 << 20,
        max_segments: 32,
        max_read_segments: 32,
        max_reads: MAX_READS,
    };
    let (name, description) = (NAME.into(), engine.description());
    DeviceInfo { name, fabric: FabricKind::Net, description, ports: vec![port], capabilities }
}

/// The kernel copies to and from any memory, so registering is only bookkeeping.
struct PlainRegion {
    start: NonNull<u8>,
    _mapping: Option<Mapping>,
}

// SAFETY: the region only tells the address, and never follows it.
unsafe impl Send for PlainRegion {}
// SAFETY: as above.
unsafe impl Sync for PlainRegion {}

impl Region for PlainRegion {
    fn start(&self) -> NonNull<u8> {
        self.start
    }

    fn key(&self) -> LocalKey {
        LocalKey::new(1)
    }
}

impl Fabric for Net {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn default_port(&self) -> PortChoice {
        PORT
    }

    fn choose_port(&self, number: u8, gid_index: Option<u8>) -> Result<PortChoice> {
        let gid_index = gid_index.unwrap_or(PORT.gid_index);
        if (PortChoice { number, gid_index }) == PORT {
            return Ok(PORT);
        }
        let message = format!(
            "net has no port {number} with GID index {gid_index}, only port 1 with index 0. \
             Choose its address with VERBLINE_ADDRESS"
        );
        Err(Error::new(ErrorKind::NotFound, message))
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Region>> {
        let mapping = Mapping::new(len)?;
        Ok(Box::new(PlainRegion { start: mapping.start(), _mapping: Some(mapping) }))
    }

    unsafe fn register(&self, start: NonNull<u8>, _: usize, _: bool) -> Result<Box<dyn Region>> {
        Ok(Box::new(PlainRegion { start, _mapping: None }))
    }

    unsafe fn expose(&self, span: Sge, access: Access) -> Result<Box<dyn Exposure>> {
        self.windows.expose(span, access)
    }

    fn route(&self, target: &RouteTarget) -> Result<Route> {
        if !target.gid.is_multicast() {
            self.interface.expect_to_reach(target.gid.to_ip())?;
        }
        Ok(Route { target: *target, token: 0, _owner: Box::new(()) })
    }

    fn driver(&self, selector: Arc<Selector>) -> Result<Box<dyn Driver>> {
        Ok(Box::new(driver::NetDriver::new(self, selector)?))
    }
}
