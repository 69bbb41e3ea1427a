use crate::address::{Gid, Lid, Mtu, PKey};
use std::fmt;

/// One port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// The MTU in force.
    pub active_mtu: Mtu,
    /// The speed of its link in Mb/s, or 0 if that is not known.
    pub rate: u32,
    /// Its base LID on InfiniBand.
    pub lid: Lid,
    /// The LID of the subnet manager, which also answers as the subnet administrator.
    pub subnet_manager_lid: Lid,
    /// The service level on which that is reached.
    pub subnet_manager_service_level: u8,
    /// The entries in use of its GID table.
    pub gids: Vec<GidEntry>,
    /// The partitions that it belongs to.
    pub pkeys: Vec<PKey>,
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, but no subnet manager has finished setting it up.
    Initializing,
    /// It carries traffic.
    Active,
}

/// The kind of network behind a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand, addressed by LID.
    InfiniBand,
    /// Ethernet (RoCE or iWARP), addressed by GID.
    Ethernet,
    /// A software fabric, or a card's own network.
    Other,
}

/// One entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table, which may have gaps.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The packet format that it stands for.
    pub kind: GidKind,
    /// The network interface that it belongs to.
    pub interface: Option<String>,
}

/// The packet format behind a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which routers do not forward.
    RoceV1,
    /// RoCE v2, in UDP.
    RoceV2,
    /// A software fabric's own.
    Other,
}

macro_rules! display {
    ($($type:ident: $($variant:ident $word:literal),+;)+) => {$(
        /// One word in lower case, which stays the same in later releases.
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {$(Self::$variant => $word),+})
            }
        }
    )+};
}

display! {
    PortState: Down "down", Initializing "initializing", Active "active";
    LinkLayer: InfiniBand "infiniband", Ethernet "ethernet", Other "other";
    GidKind: InfiniBand "infiniband", RoceV1 "rocev1", RoceV2 "rocev2", Other "other";
}

impl GidEntry {
    /// Whether the two differ in their index at most.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        (self.gid, self.kind, &self.interface) == (other.gid, other.kind, &other.interface)
    }
}
