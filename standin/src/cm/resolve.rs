//! From IP addresses to ports and paths: binding, resolving, listening and joining groups.

use super::{CONTEXTS, Event, Id, Manager, QKEY, Stage};
use crate::{
    abi::{AhAttr, CmId, Gid, GlobalRoute, IbAddr, JoinAttr, PathRecord, UdParam, cm_event},
    address::{FIRST_MULTICAST_LID, MULTICAST_NUMBER},
    handle::Handle,
    port::{Port, ROCE_V1},
    profile::Link,
    subnet,
    world::{Outcome, Report, call, ensure},
};
use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// # Safety
/// `address` is null, or points to an address as long as its family demands.
unsafe fn read_address(address: *const sockaddr) -> Outcome<SocketAddr> {
    ensure(!address.is_null(), libc::EINVAL)?;
    // SAFETY: the caller's promise.
    unsafe {
        match (*address).sa_family.into() {
            libc::AF_INET => {
                let four = address.cast::<sockaddr_in>().read_unaligned();
                Ok((four.sin_addr.s_addr.to_ne_bytes(), u16::from_be(four.sin_port)).into())
            }
            libc::AF_INET6 => {
                let six = address.cast::<sockaddr_in6>().read_unaligned();
                Ok((six.sin6_addr.s6_addr, u16::from_be(six.sin6_port)).into())
            }
            _ => Err(libc::EAFNOSUPPORT),
        }
    }
}

fn write_address(storage: &mut sockaddr_storage, address: SocketAddr) {
    let storage = std::ptr::from_mut(storage);
    let (four, six) = (storage.cast::<sockaddr_in>(), storage.cast::<sockaddr_in6>());
    // SAFETY: the storage is large and aligned enough for either kind.
    unsafe {
        (*four).sin_port = address.port().to_be();
        match address.ip() {
            IpAddr::V4(ip) => {
                ((*four).sin_family, (*four).sin_addr.s_addr) =
                    (libc::AF_INET as _, u32::from_ne_bytes(ip.octets()))
            }
            IpAddr::V6(ip) => {
                ((*six).sin6_family, (*six).sin6_addr.s6_addr) = (libc::AF_INET6 as _, ip.octets())
            }
        }
    }
}

/// The wildcard and the host's own loopback address belong to no card.
pub(super) fn is_cardless(ip: IpAddr) -> bool {
    ip.is_unspecified() || ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST
}

fn managed_ports() -> impl Iterator<Item = Port> {
    Port::all().filter(|port| port.profile().link != Link::Unspecified)
}

fn owner_of(ip: IpAddr) -> Option<Port> {
    managed_ports().find(|port| port.addresses().contains(&ip))
}

/// The port's address in the family of `like`.
fn address_of(port: Port, like: IpAddr) -> IpAddr {
    port.addresses()[usize::from(like.is_ipv6())]
}

/// The GID that stands for `port` in the family of `like`, and its index.
fn gid_of(port: Port, like: IpAddr) -> (Gid, u8) {
    let wanted = Gid::from(address_of(port, like));
    let gids = port.gids();
    let entry = gids.iter().find(|entry| entry.gid == wanted && entry.gid_type != ROCE_V1);
    let entry = entry.unwrap_or(&gids[0]);
    (entry.gid, entry.gid_index as u8)
}

impl Id {
    pub(super) fn is_iwarp(&self) -> bool {
        self.port.is_some_and(|port| port.profile().is_iwarp())
    }

    /// The way to the other end, once both ports are known, and its MTU.
    pub(super) fn path(&self) -> Outcome<(AhAttr, u32)> {
        let (Some(from), Some((remote, Some(to)))) = (self.port, self.remote) else {
            return Err(libc::EINVAL);
        };
        let mut attributes = address_vector(from, remote.ip(), gid_of(to, remote.ip()).0, to.lid());
        if from.profile().link == Link::InfiniBand {
            (attributes.is_global, attributes.grh) = (0, GlobalRoute::default());
        }
        Ok((attributes, from.mtu().min(to.mtu())))
    }

