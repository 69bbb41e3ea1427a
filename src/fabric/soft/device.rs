//! What a software fabric looks like as a device: one port, and every feature but a card's memory windows.

use crate::{
    Error, ErrorKind, Result,
    address::{Lid, LocalKey, Mtu, PKey},
    fabric::{PortChoice, Region},
    info::{Capabilities, DeviceInfo, FabricKind, GidEntry, LinkLayer, PortInfo, PortState},
};
use std::ptr::NonNull;

pub(crate) const PORT: PortChoice = PortChoice { number: 1, gid_index: 0 };
pub(crate) const MAX_READS: u8 = 128;

/// A device that is named after its fabric.
pub(crate) fn device_info(
    fabric: FabricKind,
    description: String,
    (active_mtu, gid): (Mtu, Option<GidEntry>),
    max_message_size: usize,
) -> DeviceInfo {
    let port = PortInfo {
        number: PORT.number,
        state: PortState::Active,
        link_layer: LinkLayer::Other,
        active_mtu,
        rate: 0,
        lid: Lid::default(),
        subnet_manager_lid: Lid::default(),
        subnet_manager_service_level: 0,
        gids: gid.into_iter().collect(),
        pkeys: vec![PKey::DEFAULT],
    };
    let capabilities = Capabilities {
        reliable_connected: true,
        unreliable_connected: true,
        unreliable_datagram: true,
        connect_by_address: true,
        datagram_sources: true,
        immediate_data: true,
        rnr_retry: true,
        acknowledged_sends: true,
        ack_timeout: true,
        reset_in_place: true,
        atomics: true,
        memory_windows: false,
        multicast: true,
        shared_receive_queues: true,
        selective_signalling: true,
        locks_memory: false,
        max_message_size,
        max_queue_depth: 1 << 16,
        max_shared_queue_depth: 1 << 20,
        max_segments: 32,
        max_receive_segments: 32,
        max_read_segments: 32,
        max_reads: MAX_READS,
    };
    DeviceInfo { name: fabric.name().into(), fabric, description, ports: vec![port], capabilities }
}

/// As `Fabric::choose_port`.
pub(crate) fn only_port(name: &str, number: u8, gid_index: Option<u8>) -> Result<PortChoice> {
    let message = match (number, gid_index.unwrap_or(0)) {
        (1, 0) => return Ok(PORT),
        (1, index) => format!("{name} has no GID index {index}: its only one is 0"),
        _ => format!("{name} has no port {number}: its only one is 1"),
    };
    Err(Error::new(ErrorKind::NotFound, message))
}

/// Refuses any partition but the port's one.
pub(crate) fn only_partition(name: &str, pkey: Option<PKey>) -> Result<()> {
    let Some(other) = pkey.filter(|pkey| !pkey.is_of_default_partition()) else {
        return Ok(());
    };
    let message = format!("{name} is not in partition {other}: its only one is {}", PKey::DEFAULT);
    Err(Error::new(ErrorKind::NotFound, message))
}

/// Memory that needs no registering, with whatever keeps it mapped.
pub(crate) struct PlainRegion<O> {
    pub start: NonNull<u8>,
    pub key: LocalKey,
    pub _owner: O,
}

// SAFETY: the pointer is only handed back.
unsafe impl<O: Send> Send for PlainRegion<O> {}
// SAFETY: as above.
unsafe impl<O: Sync> Sync for PlainRegion<O> {}

impl<O: Send + Sync> Region for PlainRegion<O> {
    fn start(&self) -> NonNull<u8> {
        self.start
    }

    fn key(&self) -> LocalKey {
        self.key
    }
}
