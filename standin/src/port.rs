//! The cards' ports, and their addresses.

use crate::{
    abi::{Gid, GidEntry},
    profile::{CARDS, Link, Profile},
};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const ROCE_V1: u32 = 1;
pub const ROCE_V2: u32 = 2;
/// The index of the loopback interface, which every network namespace has, and one that none has.
const LOOPBACK: u32 = 1;
const NO_SUCH_INTERFACE: u32 = 0x7fff_0000;

/// A port of a card. Its number counts from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub card: usize,
    pub number: u8,
}

impl Port {
    /// Each InfiniBand port answers to `1 << LMC` LIDs.
    pub const LMC: u8 = 2;

    pub fn new(card: usize, number: u8) -> Option<Self> {
        (1..=CARDS[card].mtus.len()).contains(&number.into()).then_some(Self { card, number })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..CARDS.len()).flat_map(|card| (1..).map_while(move |number| Self::new(card, number)))
    }

    pub fn profile(self) -> &'static Profile {
        &CARDS[self.card]
    }

    /// The ports on the same kind of network.
    pub fn neighbours(self) -> impl Iterator<Item = Self> {
        Self::all().filter(move |port| port.profile().link == self.profile().link)
    }

    pub fn mtu(self) -> u32 {
        self.profile().mtus[usize::from(self.number - 1)]
    }

    pub fn lid(self) -> u16 {
        match self.profile().link {
            Link::InfiniBand => 0x100 * (self.card as u16 + 1) + 0x10 * u16::from(self.number),
            _ => 0,
        }
    }

    pub fn pkeys(self) -> &'static [u16] {
        self.profile().pkeys
    }

    pub fn gid_table_len(self) -> u32 {
        if self.profile().is_iwarp() { 1 } else { 16 }
    }

    /// The IPv4 one is a loopback address, so that a socket aimed at it stays on this host.
    pub fn addresses(self) -> [IpAddr; 2] {
        let (subnet, host) = (self.number - 1, self.card as u8 + 1);
        let six = Ipv6Addr::new(0xfd77, 0, 0, subnet.into(), 0, 0, 0, host.into());
        [Ipv4Addr::new(127, 77, subnet, host).into(), six.into()]
    }

    /// The entries in use. On RoCE they are sparse, and differ in place between the cards.
    pub fn gids(self) -> Vec<GidEntry> {
        let guid = guid(self.card) + u64::from(self.number);
        let link_local = Gid((0xfe80 << 112 | u128::from(guid)).to_be_bytes());
        let entry = |gid_index, gid, gid_type, ndev_ifindex| GidEntry {
            gid,
            gid_index,
            port_num: self.number.into(),
            gid_type,
            ndev_ifindex,
        };
        match self.profile().link {
            Link::Ethernet => {}
            // The Ethernet address, and zeros.
            Link::Iwarp => {
                return vec![entry(0, Gid((u128::from(guid) << 80).to_be_bytes()), 0, 0)];
            }
            _ => return vec![entry(0, link_local, 0, 0)],
        }
        let [four, six] = self.addresses().map(Gid::from);
        let gap = 3 * (self.card as u32 % 2);
        // The IPv6 addresses are on no interface.
        let mut entries = vec![
            entry(0, link_local, ROCE_V1, LOOPBACK),
            entry(1, link_local, ROCE_V2, LOOPBACK),
            entry(4 + gap, four, ROCE_V1, LOOPBACK),
            entry(5 + gap, four, ROCE_V2, LOOPBACK),
            entry(10 + gap, six, ROCE_V1, 0),
            entry(11 + gap, six, ROCE_V2, 0),
        ];
        if self.profile().foreign_gids {
            // Each namespace numbers its own interfaces, so an index may exist here too.
            let foreign = |host| Gid::from(IpAddr::from([203, 0, 113, host + 2 * self.card as u8]));
            entries.insert(2, entry(2, foreign(1), ROCE_V2, NO_SUCH_INTERFACE));
            entries.insert(3, entry(3, foreign(2), ROCE_V2, LOOPBACK));
        }
        entries
    }

    pub fn gid(self, index: u32) -> Option<GidEntry> {
        self.gids().into_iter().find(|entry| entry.gid_index == index)
    }
}

pub fn guid(card: usize) -> u64 {
    0x0200_00ff_fe00_0000 + 0x100 * (card as u64 + 1)
}

pub fn mtu_bytes(mtu: u32) -> usize {
    128 << mtu
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(four) => Self(four.to_ipv6_mapped().octets()),
            IpAddr::V6(six) => Self(six.octets()),
        }
    }
}

impl Gid {
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}