    /// Shows the caller what is known of the addresses.
    pub(super) fn publish(&self, handle: Handle<CmId>) {
        handle.update(|public| {
            let addresses = &mut public.route.addr;
            if let Some(local) = self.local {
                write_address(&mut addresses.src_addr_union, local);
            }
            if let Some((remote, _)) = self.remote {
                write_address(&mut addresses.dst_addr_union, remote);
            }
            let (Some(from), Some(local)) = (self.port, self.local) else { return };
            (public.verbs, public.port_num) = (CONTEXTS[from.card], from.number);
            let to = self.remote.and_then(|(_, port)| port);
            let [sgid, dgid] = [Some(from), to]
                .map(|port| port.map(|port| gid_of(port, local.ip()).0).unwrap_or_default());
            addresses.addr = IbAddr { sgid, dgid, pkey: 0xffff };
            if let (Some(to), Stage::RouteResolved | Stage::Asked) = (to, self.stage) {
                let (slid, dlid, mtu) =
                    (from.lid().to_be(), to.lid().to_be(), from.mtu().min(to.mtu()) as u8);
                let record = PathRecord {
                    dgid,
                    sgid,
                    dlid,
                    slid,
                    mtu,
                    pkey: 0xffff,
                    hop_limit: 64,
                    ..PathRecord::default()
                };
                (public.route.path_rec, public.route.num_paths) = (Handle::new(record), 1);
            }
        });
    }
}

fn address_vector(from: Port, like: IpAddr, dgid: Gid, dlid: u16) -> AhAttr {
    let sgid_index = gid_of(from, like).1;
    let grh = GlobalRoute { dgid, sgid_index, hop_limit: 64, ..GlobalRoute::default() };
    AhAttr { grh, dlid, is_global: 1, port_num: from.number, ..AhAttr::default() }
}

impl Manager {
    fn bind(&mut self, handle: Handle<CmId>, mut address: SocketAddr) -> Outcome {
        let datagram = self.ids[handle].datagram;
        ensure(self.ids[handle].local.is_none(), libc::EINVAL)?;
        let port = owner_of(address.ip());
        ensure(port.is_some() || is_cardless(address.ip()), libc::EADDRNOTAVAIL)?;
        if address.port() == 0 {
            self.ports_made = (self.ports_made + 1) % 28_000;
            address.set_port(32_768 + self.ports_made);
        }
        let rivals = self.ids.values().filter(|id| id.owns_address && id.datagram == datagram);
        let clashes = |local: SocketAddr| {
            let either_is_wild = local.ip().is_unspecified() || address.ip().is_unspecified();
            local.port() == address.port() && (local.ip() == address.ip() || either_is_wild)
        };
        ensure(!rivals.filter_map(|id| id.local).any(clashes), libc::EADDRINUSE)?;
        let id = &mut self.ids[handle];
        (id.local, id.port, id.owns_address) = (Some(address), port, true);
        id.publish(handle);
        Ok(())
    }

