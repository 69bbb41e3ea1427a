//! InfiniBand, RoCE and iWARP cards, through libibverbs and librdmacm.

mod adapter;
mod chain;
mod cm;
mod completions;
mod context;
mod discovery;
mod driver;
mod ece;
mod flush;
mod fork;
mod gids;
mod handle;
mod mailbox;
mod memory;
mod namespace;
mod notices;
mod numa;
mod port;
mod probe;
mod query;
mod queue_pair;
mod queues;
mod quirks;
mod reorder;
mod route;
mod snapshot;
mod sys;
mod thread_domain;
mod timers;
mod watch;

use super::{
    Access, Driver, Exposure, Fabric, OpenOptions, PortChoice, Region, Route, RouteTarget,
    Selector, Sge, Site,
};
use crate::{
    Error, ErrorKind, Result,
    address::RemoteKey,
    info::{DeviceInfo, DeviceList, GidEntry, LinkLayer, PortInfo},
};
use context::Context;
use discovery::Cards;
use memory::{READ_ONLY, RELAXED, Registration, WRITABLE, remote_rights, writable_rights};
use port::Port;
use std::{ffi::c_void, net::IpAddr, os::fd::BorrowedFd, ptr::NonNull, sync::Arc, time::Instant};

/// Adds the cards to `list`, and what keeps any from being used.
pub(super) fn list(list: &mut DeviceList) {
    let contexts =
        Cards::find().map_or_else(|problem| vec![Err(problem)], |cards| cards.open(|_| true));
    for context in contexts {
        match context.and_then(|context| probe::describe(&context)) {
            Ok(device) => list.devices.push(device),
            Err(problem) => list.problems.push(problem),
        }
    }
}

/// The name of the card that has this IP address, if the connection manager knows one.
pub(super) fn owner_of(address: IpAddr) -> Option<String> {
    cm::owner_of(address)
}

/// Opens the card called `name`, if there is one.
pub(super) fn open(name: &str, options: &OpenOptions) -> Option<Result<Arc<dyn Fabric>>> {
    let context = match Cards::find() {
        Ok(cards) => cards.open(|present| present == name).pop()?,
        Err(absence) if absence.kind() == ErrorKind::NotFound => return None,
        Err(error) => Err(error),
    };
    Some(context.and_then(|context| Ok(Arc::new(Card::new(context, options)?) as _)))
}

struct Card {
    context: Arc<Context>,
    info: DeviceInfo,
    origin: cm::Origin,
    /// The GID that it was opened with. Its index changes if its address is removed and added again.
    gid: GidEntry,
}

impl Card {
    fn new(context: Arc<Context>, options: &OpenOptions) -> Result<Self> {
        let info = probe::describe(&context)?;
        let address =
            options.address.map(|ip| ip.to_canonical()).filter(|ip| !cm::is_this_host(*ip));
        let numbers = options.port.map_or(1..=context.attributes.phys_port_cnt, |port| port..=port);
        // Of several ports that will not do, an active one has the most telling error.
        let outcomes = numbers.map(|number| {
            let chosen = choose(&context, number, options.gid_index, address)?;
            if let Some(pkey) = options.site.pkey {
                Port::query(&context, number)?.pkey_index(pkey)?;
            }
            Ok::<_, Error>(chosen)
        });
        let (port, gid, ip) = outcomes
            .min_by_key(|outcome| {
                outcome.as_ref().err().map(|error| error.kind() == ErrorKind::PortDown)
            })
            .unwrap_or_else(|| {
                Err(Error::new(ErrorKind::NotFound, format!("{} has no port", context.name)))
            })?;
        let address = ip.filter(|_| options.gid_index.is_some()).or(address);
        Ok(Self { context, info, origin: cm::Origin { port, address, site: options.site }, gid })
    }

    /// `rights`, with relaxed ordering unless that is turned off.
    fn ordered(&self, rights: sys::ibv_access_flags) -> sys::ibv_access_flags {
        if self.origin.site.relaxed_ordering.unwrap_or(true) { rights | RELAXED } else { rights }
    }
}

