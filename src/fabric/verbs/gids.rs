//! Chooses among the entries of a GID table.

use crate::{
    Error, ErrorKind,
    info::{GidEntry, GidKind},
};
use std::net::IpAddr;

/// The reach of an IP address. A packet's source and destination have the same.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    V4,
    V6,
    LinkLocal,
}

impl Family {
    pub fn of(ip: IpAddr) -> Self {
        match ip.to_canonical() {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => Self::LinkLocal,
            IpAddr::V6(_) => Self::V6,
        }
    }
}

/// The `suitable` entry that reaches furthest: RoCE v2 before v1, then by family.
pub(super) fn best(table: &[GidEntry], suitable: impl Fn(IpAddr) -> bool) -> Option<&GidEntry> {
    table.iter().filter(|entry| suitable(entry.gid.to_ip())).min_by_key(|entry| {
        let is_ip = matches!(entry.kind, GidKind::RoceV1 | GidKind::RoceV2);
        (entry.kind != GidKind::RoceV2, is_ip.then(|| Family::of(entry.gid.to_ip())), entry.index)
    })
}

/// The best entry from which packets can go to `peer`.
pub(super) fn best_towards(table: &[GidEntry], peer: IpAddr) -> Option<&GidEntry> {
    best(table, |ip| Family::of(ip) == Family::of(peer))
        .or_else(|| best(table, |ip| ip.is_ipv4() == peer.is_ipv4()))
}

pub(super) fn not_found(problem: &str, table: &[GidEntry]) -> Error {
    let entries: Vec<_> =
        table.iter().map(|entry| format!("{} ({})", entry.index, entry.gid.to_ip())).collect();
    let message = if entries.is_empty() {
        format!("{problem}. Its table is empty: give its network interface an IP address")
    } else {
        format!("{problem}. Present: {}", entries.join(", "))
    };
    Error::new(ErrorKind::NotFound, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> Vec<GidEntry> {
        let entries = [
            (0, "fe80::1", GidKind::RoceV1),
            (1, "fe80::1", GidKind::RoceV2),
            (4, "2001:db8::1", GidKind::RoceV2),
            (6, "192.0.2.1", GidKind::RoceV1),
            (7, "192.0.2.1", GidKind::RoceV2),
        ];
        let entry = |(index, gid, kind): (_, &str, _)| GidEntry {
            index,
            gid: gid.parse().unwrap(),
            kind,
            interface: None,
        };
        entries.map(entry).into()
    }

    #[test]
    fn version_2_wins_and_then_the_family_that_reaches_furthest() {
        let mut table = table();
        for expected in [7, 4, 1, 6, 0] {
            assert_eq!(best(&table, |_| true).unwrap().index, expected);
            table.retain(|entry| entry.index != expected);
        }
    }

    #[test]
    fn a_source_has_the_family_of_its_peer() {
        for (peer, expected) in [("198.51.100.9", 7), ("2001:db8::9", 4), ("fe80::9", 1)] {
            assert_eq!(best_towards(&table(), peer.parse().unwrap()).unwrap().index, expected);
        }
        assert!(best_towards(&table()[..3], "192.0.2.9".parse().unwrap()).is_none());
    }
}
