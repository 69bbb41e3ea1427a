//! How the shm device describes itself.

use super::record;
use crate::{
    address::Mtu,
    fabric::soft::device_info,
    info::{DeviceInfo, FabricKind},
};

pub(in super::super) const NAME: &str = "shm";

pub(in super::super) fn info() -> DeviceInfo {
    let description = "shared memory between this user's processes on this host".into();
    // The port has no GID: each poller draws its own.
    device_info(FabricKind::Shm, description, (Mtu::MAX, None), record::LARGEST_MESSAGE)
}
