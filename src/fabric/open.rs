//! Finds a device by name. This is the one place that knows which fabrics exist.

use super::{Fabric, composite::Composite, options::OpenOptions};
use crate::{
    Error, ErrorKind, Result,
    info::{DeviceInfo, DeviceList, GidKind, PortInfo, PortState},
};
use std::{cmp::Reverse, net::IpAddr, sync::Arc};

#[cfg(feature = "verbs")]
use super::verbs::owner_of;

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

/// The best card that opens, or else net, is the primary. The options are for that one.
fn open_all(options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    let mut cards = ranked(cards().devices, options.address);
    let mut failure = None;
    let found = cards.iter().enumerate().find_map(|(place, card)| {
        let opened = open_named(&card.name, options);
        Some((place, opened.map_err(|error| _ = failure.get_or_insert(error)).ok()?))
    });
    let primary = match (found, failure) {
        (Some((place, card)), _) => {
            cards.remove(place);
            card
        }
        (None, Some(error)) if options.narrow_the_choice() => return Err(error),
        (None, failure) => {
            failure.inspect(|error| crate::log::warn!(%error, "going without a card"));
            cards.clear();
            open_named(super::net::NAME, options)?
        }
    };
    let mut members = vec![primary];
    let others = cards.into_iter().filter(|card| card.capabilities.reliable_connected);
    for name in others.map(|card| card.name).chain([super::shm::NAME.into()]) {
        match open_named(&name, &OpenOptions::default()) {
            Ok(member) => members.push(member),
            Err(error) => crate::log::info!(%error, "connections go without a device"),
        }
    }
    Ok(Arc::new(Composite::new(members)))
}

/// The cards with an active port, best first.
fn ranked(mut cards: Vec<DeviceInfo>, address: Option<IpAddr>) -> Vec<DeviceInfo> {
    cards.retain(|card| active_ports(card).next().is_some());
    let owner = address.filter(|_| cards.len() > 1).and_then(owner_of);
    cards.sort_by_key(|card| {
        let has = &card.capabilities;
        Reverse((
            owner.as_ref() == Some(&card.name),
            has.reliable_connected,
            active_ports(card).any(reaches_beyond_its_link),
            has.connect_by_address,
            has.unreliable_datagram,
            active_ports(card).map(|port| port.rate).max(),
        ))
    });
    cards.truncate(MOST_CARDS);
    cards
}

fn active_ports(card: &DeviceInfo) -> impl Iterator<Item = &PortInfo> {
    card.ports.iter().filter(|port| port.state == PortState::Active)
}

/// A RoCE port whose interface has no IP address has only its link-local GIDs.
fn reaches_beyond_its_link(port: &PortInfo) -> bool {
    port.gids.iter().any(|entry| {
        !matches!(entry.kind, GidKind::RoceV1 | GidKind::RoceV2)
            || !matches!(entry.gid.to_ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
    })
}

#[cfg(not(feature = "verbs"))]
fn owner_of(_: IpAddr) -> Option<String> {
    None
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
