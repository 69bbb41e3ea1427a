//! Address handles, multicast attachments, and the headers that datagrams arrive with.

use crate::{
    abi::{Ah, AhAttr, Gid, Pd, Qp, transport},
    handle::Handle,
    port::{Port, ROCE_V2},
    profile::{CARDS, Link, Profile},
    rules::{Rule, require},
    subnet,
    world::{JUNK, Outcome, Report, call, destroy, ensure},
};
use std::net::IpAddr;

pub const GRH_LEN: usize = 40;
pub const FIRST_MULTICAST_LID: u16 = 0xc000;
pub const MULTICAST_NUMBER: u32 = 0xff_ffff;

#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Port(Port),
    Group(Gid, u16),
    SubnetManager,
    /// Packets leave, and arrive nowhere.
    Nowhere,
}

/// A checked address vector.
#[derive(Clone, Copy)]
pub struct Route {
    pub from: Port,
    pub to: Destination,
    pub attributes: AhAttr,
    source: Gid,
    over_ipv4: bool,
}

impl Route {
    pub fn new(card: usize, attributes: AhAttr) -> Outcome<Self> {
        let AhAttr { grh, dlid, is_global, port_num, sl, .. } = attributes;
        let from = Port::new(card, port_num).ok_or(libc::EINVAL)?;
        let index = if is_global != 0 { grh.sgid_index.into() } else { 0 };
        let source = from.gid(index).ok_or(libc::ENODATA)?;
        let target = grh.dgid.ip();
        let has_gid = |port: &Port| port.gids().iter().any(|entry| entry.gid == grh.dgid);
        require!(sl < 16, Rule::Addressing, "service level {sl}");
        ensure(is_global != 0 || !from.profile().needs_grh, libc::EINVAL)?;
        let to = match from.profile().link {
            Link::InfiniBand if dlid == subnet::MANAGER_LID => {
                subnet::check_way_to_manager(attributes);
                Destination::SubnetManager
            }
            Link::InfiniBand if dlid >= FIRST_MULTICAST_LID => {
                require!(is_global != 0, Rule::Addressing, "multicast needs a global route");
                Destination::Group(grh.dgid, dlid)
            }
            Link::InfiniBand => {
                require!(dlid != 0, Rule::Addressing, "InfiniBand needs the peer's LID");
                from.neighbours()
                    .find(|port| port.lid() >> Port::LMC == dlid >> Port::LMC)
                    .filter(|port| is_global == 0 || has_gid(port))
                    .map_or(Destination::Nowhere, Destination::Port)
            }
            Link::Ethernet => {
                require!(is_global != 0, Rule::Addressing, "RoCE needs `is_global`");
                if target.is_multicast() {
                    Destination::Group(grh.dgid, 0)
                } else {
                    require!(grh.hop_limit > 1, Rule::Addressing, "hop limit {}", grh.hop_limit);
                    ensure(source.gid.ip().is_ipv4() == target.is_ipv4(), libc::EINVAL)?;
                    // No neighbour answers for an unknown address.
                    let port = from.neighbours().find(has_gid).ok_or(libc::ETIMEDOUT)?;
                    // Nothing comes back to an address of another namespace.
                    let routable =
                        source.gid_type == ROCE_V2 && from.addresses().contains(&source.gid.ip());
                    if routable || port == from {
                        Destination::Port(port)
                    } else {
                        Destination::Nowhere
                    }
                }
            }
            Link::Unspecified => {
                Destination::Port(from.neighbours().find(has_gid).ok_or(libc::EINVAL)?)
            }
            Link::Iwarp => return Err(libc::EOPNOTSUPP),
        };
        let over_ipv4 = source.gid_type == ROCE_V2 && target.is_ipv4();
        Ok(Self { from, to, attributes, source: source.gid, over_ipv4 })
    }

    pub fn has_header(&self) -> bool {
        self.attributes.is_global != 0 && self.from.profile().link != Link::Unspecified
    }

