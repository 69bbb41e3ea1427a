//! Finds a device by name. This is the one place that knows which fabrics exist.

use super::{Fabric, composite::Composite, options::OpenOptions};
use crate::{
    Error, ErrorKind, Result,
    info::{DeviceInfo, DeviceList, PortState},
};
use std::sync::Arc;

/// With shm, as many members as an id has room for.
const MOST_CARDS: usize = 31;

pub(crate) fn list() -> DeviceList {
    let mut list = cards();
    list.devices.push(super::shm::info());
    list.devices.push(super::net::describe());
    list
}

fn cards() -> DeviceList {
    let mut list = DeviceList::default();
    #[cfg(feature = "verbs")]
    super::verbs::list(&mut list);
    #[cfg(not(feature = "verbs"))]
    list.problems.push(Error::new(
        ErrorKind::Unsupported,
        "no RDMA card: this program was built without verbline's feature `verbs`",
    ));
    list
}

/// Opens the named device, else the one in `VERBLINE_DEVICE`, else all that is here.
pub(crate) fn open(options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    let from_environment = || std::env::var("VERBLINE_DEVICE").ok().filter(|name| !name.is_empty());
    match options.name.clone().or_else(from_environment) {
        Some(name) => open_named(&name, options),
        None => open_all(options),
    }
}

fn open_named(name: &str, options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    if name == super::shm::NAME {
        return super::shm::open(options);
    }
    if name == super::net::NAME {
        return super::net::open(options);
    }
    #[cfg(feature = "verbs")]
    if let Some(card) = super::verbs::open(name, options) {
        return card;
    }
    Err(missing(name))
}

/// The first card with an active port, or else net, is the primary. The options are for that one.
fn open_all(options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    let is_active = |card: &DeviceInfo| card.ports.iter().any(|it| it.state == PortState::Active);
    let mut cards = cards().devices.into_iter().filter(is_active).take(MOST_CARDS);
    let primary = cards.next().map_or_else(|| super::net::NAME.into(), |card| card.name);
    let mut members = vec![open_named(&primary, options)?];
    let others = cards.filter(|card| card.capabilities.reliable_connected).map(|card| card.name);
    for name in others.chain([super::shm::NAME.into()]) {
        match open_named(&name, &OpenOptions::default()) {
            Ok(member) => members.push(member),
            Err(error) => crate::log::info!(%error, "connections go without a device"),
        }
    }
    Ok(Arc::new(Composite::new(members)))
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
