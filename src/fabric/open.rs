//! Finds a device by name. This is the one place that knows which fabrics exist.

use super::{Fabric, composite::Composite, environment::Environment, options::OpenOptions};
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
    if let Some(level @ 16..) = options.site.service_level {
        return Err(Error::invalid(format!("a service level is from 0 to 15, not {level}")));
    }
    let environment = Environment::read();
    let of_site = environment.options()?;
    let for_cards = options.or(&of_site);
    match for_cards.name.as_deref() {
        Some(super::shm::NAME) => super::shm::open(options),
        Some(super::net::NAME) => super::net::open(options),
        Some(name) => open_card(name, &for_cards).map_err(|error| environment.blame(error)),
        None => {
            let for_others = OpenOptions { site: for_cards.site, ..of_site };
            let cards = open_cards(&for_cards, &for_others);
            let mut members = cards.map_err(|error| environment.blame(error))?;
            if members.is_empty() {
                members.push(super::net::open(options)?);
            }
            members.extend(or_go_without(super::shm::open(&OpenOptions::default())));
            Ok(Arc::new(Composite::new(members)))
        }
    }
}

#[cfg_attr(not(feature = "verbs"), allow(unused_variables, reason = "only a card has options"))]
fn open_card(name: &str, options: &OpenOptions) -> Result<Arc<dyn Fabric>> {
    #[cfg(feature = "verbs")]
    if let Some(card) = super::verbs::open(name, options) {
        return card;
    }
    Err(missing(name))
}

fn or_go_without(member: Result<Arc<dyn Fabric>>) -> Option<Arc<dyn Fabric>> {
    member.inspect_err(|error| crate::log::info!(%error, "connections go without a device")).ok()
}

/// The cards of the default device. The first is the best that opens with `options`.
fn open_cards(options: &OpenOptions, for_others: &OpenOptions) -> Result<Vec<Arc<dyn Fabric>>> {
    let present = cards().devices;
    let mut cards = match &options.cards {
        Some(names) => named(present, names)?,
        None => ranked(present, options.address),
    };
    cards.truncate(MOST_CARDS);
    let mut failure = None;
    let found = cards.iter().enumerate().find_map(|(place, card)| {
        let opened = open_card(&card.name, options);
        Some((place, opened.map_err(|error| _ = failure.get_or_insert(error)).ok()?))
    });
    let (place, primary) = match (found, failure) {
        (Some(found), _) => found,
        (None, Some(error)) if options.narrow_the_choice() => return Err(error),
        (None, failure) => {
            failure.inspect(|error| crate::log::warn!(%error, "going without a card"));
            return Ok(Vec::new());
        }
    };
    cards.remove(place);
    let others = cards.iter().filter(|card| card.capabilities.reliable_connected);
    let others = others.filter_map(|card| or_go_without(open_card(&card.name, for_others)));
    Ok([primary].into_iter().chain(others).collect())
}

/// The cards with these names, in their order and each once.
fn named(mut present: Vec<DeviceInfo>, names: &[String]) -> Result<Vec<DeviceInfo>> {
    if let Some(name) = names.iter().find(|&name| present.iter().all(|card| card.name != *name)) {
        return Err(missing(name));
    }
    let place = |card: &DeviceInfo| names.iter().position(|name| *name == card.name);
    present.retain(|card| place(card).is_some());
    present.sort_by_key(place);
    Ok(present)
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
