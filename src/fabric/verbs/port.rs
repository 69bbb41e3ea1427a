//! A port's state and tables, read afresh for each use because they change.

use super::sys::{ibv_port_state::*, *};
use super::{
    context::{Context, limit},
    handle::{Plain, check, is_unsupported},
    namespace::{interface_name, is_foreign},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Gid, Lid, Mtu, PKey},
    info::{GidEntry, GidKind, LinkLayer, PortInfo, PortState},
};
use std::io;

pub(super) struct Port<'a> {
    pub context: &'a Context,
    pub number: u8,
    attributes: ibv_port_attr,
}

impl<'a> Port<'a> {
    pub fn query(context: &'a Context, number: u8) -> Result<Self> {
        let count = context.attributes.phys_port_cnt;
        if !(1..=count).contains(&number) {
            let message =
                format!("{} has no port {number}: its ports are 1 to {count}", context.name);
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        let mut attributes = ibv_port_attr::zeroed();
        // SAFETY: the context is live.
        check(unsafe { ibv_query_port(context.handle.as_ptr(), number, &mut attributes) })
            .map_err(|cause| context.error(format_args!("query port {number}"), cause))?;
        Ok(Self { context, number, attributes })
    }

    pub fn all(context: &'a Context) -> Result<Vec<Self>> {
        (1..=context.attributes.phys_port_cnt).map(|number| Self::query(context, number)).collect()
    }

    /// Fails unless the port carries traffic.
    pub fn active(self) -> Result<Self> {
        let state = match self.state() {
            PortState::Active => return Ok(self),
            PortState::Down => "down. Check the cable, and that its network interface is up",
            PortState::Initializing => "waiting for a subnet manager. Start one, such as opensm",
        };
        Err(Error::new(ErrorKind::PortDown, format!("{self} is {state}")))
    }

    pub fn state(&self) -> PortState {
        match self.attributes.state {
            IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
            IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Initializing,
            _ => PortState::Down,
        }
    }

    pub fn link_layer(&self) -> LinkLayer {
        match self.attributes.link_layer {
            1 => LinkLayer::InfiniBand,
            2 => LinkLayer::Ethernet,
            // Old kernels leave it unspecified on InfiniBand, as EFA does on its own network.
            _ if self.attributes.lid != 0 => LinkLayer::InfiniBand,
            _ => LinkLayer::Other,
        }
    }

    pub fn is_roce(&self) -> bool {
        self.link_layer() == LinkLayer::Ethernet && !self.context.is_iwarp
    }

    /// Whether every packet needs a global route header, even within the subnet.
    pub fn needs_grh(&self) -> bool {
        const GRH_REQUIRED: u8 = 1;
        self.link_layer() != LinkLayer::InfiniBand || self.attributes.flags & GRH_REQUIRED != 0
    }

    pub fn lid(&self) -> Lid {
        Lid::new(self.attributes.lid)
    }

    pub fn mtu(&self) -> Mtu {
        Mtu::from_code(self.attributes.active_mtu as u8).unwrap_or(Mtu::MIN)
    }

    /// In Mb/s. The lanes and their speed each come as one bit.
    fn rate(&self) -> u32 {
        const LANES: [u32; 5] = [1, 4, 8, 12, 2];
        const SPEEDS: [u32; 8] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
        let decode =
            |table: &[u32], bit: u8| *table.get(bit.trailing_zeros() as usize).unwrap_or(&0);
        decode(&LANES, self.attributes.active_width) * decode(&SPEEDS, self.attributes.active_speed)
    }

    pub fn max_message_size(&self) -> usize {
        self.attributes.max_msg_sz as usize
    }

    pub fn info(&self) -> Result<PortInfo> {
        Ok(PortInfo {
            number: self.number,
            state: self.state(),
            link_layer: self.link_layer(),
            active_mtu: self.mtu(),
            rate: self.rate(),
            lid: self.lid(),
            subnet_manager_lid: Lid::new(self.attributes.sm_lid),
            gids: self.gids()?,
            pkeys: self.pkeys().map(|(_, pkey)| pkey).collect(),
        })
    }

    /// The place of a partition in the port's table, as a full member if there is the choice.
    pub fn pkey_index(&self, wanted: PKey) -> Result<u16> {
        let partition = |pkey: PKey| pkey.get() & 0x7fff;
        let members = self.pkeys().filter(|&(_, pkey)| partition(pkey) == partition(wanted));
        let best = members.min_by_key(|&(_, pkey)| pkey != wanted);
        best.map(|(index, _)| index).ok_or_else(|| {
            let present: Vec<_> = self.pkeys().map(|(_, pkey)| pkey.to_string()).collect();
            let message = format!("{self} has no P_Key {wanted}. Present: {}", present.join(", "));
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The place of its first full membership. Two limited members do not hear each other.
    pub fn default_pkey_index(&self) -> u16 {
        self.pkeys().find(|(_, pkey)| pkey.get() & 0x8000 != 0).map_or(0, |(index, _)| index)
    }

    fn pkeys(&self) -> impl Iterator<Item = (u16, PKey)> {
        (0..self.attributes.pkey_tbl_len).filter_map(|index| Some((index, self.pkey(index)?)))
    }

    pub fn pkey(&self, index: u16) -> Option<PKey> {
        let (context, mut pkey) = (self.context.handle.as_ptr(), 0);
        // SAFETY: the context is live.
        check(unsafe { ibv_query_pkey(context, self.number, index.into(), &mut pkey) }).ok()?;
        Some(u16::from_be(pkey)).filter(|pkey| pkey & 0x7fff != 0).map(PKey::new)
    }

    /// The entry at `index`, which must be in use.
    pub fn gid(&self, index: u8) -> Result<GidEntry> {
        if let Some(entry) = self.read_gid(index)?.and_then(|entry| self.convert(&entry)) {
            return Ok(entry);
        }
        let problem = format!("{self} has no GID at index {index}");
        Err(super::gids::not_found(&problem, &self.gids()?))
    }

    /// The entries of this network namespace, as far as a work request can name them.
    pub fn gids(&self) -> Result<Vec<GidEntry>> {
        let len = limit(self.attributes.gid_tbl_len);
        let ports = usize::from(self.context.attributes.phys_port_cnt);
        let mut table = vec![ibv_gid_entry::zeroed(); len * ports];
        // SAFETY: the context is live, and the table has the room that is stated.
        let count = unsafe {
            ibv_query_gid_table(self.context.handle.as_ptr(), table.as_mut_ptr(), table.len(), 0)
        };
        let Ok(count) = usize::try_from(count) else {
            let indices = (0..=u8::MAX).take(len);
            table =
                indices.filter_map(|it| self.read_gid(it).transpose()).collect::<Result<_>>()?;
            return Ok(self.local(&table));
        };
        table.truncate(count);
        table.retain(|entry| entry.port_num == u32::from(self.number));
        Ok(self.local(&table))
    }

    fn local(&self, table: &[ibv_gid_entry]) -> Vec<GidEntry> {
        let is_local = |entry: &&ibv_gid_entry| {
            !self.is_roce() || !is_foreign(to_gid(entry.gid).to_ip(), entry.ndev_ifindex)
        };
        table.iter().filter(is_local).filter_map(|entry| self.convert(entry)).collect()
    }

    fn read_gid(&self, index: u8) -> Result<Option<ibv_gid_entry>> {
        if usize::from(index) >= limit(self.attributes.gid_tbl_len) {
            return Ok(None);
        }
        let (context, mut entry) = (self.context.handle.as_ptr(), ibv_gid_entry::zeroed());
        // SAFETY: the context is live.
        let status =
            unsafe { ibv_query_gid_ex(context, self.number.into(), index.into(), &mut entry, 0) };
        let outcome = match check(status) {
            Err(cause) if is_unsupported(&cause) => self.read_gid_the_old_way(index, &mut entry),
            outcome => outcome,
        };
        match outcome {
            Ok(()) => Ok(Some(entry)),
            // A gap.
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENODATA | libc::EINVAL)) => {
                Ok(None)
            }
            Err(cause) => Err(self.context.error(format_args!("read GID {index}"), cause)),
        }
    }

    /// For rdma-core before version 32.
    fn read_gid_the_old_way(&self, index: u8, entry: &mut ibv_gid_entry) -> io::Result<()> {
        let (context, mut kind) = (self.context.handle.as_ptr(), IBV_GID_TYPE_SYSFS_IB_ROCE_V1);
        // SAFETY: the context is live. Where the type cannot be read, there is only version 1.
        unsafe {
            check(ibv_query_gid(context, self.number, index.into(), &mut entry.gid))?;
            ibv_query_gid_type(context, self.number, index.into(), &mut kind);
        }
        entry.gid_index = index.into();
        entry.gid_type = match kind {
            IBV_GID_TYPE_SYSFS_ROCE_V2 => IBV_GID_TYPE_ROCE_V2,
            _ => IBV_GID_TYPE_ROCE_V1,
        };
        Ok(())
    }

    fn convert(&self, entry: &ibv_gid_entry) -> Option<GidEntry> {
        let gid = to_gid(entry.gid);
        let kind = match self.link_layer() {
            // An unused entry of an InfiniBand table has the subnet's prefix and no GUID.
            LinkLayer::InfiniBand if gid.to_bytes()[8..] == [0; 8] => return None,
            LinkLayer::InfiniBand => GidKind::InfiniBand,
            _ if !self.is_roce() => GidKind::Other,
            _ if entry.gid_type == IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        };
        let index = entry.gid_index.try_into().ok().filter(|_| gid != Gid::UNSPECIFIED)?;
        Some(GidEntry { index, gid, kind, interface: interface_name(entry.ndev_ifindex).ok() })
    }
}

impl std::fmt::Display for Port<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "port {} of {}", self.number, self.context.name)
    }
}

pub(super) fn to_gid(gid: ibv_gid) -> Gid {
    // SAFETY: both views of the union are 16 plain bytes.
    Gid::from_bytes(unsafe { gid.raw })
}
