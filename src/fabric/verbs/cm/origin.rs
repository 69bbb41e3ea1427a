//! Picks the source address that makes a route start at this device.

use super::{
    super::{
        context::Context,
        gids::{self, Family},
        port::Port,
    },
    id::Channel,
};
use crate::{
    Result,
    fabric::{
        CmId, PortChoice, Selector, Service, Site,
        tcp::{host_addresses, routed_source},
    },
    info::GidEntry,
};
use rustix::net::netdevice::name_to_index;
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6},
    os::unix::net::UnixDatagram,
    sync::Arc,
};

/// Where the user opened the device.
#[derive(Clone, Copy)]
pub(in super::super) struct Origin {
    pub port: PortChoice,
    /// Set if the user chose it, by itself or by its GID.
    pub address: Option<IpAddr>,
    pub site: Site,
}

/// Whether an address stands for this host, and so for no device in particular.
pub(in super::super) fn is_this_host(ip: IpAddr) -> bool {
    ip.is_unspecified() || ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}

/// The name of the card that has this IP address.
pub(in super::super) fn owner_of(ip: IpAddr) -> Option<String> {
    let channel = Channel::new(&Arc::new(Selector::new().ok()?)).ok()?;
    let mut id = channel.create_id(CmId(0), Service::Connected).ok()?;
    id.bind(SocketAddr::new(ip, 0)).ok()?;
    id.device()
}

impl Origin {
    /// The source to bind, if one is known, and the address to resolve. `binds_here` tells whether
    /// a local address belongs to this device.
    pub(super) fn ends(
        &self,
        context: &Context,
        mut peer: SocketAddr,
        mut binds_here: impl FnMut(SocketAddr) -> bool,
    ) -> Result<(Option<SocketAddr>, SocketAddr)> {
        peer.set_ip(peer.ip().to_canonical());
        let port = Port::query(context, self.port.number)?.active()?;
        let chosen = self.address.filter(|address| address.is_ipv4() == peer.is_ipv4());
        let source = if port.is_roce() {
            Some(roce_source(&port, chosen, &mut peer)?)
        } else {
            // Its GIDs say nothing about IP addresses, so the host's are tried in turn.
            let own = || host_addresses().into_iter().map(|(ip, _)| ip);
            let candidates = || routed_source(peer).into_iter().chain(own());
            let fits = |&ip: &IpAddr| Family::of(ip) == Family::of(peer.ip()) && !ip.is_loopback();
            chosen.or_else(|| candidates().filter(fits).find(|&ip| binds_here(scoped(ip, peer))))
        };
        if let Some(source) = source.filter(|_| is_this_host(peer.ip())) {
            // The loopback interface has no card, but a card reaches its own address.
            peer.set_ip(source);
        }
        Ok((source.map(|source| scoped(source, peer)), peer))
    }
}

/// Also gives `peer` the scope that a link-local source needs.
fn roce_source(port: &Port<'_>, chosen: Option<IpAddr>, peer: &mut SocketAddr) -> Result<IpAddr> {
    let table = port.gids();
    // The kernel's routes tell one VLAN of a port from another.
    let entry_of = |ip: IpAddr| table.iter().find(|entry| entry.gid.to_ip() == ip);
    let entry = (chosen.or_else(|| routed_source(*peer)).and_then(entry_of))
        .or_else(|| gids::best_towards(&table, peer.ip()))
        .ok_or_else(|| {
            gids::not_found(&format!("{port} has no address of the kind of {}", peer.ip()), &table)
        })?;
    let source = entry.gid.to_ip();
    if let SocketAddr::V6(peer) = peer
        && peer.scope_id() == 0
        && Family::of(source) == Family::LinkLocal
    {
        peer.set_scope_id(interface_index(entry).unwrap_or(0));
    }
    Ok(source)
}

fn scoped(source: IpAddr, peer: SocketAddr) -> SocketAddr {
    match (source, peer) {
        (IpAddr::V6(source), SocketAddr::V6(peer)) => {
            SocketAddrV6::new(source, 0, 0, peer.scope_id()).into()
        }
        _ => SocketAddr::new(source, 0),
    }
}

fn interface_index(entry: &GidEntry) -> Option<u32> {
    name_to_index(UnixDatagram::unbound().ok()?, entry.interface.as_deref()?).ok()
}
