//! Finds a device by name. This is the one place that knows which fabrics exist.

use super::{Fabric, options::OpenOptions};
use crate::{
    Error, ErrorKind, Result,
    info::{DeviceList, FabricKind, PortState},
};
use std::sync::Arc;

pub(crate) fn list() -> DeviceList {
    let mut list = DeviceList::default();
    #[cfg(feature = "verbs")]
    super::verbs::list(&mut list);
    #[cfg(not(feature = "verbs"))]
    list.problems.push(Error::new(
        ErrorKind::Unsupported,
        "no RDMA card: this program was built without verbline's feature `verbs`",
    ));
    list.devices.push(super::shm::info());
    list.devices.push(super::net::describe());
    list
}

/// Opens the named device, else the one in `VERBLINE_DEVICE`, else the best one here.
pub(crate) fn open(options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    let from_environment = || std::env::var("VERBLINE_DEVICE").ok().filter(|name| !name.is_empty());
    let name = options.name.clone().or_else(from_environment).unwrap_or_else(default_name);
    if name == super::shm::NAME {
        return super::shm::open(options);
    }
    if name == super::net::NAME {
        return super::net::open(options);
    }
    #[cfg(feature = "verbs")]
    if let Some(card) = super::verbs::open(&name, options) {
        return card;
    }
    Err(missing(&name))
}

fn default_name() -> String {
    let card = list().devices.into_iter().find(|device| {
        device.fabric == FabricKind::Verbs
            && device.ports.iter().any(|port| port.state == PortState::Active)
    });
    card.map_or_else(|| super::net::NAME.into(), |card| card.name)
}

fn missing(name: &str) -> Error {
    let DeviceList { devices, problems } = list();
    let names: Vec<_> = devices.iter().map(|device| device.name.as_str()).collect();
    let mut message = format!("there is no device named {name:?}. Present: {}", names.join(", "));
    for problem in problems {
        message += &format!(" ({problem})");
    }
    Error::new(ErrorKind::NotFound, message)
}
