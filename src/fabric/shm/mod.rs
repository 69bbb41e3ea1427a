//! The shm fabric: queue pairs between one user's processes on one host.
//!
//! Drivers find each other by GID on abstract Unix sockets ([`control`]), and pass sealed memfds
//! over them. Two queue pairs share a [`link`], whose rings ([`ring`]) carry small messages and
//! name large ones in the sender's arenas ([`exports`]). `docs/wire/shm.md` has the layout.

mod backlog;
mod control;
mod driver;
mod errors;
mod exports;
mod exposure;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod groups;
mod info;
mod link;
mod peer;
mod receives;
mod record;
mod ring;
mod segment;

mod windows;

pub(super) use info::{NAME, info};

use super::{
    Access, Driver, Exposure, Fabric, OpenOptions, PortChoice, Region, Route, RouteTarget,
    Selector, Sge,
    soft::{PORT, PlainRegion, only_port},
};
use crate::{Result, info::DeviceInfo};
use exports::{Exports, UNSHARED};
use std::{ptr::NonNull, sync::Arc};

pub(super) fn open(options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    let fabric = Shm { info: info(), exports: Arc::new(Exports::new()?) };
    fabric.choose_port(options.port.unwrap_or(PORT.number), options.gid_index)?;
    Ok(Arc::new(fabric))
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
        only_port(NAME, number, gid_index)
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Region>> {
        Ok(Box::new(self.exports.allocate(len)?))
    }

    unsafe fn register(&self, start: NonNull<u8>, _: usize, _: bool) -> Result<Box<dyn Region>> {
        Ok(Box::new(PlainRegion { start, key: UNSHARED, _owner: () }))
    }

    unsafe fn expose(&self, span: Sge, access: Access) -> Result<Box<dyn Exposure>> {
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { exposure::ExposedWindow::new(&self.exports, span, access) }?))
    }

    fn route(&self, target: &RouteTarget) -> Result<Route> {
        Ok(Route { target: *target, token: 0, _owner: Box::new(()) })
    }

    fn shares_arenas(&self) -> bool {
        true
    }

    fn driver(&self, selector: Arc<Selector>) -> Result<Box<dyn Driver>> {
        Ok(Box::new(driver::ShmDriver::new(self.exports.clone(), selector)?))
    }
}
