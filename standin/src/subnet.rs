//! What an InfiniBand subnet's manager has laid down: how it is reached, and how its groups are.

use crate::{
    abi::{AhAttr, Gid},
    port::Port,
    rules::{Rule, require},
};

pub const MANAGER_LID: u16 = 1;
pub const MANAGER_SL: u8 = 2;
/// The subnet's prefix, and the administrator's well-known GUID.
const ADMINISTRATOR_GID: Gid = Gid((0xfe80 << 112 | 0x0200_0000_0000_0002_u128).to_be_bytes());
/// Whichever queue pair of the second card has the Q_Key of MADs plays the administrator.
pub const MANAGER_PORT: Port = Port { card: 1, number: 1 };
pub const MAD_QKEY: u32 = 0x8001_0000;

/// How the GIDs of the groups that are joined by IP address begin.
pub const GROUP_PREFIX: [u8; 6] = [0xff, 0x12, 0x40, 0x1b, 0xff, 0xff];
/// Their service level, rate (40 Gb/s), traffic class and flow label.
const GROUP_PATH: (u8, u8, u8, u32) = (3, 7, 0x20, 0x1234);

pub fn check_way_to_manager(AhAttr { sl, is_global, grh, .. }: AhAttr) {
    require!(sl == MANAGER_SL, Rule::SubnetPaths, "service level {sl} to the subnet manager");
    require!(is_global == 0 || grh.dgid == ADMINISTRATOR_GID, Rule::SubnetPaths, "not its GID");
}

pub fn set_group_path(to: &mut AhAttr) {
    (to.sl, to.static_rate, to.grh.traffic_class, to.grh.flow_label) = GROUP_PATH;
}

pub fn check_way_to_group(AhAttr { sl, static_rate, grh, .. }: AhAttr) {
    let path = (sl, static_rate, grh.traffic_class, grh.flow_label);
    let is_right = path == GROUP_PATH || !grh.dgid.0.starts_with(&GROUP_PREFIX);
    require!(is_right, Rule::SubnetPaths, "{path:?} to a group that has {GROUP_PATH:?}");
}