/// Checks a port and picks its GID, which on RoCE is also an IP address.
fn choose(
    context: &Context,
    number: u8,
    gid_index: Option<u8>,
    address: Option<IpAddr>,
) -> Result<(PortChoice, GidEntry, Option<IpAddr>)> {
    let port = Port::query(context, number)?.active()?;
    let entry = if let Some(index) = gid_index {
        port.gid(index)?
    } else {
        let (table, address) = (port.gids(), address.filter(|_| port.is_roce()));
        let best = gids::best(&table, |ip| address.is_none_or(|address| address == ip));
        best.cloned().ok_or_else(|| {
            let wanted = address.map_or(String::new(), |address| format!(" for {address}"));
            gids::not_found(&format!("{port} has no GID{wanted}"), &table)
        })?
    };
    let ip = port.is_roce().then(|| entry.gid.to_ip());
    Ok((PortChoice { number, gid_index: entry.index }, entry, ip))
}

impl Fabric for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn default_port(&self) -> PortChoice {
        let PortChoice { number, gid_index } = self.origin.port;
        let moved = Port::query(&self.context, number).ok().and_then(|port| {
            let is_same = |entry: &GidEntry| entry.is_same_as(&self.gid);
            if port.gid(gid_index).is_ok_and(|entry| is_same(&entry)) {
                return None;
            }
            let table = port.gids();
            let best = || gids::best(&table, |_| self.origin.address.is_none());
            table.iter().find(|entry| is_same(entry)).or_else(best).map(|entry| entry.index)
        });
        PortChoice { number, gid_index: moved.unwrap_or(gid_index) }
    }

    fn choose_port(&self, number: u8, gid_index: Option<u8>) -> Result<PortChoice> {
        let address = self.origin.address.filter(|_| number == self.origin.port.number);
        Ok(choose(&self.context, number, gid_index, address)?.0)
    }

    fn ports(&self) -> Result<Vec<PortInfo>> {
        Ok(Port::all(&self.context)?.iter().map(Port::info).collect())
    }

    fn site(&self) -> Site {
        self.origin.site
    }

    fn has_fallen(&self, port: u8, since: Instant) -> bool {
        self.context.has_fallen(port, since)
    }

    fn place(&self, start: NonNull<u8>, len: usize) {
        self.context.node.inspect(|node| node.prefer(start, len));
    }

    fn allocate(&self, len: usize) -> Result<Box<dyn Region>> {
        let rights = self.ordered(writable_rights(&self.context));
        Ok(Box::new(Registration::with_rights(&self.context, len, rights)?))
    }

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<Box<dyn Region>> {
        let rights =
            self.ordered(if writable { writable_rights(&self.context) } else { READ_ONLY });
        // SAFETY: the caller's promise.
        Ok(Box::new(unsafe { Registration::new(&self.context, start, len, rights) }?))
    }

    fn register_dmabuf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<(Box<dyn Region>, RemoteKey)> {
        if self.context.quirks.reads_land_as_writes {
            // A READ's buffer is registered anew there, by an address that a dma-buf lacks.
            return Err(Error::unsupported(&self.info.name, "dma-buf registration"));
        }
        let region = Registration::of_dmabuf(&self.context, fd, offset, len, access)?;
        let key = Exposure::key(&region);
        Ok((Box::new(region), key))
    }

    unsafe fn expose(&self, span: Sge, access: Access) -> Result<Box<dyn Exposure>> {
        if access.contains(Access::ATOMIC) && !self.info.capabilities.atomics {
            return Err(Error::unsupported(&self.info.name, "atomics"));
        }
        let start = NonNull::new(span.as_ptr())
            .ok_or_else(|| Error::invalid("a window cannot be empty"))?;
        // Verbs grants remote writing only together with local writing.
        let rights = remote_rights(access) | WRITABLE;
        // SAFETY: the caller's promise.
        Ok(Box::new(unsafe { Registration::new(&self.context, start, span.len as usize, rights) }?))
    }

    fn route(&self, target: &RouteTarget) -> Result<Route> {
        route::route(&self.context, target)
    }

    fn routes_block(&self) -> bool {
        self.info.ports.iter().any(|port| port.link_layer != LinkLayer::InfiniBand)
    }

    fn driver(&self, selector: Arc<Selector>) -> Result<Box<dyn Driver>> {
        let manager = cm::Manager::new(&self.context, &selector, self.origin);
        let signals_all = !self.info.capabilities.selective_signalling;
        let (context, vector) = (&self.context, self.origin.site.completion_vector);
        Ok(Box::new(driver::CardDriver::new(context, &selector, manager, signals_all, vector)?))
    }

    fn raw_handles(&self) -> Option<[NonNull<c_void>; 2]> {
        Some([self.context.handle.raw().cast(), self.context.domain.raw().cast()])
    }
}
