//! A port's state and tables, as [a query](super::query) gives them.

use super::{
    context::Context,
    query::Care,
    snapshot::{ETHERNET, INFINIBAND, Snapshot, TableEntry},
};
use crate::{
    Error, ErrorKind, Result,
    address::{Lid, Mtu, PKey},
    info::{GidEntry, GidKind, LinkLayer, PortInfo, PortState},
};

pub(super) struct Port<'a> {
    pub context: &'a Context,
    pub number: u8,
    seen: Snapshot,
}

impl<'a> Port<'a> {
    pub fn query(context: &'a Context, number: u8) -> Result<Self> {
        Ok(Self { context, number, seen: context.snapshot(number, Care::Quick)? })
    }

    pub fn all(context: &'a Context) -> Result<Vec<Self>> {
        let query =
            |number| Ok(Self { context, number, seen: context.snapshot(number, Care::Whole)? });
        (1..=context.attributes.phys_port_cnt).map(query).collect()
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
        self.seen.state()
    }

    pub fn link_layer(&self) -> LinkLayer {
        match self.seen.attributes.link_layer {
            INFINIBAND => LinkLayer::InfiniBand,
            ETHERNET => LinkLayer::Ethernet,
            // Old kernels leave it unspecified on InfiniBand, as EFA does on its own network.
            _ if self.seen.attributes.lid != 0 => LinkLayer::InfiniBand,
            _ => LinkLayer::Other,
        }
    }

    pub fn is_roce(&self) -> bool {
        self.link_layer() == LinkLayer::Ethernet && !self.context.is_iwarp
    }

    /// Whether every packet needs a global route header, even within the subnet.
    pub fn needs_grh(&self) -> bool {
        const GRH_REQUIRED: u8 = 1;
        self.link_layer() != LinkLayer::InfiniBand || self.seen.attributes.flags & GRH_REQUIRED != 0
    }

    pub fn lid(&self) -> Lid {
        Lid::new(self.seen.attributes.lid)
    }

    pub fn mtu(&self) -> Mtu {
        Mtu::from_code(self.seen.attributes.active_mtu as u8).unwrap_or(Mtu::MIN)
    }

    /// In Mb/s. The lanes and their speed each come as one bit.
    fn rate(&self) -> u32 {
        const LANES: [u32; 5] = [1, 4, 8, 12, 2];
        const SPEEDS: [u32; 8] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
        let decode =
            |table: &[u32], bit: u8| *table.get(bit.trailing_zeros() as usize).unwrap_or(&0);
        decode(&LANES, self.seen.attributes.active_width)
            * decode(&SPEEDS, self.seen.attributes.active_speed)
    }

    pub fn max_message_size(&self) -> usize {
        self.seen.attributes.max_msg_sz as usize
    }

    pub fn info(&self) -> PortInfo {
        PortInfo {
            number: self.number,
            state: self.state(),
            link_layer: self.link_layer(),
            active_mtu: self.mtu(),
            rate: self.rate(),
            lid: self.lid(),
            subnet_manager_lid: Lid::new(self.seen.attributes.sm_lid),
            subnet_manager_service_level: self.seen.attributes.sm_sl,
            gids: self.gids(),
            pkeys: self.pkeys().map(|(_, pkey)| pkey).collect(),
        }
    }

    /// The place of a partition in the port's table, as a full member if there is the choice.
    pub fn pkey_index(&self, wanted: PKey) -> Result<u16> {
        let members = self.pkeys().filter(|&(_, pkey)| pkey.partition() == wanted.partition());
        let best = members.min_by_key(|&(_, pkey)| pkey != wanted);
        best.map(|(index, _)| index).ok_or_else(|| {
            let present: Vec<_> = self.pkeys().map(|(_, pkey)| pkey.to_string()).collect();
            let message = format!("{self} has no P_Key {wanted}. Present: {}", present.join(", "));
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The place of its first full membership. Two limited members do not hear each other.
    pub fn default_pkey_index(&self) -> u16 {
        self.pkeys().find(|(_, pkey)| pkey.is_full_member()).map_or(0, |(index, _)| index)
    }

    fn pkeys(&self) -> impl Iterator<Item = (u16, PKey)> {
        self.seen.pkeys.iter().copied()
    }

    pub fn pkey(&self, index: u16) -> Option<PKey> {
        self.pkeys().find_map(|(at, pkey)| (at == index).then_some(pkey))
    }

    /// The entry at `index`, which must be in use. It may be another network namespace's.
    pub fn gid(&self, index: u8) -> Result<GidEntry> {
        let found = self.seen.gids.iter().find(|entry| entry.raw.index == u32::from(index));
        found.and_then(|entry| self.convert(entry)).ok_or_else(|| {
            super::gids::not_found(&format!("{self} has no GID at index {index}"), &self.gids())
        })
    }

    /// The entries of this network namespace, as far as a work request can name them.
    pub fn gids(&self) -> Vec<GidEntry> {
        let own = self.seen.gids.iter().filter(|entry| !entry.is_foreign);
        own.filter_map(|entry| self.convert(entry)).collect()
    }

    fn convert(&self, TableEntry { raw, interface, .. }: &TableEntry) -> Option<GidEntry> {
        let kind = match self.link_layer() {
            // An unused entry of an InfiniBand table has the subnet's prefix and no GUID.
            LinkLayer::InfiniBand if raw.gid.to_bytes()[8..] == [0; 8] => return None,
            LinkLayer::InfiniBand => GidKind::InfiniBand,
            _ if !self.is_roce() => GidKind::Other,
            _ if raw.is_roce_v2 => GidKind::RoceV2,
            _ => GidKind::RoceV1,
        };
        let index = raw.index.try_into().ok()?;
        Some(GidEntry { index, gid: raw.gid, kind, interface: interface.clone() })
    }
}

impl std::fmt::Display for Port<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "port {} of {}", self.number, self.context.name)
    }
}
