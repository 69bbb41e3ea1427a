//! The net fabric: connected queue pairs on TCP, datagrams on UDP, groups on IP multicast.
//!
//! A GID is an IP address and a LID is a port. `docs/net.md` says how it behaves, and
//! `docs/wire/net.md` what it sends.

mod atomic_copy;
pub(crate) mod datagram;
mod driver;
mod engine;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod interface;
mod message;
mod numbers;
mod output;
mod receives;
#[cfg(any(test, fuzzing))]
mod rig;
mod sends;
mod sockets;
pub(crate) mod stream;
#[cfg(test)]
mod tests;
mod transport;
mod windows;

use super::{
    Access, Driver, Exposure, Fabric, Mapping, OpenOptions, PortChoice, Region, Route, RouteTarget,
    Selector, Sge,
    soft::{PORT, PlainRegion, device_info, only_port},
};
use crate::{
    Result,
    address::LocalKey,
    info::{DeviceInfo, FabricKind, GidEntry, GidKind},
};
use engine::Engine;
use interface::Interface;
use std::{net::SocketAddr, ptr::NonNull, sync::Arc};
use stream::frame::MAX_MESSAGE;
use windows::Windows;

pub(super) const NAME: &str = "net";
/// The kernel copies to and from any memory, so there is nothing for a key to tell.
const KEY: LocalKey = LocalKey::new(1);

struct Net {
    info: DeviceInfo,
    interface: Interface,
    engine: Engine,
    windows: Arc<Windows>,
}

/// The device as it would open now. A bad `VERBLINE_ADDRESS` is left for opening to report.
pub(super) fn describe() -> DeviceInfo {
    info(&Interface::choose(None).unwrap_or_else(|_| Interface::loopback()), &Engine::probe())
}

pub(super) fn open(options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    let (interface, engine) = (Interface::choose(options.address)?, Engine::probe());
    let net = Net { info: info(&interface, &engine), interface, engine, windows: Arc::default() };
    net.choose_port(options.port.unwrap_or(PORT.number), options.gid_index)?;
    Ok(Arc::new(net))
}

fn info(interface: &Interface, engine: &Engine) -> DeviceInfo {
    let gid = GidEntry {
        index: PORT.gid_index,
        gid: interface.ip.into(),
        kind: GidKind::Other,
        interface: interface.name.clone(),
    };
    device_info(FabricKind::Net, engine.description(), (interface.mtu, Some(gid)), MAX_MESSAGE)
}

impl Net {
    fn new_driver(&self, selector: Arc<Selector>) -> Result<driver::NetDriver> {
        driver::NetDriver::new(self.interface.clone(), &self.engine, self.windows.clone(), selector)
    }
}

impl Fabric for Net {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn source(&self) -> Option<SocketAddr> {
        self.interface.source()
    }

    fn default_port(&self) -> PortChoice {
        PORT
    }

    fn choose_port(&self, number: u8, gid_index: Option<u8>) -> Result<PortChoice> {
        only_port(NAME, number, gid_index)
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Region>> {
        let mapping = Mapping::new(len)?;
        Ok(Box::new(PlainRegion { start: mapping.start(), key: KEY, _owner: mapping }))
    }

    unsafe fn register(&self, start: NonNull<u8>, _: usize, _: bool) -> Result<Box<dyn Region>> {
        Ok(Box::new(PlainRegion { start, key: KEY, _owner: () }))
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
        Ok(Box::new(self.new_driver(selector)?))
    }
}