    /// What precedes a payload of `len` bytes in the receive buffer. Its junk starts with a 6, as
    /// an IPv6 header does.
    pub fn header(&self, len: usize) -> [u8; GRH_LEN] {
        let mut header = [JUNK as u8; GRH_LEN];
        let route = self.attributes.grh;
        if !self.has_header() {
            return header;
        }
        if let (true, IpAddr::V4(source), IpAddr::V4(target)) =
            (self.over_ipv4, self.source.ip(), route.dgid.ip())
        {
            // The IP, UDP, base transport and datagram headers, and the checksum behind.
            let [high, low] = (len as u16 + 52).to_be_bytes();
            let ip = &mut header[20..];
            ip[..12].copy_from_slice(&[
                0x45,
                route.traffic_class,
                high,
                low,
                0,
                0,
                0x40,
                0,
                route.hop_limit,
                17,
                0,
                0,
            ]);
            ip[12..16].copy_from_slice(&source.octets());
            ip[16..].copy_from_slice(&target.octets());
            let sum: u32 =
                ip.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
            let folded = (sum & 0xffff) + (sum >> 16);
            ip[10..12].copy_from_slice(&(!(folded + (folded >> 16)) as u16).to_be_bytes());
        } else {
            let first = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label;
            header[..4].copy_from_slice(&first.to_be_bytes());
            header[4..6].copy_from_slice(&(len as u16 + 24).to_be_bytes());
            header[6] = if self.from.profile().link == Link::Ethernet { 17 } else { 0x1b };
            header[7] = route.hop_limit;
            header[8..24].copy_from_slice(&self.source.0);
            header[24..].copy_from_slice(&route.dgid.0);
        }
        header
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(domain: Handle<Pd>, attributes: &AhAttr) -> Handle<Ah> {
    call(c"ibv_create_ah", |world| {
        let context = world.domains[domain];
        let card = world.working_card(context)?;
        ensure(CARDS[card].transports.contains(&transport::UD), libc::EOPNOTSUPP)?;
        let route = Route::new(card, *attributes)?;
        let handle = Handle::new(Ah { context, pd: domain, handle: 0 });
        world.routes.insert(handle, (domain, route));
        Ok(handle)
    })
    .or_value(Handle::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(handle: Handle<Ah>) -> i32 {
    destroy(c"ibv_destroy_ah", handle, |world| {
        world.routes.take(handle);
        let context = handle.read().context;
        let mut sends = world.queue_pairs.values().flat_map(|queue| &queue.sends);
        let in_use = world.working_card(context).is_ok() && sends.any(|send| send.ud.ah == handle);
        require!(!in_use, Rule::AddressOutlivesRequest, "an outstanding send names it");
        world.destroyed(context)
    })
    .or_errno()
}

/// RoCE has no multicast LIDs.
fn group(link: Link, gid: &Gid, lid: u16) -> Destination {
    Destination::Group(*gid, if link == Link::InfiniBand { lid } else { 0 })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(handle: Handle<Qp>, gid: &Gid, lid: u16) -> i32 {
    call(c"ibv_attach_mcast", |world| {
        let &Profile { multicast, link, .. } = world.queue_pairs[handle].profile();
        ensure(multicast, libc::EOPNOTSUPP)?;
        world.working_card(handle.read().context)?;
        let queue = &mut world.queue_pairs[handle];
        let lid_fits = link != Link::InfiniBand || (FIRST_MULTICAST_LID..0xffff).contains(&lid);
        ensure(
            queue.transport == transport::UD && gid.ip().is_multicast() && lid_fits,
            libc::EINVAL,
        )?;
        if !queue.groups.contains(&group(link, gid, lid)) {
            queue.groups.push(group(link, gid, lid));
        }
        Ok(())
    })
    .or_errno()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(handle: Handle<Qp>, gid: &Gid, lid: u16) -> i32 {
    destroy(c"ibv_detach_mcast", handle, |world| {
        let link = world.queue_pairs[handle].profile().link;
        let groups = &mut world.queue_pairs[handle].groups;
        let place = groups.iter().position(|&joined| joined == group(link, gid, lid));
        groups.remove(place.ok_or(libc::EINVAL)?);
        world.destroyed(handle.read().context)
    })
    .or_errno()
}
