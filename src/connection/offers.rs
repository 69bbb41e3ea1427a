//! The connection manager's listeners, at which a peer's queue pairs join its connections.

use super::token::Token;
use crate::{
    ErrorKind,
    address::{Gid, Mtu},
    fabric::{CmId, Fabric, PortChoice, Service, tcp::host_addresses},
    info::{FabricKind, GidEntry, GidKind, LinkLayer, PortInfo, PortState},
    poller::{Io, OwnerId},
    proto::connection::{Candidate, Hello},
};
use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

/// How long a card's addresses, and the refusal of one, are remembered.
const FRESH_FOR: Duration = Duration::from_secs(1);
const BACKLOG: usize = 4096;

struct Offer {
    member: u8,
    ip: IpAddr,
    /// With its port. `None` if the address is not that member's.
    listener: Option<(CmId, u16)>,
}

/// What is known of one card.
pub(super) struct Card {
    member: u8,
    ports: Vec<PortInfo>,
    addresses: Vec<IpAddr>,
    pub mtu: Mtu,
}

#[derive(Default)]
pub(super) struct Offers {
    offers: Vec<Offer>,
    cards: Vec<Card>,
    fresh_until: Option<Instant>,
    /// The last candidates lack one for want of descriptors or memory.
    pub is_exhausted: bool,
}

/// The IP addresses that a card's GIDs tell, and that reach beyond a link.
fn addresses_in(ports: &[PortInfo]) -> impl Iterator<Item = IpAddr> {
    let gids = ports.iter().flat_map(|port| &port.gids);
    let ips = gids.filter(|it| matches!(it.kind, GidKind::RoceV1 | GidKind::RoceV2));
    ips.map(|entry| entry.gid.to_ip()).filter(is_routable)
}

fn is_routable(ip: &IpAddr) -> bool {
    !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Card {
    fn of(member: u8, card: &dyn Fabric) -> Self {
        let ports = card.ports().unwrap_or_default();
        let mut addresses: Vec<_> = addresses_in(&ports).collect();
        let is_roce = card.info().capabilities.connect_by_address
            && ports.iter().all(|port| port.link_layer == LinkLayer::Ethernet);
        if !is_roce {
            // Its GIDs say nothing about IP addresses, so the host's are tried.
            addresses.extend(
                host_addresses()
                    .into_iter()
                    .map(|(ip, _)| ip)
                    .filter(|ip| is_routable(ip) && !ip.is_loopback()),
            );
        }
        addresses.sort_by_key(|ip| (ip.is_ipv6(), *ip));
        addresses.dedup();
        let active = ports.iter().filter(|port| port.state == PortState::Active);
        let mtu = active.map(|port| port.active_mtu).min().unwrap_or(Mtu::MAX);
        Self { member, ports, addresses, mtu }
    }

    /// The most leading bits that one of its addresses has in common with `peer`.
    pub fn nearness(&self, peer: IpAddr) -> u32 {
        let bits = |ip| u128::from_be_bytes(Gid::from(ip).to_bytes());
        self.addresses
            .iter()
            .map(|&own| (bits(own) ^ bits(peer)).leading_zeros())
            .max()
            .unwrap_or(0)
    }

    fn gids(&self, port: u8) -> impl Iterator<Item = &GidEntry> {
        self.ports.iter().filter(move |it| it.number == port).flat_map(|port| &port.gids)
    }

    pub fn gid_at(&self, PortChoice { number, gid_index }: PortChoice) -> Option<GidEntry> {
        self.gids(number).find(|entry| entry.index == gid_index).cloned()
    }

    pub fn index_of(&self, port: u8, gid: &GidEntry) -> Option<u8> {
        self.gids(port).find(|entry| entry.is_same_as(gid)).map(|entry| entry.index)
    }
}

impl Offers {
    /// Where `members` can be reached by a peer that has dialled `local`, best first.
    pub fn candidates(
        &mut self,
        io: &mut Io,
        owner: OwnerId,
        members: impl Iterator<Item = (u8, FabricKind)>,
        mut local: SocketAddr,
    ) -> Vec<Candidate> {
        self.refresh(io);
        self.is_exhausted = false;
        local.set_ip(local.ip().to_canonical());
        local.set_port(0);
        // Each with its rank, so that every card has a place before any has two.
        let mut ranked = Vec::new();
        for (member, fabric) in members {
            let (others, mtu) = match fabric {
                FabricKind::Verbs => {
                    let card = self.card(io, member);
                    (card.addresses.clone(), card.mtu)
                }
                _ => (Vec::new(), Mtu::MAX),
            };
            let dialled =
                if fabric == FabricKind::Verbs { local } else { (Ipv4Addr::LOCALHOST, 0).into() };
            let others =
                others.into_iter().filter(|&ip| ip != dialled.ip()).map(|ip| (ip, 0).into());
            let mut rank = 0;
            for at in std::iter::once(dialled).chain(others) {
                let Some(port) = self.port_at(io, owner, member, at) else { continue };
                let ip = if at == dialled { Ipv4Addr::UNSPECIFIED.into() } else { at.ip() };
                rank += usize::from(at != dialled);
                ranked.push((rank, Candidate { fabric, address: (ip, port).into(), mtu }));
            }
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, candidate)| candidate).take(Hello::MOST_CANDIDATES).collect()
    }

    fn refresh(&mut self, io: &Io) {
        if self.fresh_until.is_none_or(|until| until <= io.now()) {
            self.offers.retain(|offer| offer.listener.is_some());
            (self.cards, self.fresh_until) = (Vec::new(), Some(io.now() + FRESH_FOR));
        }
    }

    pub fn card(&mut self, io: &Io, member: u8) -> &Card {
        self.refresh(io);
        let known = self.cards.iter().position(|card| card.member == member).unwrap_or_else(|| {
            self.cards.push(Card::of(member, io.allocator.fabric().member(member)));
            self.cards.len() - 1
        });
        &self.cards[known]
    }

    fn port_at(&mut self, io: &mut Io, owner: OwnerId, member: u8, at: SocketAddr) -> Option<u16> {
        if let Some(known) = self.offers.iter().find(|it| (it.member, it.ip) == (member, at.ip())) {
            return known.listener.map(|(_, port)| port);
        }
        let listener =
            match io.with_member(member, |io| io.cm().listen(at, Service::Connected, BACKLOG)) {
                Ok(id) => {
                    io.cm().set_target(id, Token::Offers.target(owner));
                    Some((id, io.driver.cm_addresses(id).local.map_or(0, |local| local.port())))
                }
                Err(error) if error.kind() == ErrorKind::OutOfResources => {
                    self.is_exhausted = true;
                    return None;
                }
                Err(error) => {
                    crate::log::debug!(%error, "an address is not offered");
                    None
                }
            };
        self.offers.push(Offer { member, ip: at.ip(), listener });
        listener.map(|(_, port)| port)
    }

    /// The next request at any of them, with its private data.
    pub fn next_request(&mut self, io: &mut Io) -> Option<(CmId, Vec<u8>)> {
        self.offers.iter_mut().find_map(|offer| {
            loop {
                match io.cm().next(offer.listener?.0)? {
                    Ok(crate::fabric::CmEvent::Request { id, private_data }) => {
                        return Some((id, private_data));
                    }
                    Ok(_) => {}
                    Err(_) => io.cm().close(offer.listener.take()?.0),
                }
            }
        })
    }

    pub fn withdraw(&mut self, io: &mut Io) {
        let listeners = std::mem::take(self).offers.into_iter().filter_map(|offer| offer.listener);
        listeners.for_each(|(id, _)| io.cm().close(id));
    }
}
