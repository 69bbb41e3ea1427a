//! What devices are present, what each can do, and what happens to them.

mod capabilities;
mod event;
mod port;

pub use capabilities::Capabilities;
pub use event::DeviceEvent;
pub use port::{GidEntry, GidKind, LinkLayer, PortInfo, PortState};

use std::fmt;

/// The way that a device moves bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FabricKind {
    /// An RDMA card, or the kernel's Soft-RoCE.
    Verbs = 1,
    /// Shared memory between one user's processes on one host.
    Shm = 2,
    /// TCP and UDP.
    Net = 3,
}

impl FabricKind {
    pub(crate) const ALL: [Self; 3] = [Self::Verbs, Self::Shm, Self::Net];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Verbs => "verbs",
            Self::Shm => "shm",
            Self::Net => "net",
        }
    }
}

impl fmt::Display for FabricKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A device as it was when it was listed or opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The name that opens it.
    pub name: String,
    /// The way that it moves bytes.
    pub fabric: FabricKind,
    /// One line for people: the vendor and firmware, or how a software fabric runs here.
    pub description: String,
    /// Its ports, by number.
    pub ports: Vec<PortInfo>,
    /// Its features and limits.
    pub capabilities: Capabilities,
}

/// The devices of this machine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceList {
    /// RDMA cards first, then the software fabrics.
    pub devices: Vec<DeviceInfo>,
    /// Why there is no card, or why one could not be opened, each with its remedy.
    pub problems: Vec<crate::Error>,
}
