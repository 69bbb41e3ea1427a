//! A port's state and tables as they were last read.

use super::sys::{ibv_gid, ibv_port_attr, ibv_port_state::*};
use crate::{
    address::{Gid, PKey},
    info::PortState,
    sync::Mutex,
};
use std::{sync::Arc, time::Instant};

pub(super) const INFINIBAND: u8 = 1;
pub(super) const ETHERNET: u8 = 2;

#[derive(Clone)]
pub(super) struct Snapshot {
    pub attributes: ibv_port_attr,
    pub gids: Arc<[TableEntry]>,
    /// Those in use, each with its index.
    pub pkeys: Arc<[(u16, PKey)]>,
}

pub(super) struct TableEntry {
    pub raw: RawGid,
    pub interface: Option<String>,
    pub is_foreign: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RawGid {
    pub index: u32,
    pub gid: Gid,
    pub is_roce_v2: bool,
    pub interface: u32,
}

/// What is known of one port.
#[derive(Default)]
pub(super) struct Known(pub Mutex<Record>);

#[derive(Default)]
pub(super) struct Record {
    pub last: Option<(Snapshot, Instant)>,
    /// Counts events, so that a reading which began before one is not kept.
    pub events: u64,
    /// Each P_Key takes a call of its own, so they are read again only after an event.
    pub has_pkeys: bool,
    pub is_due: bool,
    pub seen_down_at: Option<Instant>,
}

impl Snapshot {
    pub fn state(&self) -> PortState {
        match self.attributes.state {
            IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
            IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Initializing,
            _ => PortState::Down,
        }
    }
}

pub(super) fn to_gid(gid: ibv_gid) -> Gid {
    // SAFETY: both views of the union are 16 plain bytes.
    Gid::from_bytes(unsafe { gid.raw })
}
