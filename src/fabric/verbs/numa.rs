//! Memory on a card's NUMA node, which spares its traffic the link between the sockets.

use std::{
    ffi::{c_int, c_ulong},
    path::Path,
    ptr::{NonNull, null_mut},
};

const BITS: usize = c_ulong::BITS as usize;
/// The most nodes that Linux can be built for.
const MOST_NODES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Node(usize);

impl Node {
    /// That of the card with this folder in sysfs, which says -1 if it has none.
    pub fn of_card(folder: &Path) -> Option<Self> {
        let text = std::fs::read_to_string(folder.join("device/numa_node")).ok()?;
        text.trim().parse().ok().filter(|&node| node < MOST_NODES).map(Self)
    }

    /// Has the pages come from this node while it has any. A policy of the user's, as from numactl,
    /// stays in force. A container may forbid the calls, which costs only speed.
    pub fn prefer(self, start: NonNull<u8>, len: usize) {
        if policy_of(None) != Some(libc::MPOL_DEFAULT) {
            return;
        }
        let mut mask = [0 as c_ulong; MOST_NODES / BITS];
        mask[self.0 / BITS] = 1 << (self.0 % BITS);
        let (mode, mask) = (libc::MPOL_PREFERRED, mask.as_ptr());
        // SAFETY: it changes no byte, and reads one bit fewer of the mask than it is told.
        unsafe {
            libc::syscall(libc::SYS_mbind, start.as_ptr(), len, mode, mask, MOST_NODES + 1, 0)
        };
    }
}

/// The memory policy of a page, or else of this thread.
fn policy_of(page: Option<NonNull<u8>>) -> Option<c_int> {
    const MPOL_F_ADDR: usize = 2;
    let (address, flags) = page.map_or((null_mut(), 0), |page| (page.as_ptr(), MPOL_F_ADDR));
    let (mut mode, no_mask): (c_int, _) = (0, null_mut::<c_ulong>());
    // SAFETY: it writes only the mode.
    let status = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, no_mask, 0usize, address, flags)
    };
    (status == 0).then_some(mode)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::Mapping;

    #[test]
    fn a_cards_node_is_read_and_then_preferred() {
        let folder = std::env::temp_dir().join(format!("verbline-numa-{}", std::process::id()));
        std::fs::create_dir_all(folder.join("device")).unwrap();
        for (text, node) in [("-1\n", None), ("4096\n", None), ("1\n", Some(Node(1)))] {
            std::fs::write(folder.join("device/numa_node"), text).unwrap();
            assert_eq!(Node::of_card(&folder), node);
        }
        std::fs::remove_dir_all(folder).unwrap();
        if policy_of(None) != Some(libc::MPOL_DEFAULT) {
            let reason = "this process has a memory policy, or may not ask";
            return eprintln!("SKIPPED {}: {reason}", std::thread::current().name().unwrap());
        }
        let mapping = Mapping::new(64 << 10).unwrap();
        Node(0).prefer(mapping.start(), 64 << 10);
        assert_eq!(policy_of(Some(mapping.start())), Some(libc::MPOL_PREFERRED));
    }
}