    fn resolve(
        &mut self,
        handle: Handle<CmId>,
        source: Option<SocketAddr>,
        remote: SocketAddr,
    ) -> Outcome {
        if self.id_at(handle, Stage::Idle)?.local.is_none() {
            let wildcard = if remote.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                IpAddr::from(Ipv6Addr::UNSPECIFIED)
            };
            self.bind(handle, source.unwrap_or((wildcard, 0).into()))?;
        }
        if self.resolutions_to_miss > 0 {
            self.resolutions_to_miss -= 1;
            self.tell(Event::new(handle, cm_event::ADDR_ERROR, -libc::ETIMEDOUT));
            return Ok(());
        }
        let id = &mut self.ids[handle];
        let local = id.local.as_mut().expect("it is bound");
        ensure(local.is_ipv4() == remote.is_ipv4(), libc::EINVAL)?;
        // As in the kernel, an address of this host is reached from the card that has it.
        let from = id.port.or(owner_of(remote.ip())).or(managed_ports().next());
        let from = from.ok_or(libc::ENODEV)?;
        let to = if is_cardless(remote.ip()) { Some(from) } else { owner_of(remote.ip()) };
        let to = to.filter(|to| to.profile().link == from.profile().link);
        if to.is_none() && !remote.ip().is_multicast() {
            self.tell(Event::new(handle, cm_event::ADDR_ERROR, -libc::EHOSTUNREACH));
            return Ok(());
        }
        // The kernel also gives a caller of this host that has no card the loopback address.
        let loopback: IpAddr =
            if remote.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        let is_loopback = id.port.is_none() && is_cardless(remote.ip());
        local.set_ip(if is_loopback { loopback } else { address_of(from, remote.ip()) });
        (id.port, id.remote, id.stage) = (Some(from), Some((remote, to)), Stage::AddressResolved);
        id.publish(handle);
        self.tell(Event::new(handle, cm_event::ADDR_RESOLVED, 0));
        Ok(())
    }

    fn join(&mut self, handle: Handle<CmId>, group: IpAddr, context: usize) -> Outcome {
        let id = &mut self.ids[handle];
        let from = id.port.filter(|_| id.datagram && group.is_multicast()).ok_or(libc::EINVAL)?;
        ensure(from.profile().multicast, libc::ENOSYS)?;
        id.groups.push(group);
        let place = self.groups.iter().position(|&known| known == group).unwrap_or_else(|| {
            self.groups.push(group);
            self.groups.len() - 1
        });
        let (mut gid, mut lid) = (Gid::from(group), 0);
        if from.profile().link == Link::InfiniBand {
            gid.0[..6].copy_from_slice(&subnet::GROUP_PREFIX);
            lid = FIRST_MULTICAST_LID + place as u16;
        }
        let mut ah_attr = address_vector(from, group, gid, lid);
        if lid != 0 {
            subnet::set_group_path(&mut ah_attr);
        }
        let ud = UdParam {
            private_data: context,
            private_data_len: 0,
            ah_attr,
            qp_num: MULTICAST_NUMBER,
            qkey: QKEY,
        };
        self.tell(Event::new(handle, cm_event::MULTICAST_JOIN, 0).with_datagram(ud));
        Ok(())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(handle: Handle<CmId>, address: *const sockaddr) -> i32 {
    // SAFETY: the function's contract.
    let address = unsafe { read_address(address) };
    call(c"rdma_bind_addr", |world| world.manager.bind(handle, address?)).or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(handle: Handle<CmId>, _backlog: i32) -> i32 {
    call(c"rdma_listen", |world| {
        let id = world.manager.id_at(handle, Stage::Idle)?;
        ensure(id.local.is_some(), libc::EINVAL).map(|()| id.stage = Stage::Listening)
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addr(
    handle: Handle<CmId>,
    source: *const sockaddr,
    remote: *const sockaddr,
    _timeout: i32,
) -> i32 {
    // SAFETY: the function's contract.
    let (source, remote) = unsafe { (read_address(source).ok(), read_address(remote)) };
    call(c"rdma_resolve_addr", |world| world.manager.resolve(handle, source, remote?))
        .or_minus_one()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_route(handle: Handle<CmId>, _timeout: i32) -> i32 {
    call(c"rdma_resolve_route", |world| {
        let id = world.manager.id_at(handle, Stage::AddressResolved)?;
        id.path()?;
        id.stage = Stage::RouteResolved;
        id.publish(handle);
        world.manager.tell(Event::new(handle, cm_event::ROUTE_RESOLVED, 0));
        Ok(())
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast(
    handle: Handle<CmId>,
    group: *const sockaddr,
    context: usize,
) -> i32 {
    // SAFETY: the function's contract.
    let group = unsafe { read_address(group) };
    call(c"rdma_join_multicast", |world| world.manager.join(handle, group?.ip(), context))
        .or_minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast_ex(
    handle: Handle<CmId>,
    asked: &JoinAttr,
    context: usize,
) -> i32 {
    const ADDRESS_AND_FLAGS: u32 = 3;
    // SAFETY: the function's contract.
    let group = unsafe { read_address(asked.addr) };
    call(c"rdma_join_multicast_ex", |world| {
        ensure(asked.comp_mask == ADDRESS_AND_FLAGS && asked.join_flags < 2, libc::EINVAL)?;
        world.manager.join(handle, group?.ip(), context)
    })
    .or_minus_one()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(handle: Handle<CmId>, group: *const sockaddr) -> i32 {
    // SAFETY: the function's contract.
    let group = unsafe { read_address(group) };
    call(c"rdma_leave_multicast", |world| {
        let (group, groups) = (group?.ip(), &mut world.manager.ids[handle].groups);
        groups
            .remove(groups.iter().position(|&joined| joined == group).ok_or(libc::EADDRNOTAVAIL)?);
        Ok(())
    })
    .or_minus_one()
}
