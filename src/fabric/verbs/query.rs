//! Reads a port's state and tables.
//!
//! A query can wait for the firmware or for the kernel's network lock, so none runs under a lock of
//! ours. There the last reading serves, and the next is made as soon as the lock is left.

use super::{
    context::{Context, limit},
    handle::{Plain, check, is_unsupported},
    namespace::{interface_name, is_foreign},
    snapshot::{ETHERNET, Known, RawGid, Snapshot, TableEntry, to_gid},
    sys::{ibv_port_state::*, *},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Gid, PKey},
    defer,
    info::PortState,
};
use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

/// Not every card has an event for every change, so a reading that is used at this age is renewed.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// How much of a port to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Care {
    Quick,
    /// It waits for a change of link that is under way.
    Settled,
    /// It also trusts no table that it has read before.
    Whole,
}

impl Context {
    fn known(&self, port: u8) -> Result<&Known> {
        self.ports.get(usize::from(port).wrapping_sub(1)).ok_or_else(|| {
            let count = self.ports.len();
            let message = format!("{} has no port {port}: its ports are 1 to {count}", self.name);
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The port as it is now or, under a lock, as it was last seen.
    pub fn snapshot(&self, port: u8, care: Care) -> Result<Snapshot> {
        if !defer::is_locked() {
            return self.read_port(port, care);
        }
        self.notices.failure().map_or(Ok(()), Err)?;
        let last = self.known(port)?.0.lock().last.clone();
        let is_good = |(last, at): &(Snapshot, Instant)| {
            last.state() == PortState::Active && at.elapsed() < FRESH_FOR
        };
        if !last.as_ref().is_some_and(is_good) {
            self.read_port_soon(port);
        }
        let unread =
            || Error::new(ErrorKind::PortDown, format!("port {port} has not answered yet"));
        last.map(|(last, _)| last).ok_or_else(unread)
    }

    /// As `Fabric::has_fallen`.
    pub fn has_fallen(&self, port: u8, since: Instant) -> bool {
        self.read_events();
        self.read_port_soon(port);
        let Ok(record) = self.known(port).map(|known| known.0.lock()) else { return false };
        record.seen_down_at.is_some_and(|at| at >= since)
            || record.last.as_ref().is_some_and(|(last, _)| last.state() != PortState::Active)
    }

    /// Takes an event of a port.
    pub fn note_change(&self, port: u8, has_fallen: bool) {
        let Ok(mut record) = self.known(port).map(|known| known.0.lock()) else { return };
        (record.events, record.has_pkeys) = (record.events + 1, false);
        if has_fallen {
            record.seen_down_at = Some(Instant::now());
            record.last.iter_mut().for_each(|(last, _)| last.attributes.state = IBV_PORT_DOWN);
        }
        drop(record);
        self.read_port_soon(port);
    }

    fn read_port_soon(&self, port: u8) {
        let Ok(known) = self.known(port) else { return };
        let is_queued = defer::is_locked() && std::mem::replace(&mut known.0.lock().is_due, true);
        if is_queued || self.handle.is_inherited() {
            return;
        }
        let this = self.this.clone();
        // A card that does not answer is reported by whatever uses it next.
        defer::until_unlocked(move || {
            _ = this.upgrade().map(|it| it.read_port(port, Care::Settled))
        });
    }

    fn read_port(&self, port: u8, care: Care) -> Result<Snapshot> {
        debug_assert!(!defer::is_locked());
        let known = &self.known(port)?.0;
        let (events, last, has_pkeys) = {
            let mut record = known.lock();
            record.is_due = false;
            let last = record.last.as_ref().filter(|_| care != Care::Whole);
            (record.events, last.map(|(last, _)| last.clone()), record.has_pkeys)
        };
        if self.quirks.port_query_lags && care != Care::Quick {
            self.query_port(port)?;
        }
        let attributes = self.query_port(port)?;
        let raw = self.query_gids(port, limit(attributes.gid_tbl_len))?;
        let snapshot = Snapshot {
            attributes,
            gids: match &last {
                Some(last) if last.gids.iter().map(|it| &it.raw).eq(&raw) => last.gids.clone(),
                _ => raw.into_iter().map(|raw| self.locate(raw, &attributes)).collect(),
            },
            pkeys: match last {
                Some(last) if has_pkeys => last.pkeys,
                _ => self.query_pkeys(port, attributes.pkey_tbl_len)?,
            },
        };
        let (mut record, now) = (known.lock(), Instant::now());
        if record.events == events || record.last.is_none() {
            (record.last, record.has_pkeys) = (Some((snapshot.clone(), now)), true);
        }
        if snapshot.state() != PortState::Active {
            record.seen_down_at = Some(now);
        }
        Ok(snapshot)
    }

    fn locate(&self, raw: RawGid, port: &ibv_port_attr) -> TableEntry {
        let is_roce = port.link_layer == ETHERNET && !self.is_iwarp;
        let is_foreign = is_roce && is_foreign(raw.gid.to_ip(), raw.interface);
        let interface = (raw.interface != 0).then(|| interface_name(raw.interface).ok()).flatten();
        TableEntry { raw, interface, is_foreign }
    }

    fn query_port(&self, port: u8) -> Result<ibv_port_attr> {
        let mut attributes = ibv_port_attr::zeroed();
        // SAFETY: the context is live.
        check(unsafe { ibv_query_port(self.handle.as_ptr(), port, &mut attributes) })
            .map_err(|cause| self.error(format_args!("query port {port}"), cause))?;
        Ok(attributes)
    }

    fn query_pkeys(&self, port: u8, len: u16) -> Result<Arc<[(u16, PKey)]>> {
        let mut pkeys = Vec::new();
        for index in 0..len {
            let mut pkey = 0;
            // SAFETY: the context is live.
            match check(unsafe {
                ibv_query_pkey(self.handle.as_ptr(), port, index.into(), &mut pkey)
            }) {
                Ok(()) if PKey::new(u16::from_be(pkey)).partition() == 0 => {}
                Ok(()) => pkeys.push((index, PKey::new(u16::from_be(pkey)))),
                // It reads a file in sysfs, which a container may lack.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound || is_unsupported(&cause) => {
                }
                Err(cause) => return Err(self.error(format_args!("read P_Key {index}"), cause)),
            }
        }
        Ok(pkeys.into())
    }

    /// The entries in use.
    fn query_gids(&self, port: u8, len: usize) -> Result<Vec<RawGid>> {
        let mut table = vec![ibv_gid_entry::zeroed(); len * self.ports.len()];
        // SAFETY: the context is live, and the table has the room that is stated.
        let count = unsafe {
            ibv_query_gid_table(self.handle.as_ptr(), table.as_mut_ptr(), table.len(), 0)
        };
        if let Ok(count) = usize::try_from(count) {
            table.truncate(count);
            table.retain(|entry| entry.port_num == u32::from(port));
        } else {
            let entries = (0..=u8::MAX).take(len).map(|index| self.query_gid(port, index));
            table = entries.filter_map(Result::transpose).collect::<Result<_>>()?;
        }
        let raw = |entry: ibv_gid_entry| RawGid {
            index: entry.gid_index,
            gid: to_gid(entry.gid),
            is_roce_v2: entry.gid_type == IBV_GID_TYPE_ROCE_V2,
            interface: entry.ndev_ifindex,
        };
        Ok(table.into_iter().map(raw).filter(|raw| raw.gid != Gid::UNSPECIFIED).collect())
    }

    fn query_gid(&self, port: u8, index: u8) -> Result<Option<ibv_gid_entry>> {
        let (context, mut entry) = (self.handle.as_ptr(), ibv_gid_entry::zeroed());
        // SAFETY: the context is live.
        let status = unsafe { ibv_query_gid_ex(context, port.into(), index.into(), &mut entry, 0) };
        let outcome = match check(status) {
            Err(cause) if is_unsupported(&cause) => self.query_gid_the_old_way(port, index),
            outcome => outcome.map(|()| entry),
        };
        match outcome {
            // A gap.
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENODATA | libc::EINVAL)) => {
                Ok(None)
            }
            outcome => outcome
                .map(Some)
                .map_err(|cause| self.error(format_args!("read GID {index}"), cause)),
        }
    }

    /// For rdma-core before version 32.
    fn query_gid_the_old_way(&self, port: u8, index: u8) -> io::Result<ibv_gid_entry> {
        let (context, mut kind) = (self.handle.as_ptr(), IBV_GID_TYPE_SYSFS_IB_ROCE_V1);
        let mut entry = ibv_gid_entry { gid_index: index.into(), ..Plain::zeroed() };
        // SAFETY: the context is live. Where the type cannot be read, there is only version 1.
        unsafe {
            check(ibv_query_gid(context, port, index.into(), &mut entry.gid))?;
            ibv_query_gid_type(context, port, index.into(), &mut kind);
        }
        entry.gid_type = match kind {
            IBV_GID_TYPE_SYSFS_ROCE_V2 => IBV_GID_TYPE_ROCE_V2,
            _ => IBV_GID_TYPE_ROCE_V1,
        };
        Ok(entry)
    }
}
