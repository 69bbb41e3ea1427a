//! The cards that the stand-in can be, and the addresses of their ports.

use crate::abi::{Gid, GidEntry, transport};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::LazyLock,
};

pub const CARDS: usize = 2;
pub const GID_TABLE_LEN: u32 = 16;
pub const ROCE_V1: u32 = 1;
pub const ROCE_V2: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    InfiniBand,
    /// RoCE, with a router between the cards: neither v1 nor link-local packets cross it.
    Ethernet,
    /// As on EFA: a GID alone names a port, and receives come with no header.
    Unspecified,
}

#[derive(Clone, Copy)]
pub struct Profile {
    pub null: bool,
    /// A send is carried out within `ibv_post_send`, so that no poll has to wait for it.
    pub prompt: bool,
    pub link: Link,
    pub vendor: u32,
    /// The `ibv_mtu` of each port.
    pub mtus: &'static [u32],
    pub transports: &'static [u32],
    pub max_inline: u32,
    pub max_segments: u32,
    pub max_read_segments: u32,
    pub max_depth: u32,
    pub max_completions: u32,
    /// Outstanding READs and atomics, for each card.
    pub max_reads: [u8; CARDS],
    pub atomics: bool,
    pub shared_queues: bool,
    pub multicast: bool,
    pub resizes_completion_queues: bool,
    pub completion_channels: bool,
    pub unsignalled_sends: bool,
    /// Whether a request posted in the error state ever completes.
    pub flushes_late_requests: bool,
    /// Whether a flushed request that asked for no completion gets one.
    pub flushes_unsignalled: bool,
}

const INFINIBAND: Profile = Profile {
    null: false,
    prompt: false,
    link: Link::InfiniBand,
    vendor: 0x02c9,
    mtus: &[5, 4],
    transports: &[transport::RC, transport::UC, transport::UD],
    max_inline: 828,
    max_segments: 30,
    max_read_segments: 30,
    max_depth: 32_768,
    max_completions: (1 << 22) - 1,
    max_reads: [16, 16],
    atomics: true,
    shared_queues: true,
    multicast: true,
    resizes_completion_queues: true,
    completion_channels: true,
    unsignalled_sends: true,
    flushes_late_requests: true,
    flushes_unsignalled: true,
};

const ROCE: Profile = Profile {
    link: Link::Ethernet,
    mtus: &[3],
    max_inline: 101,
    max_segments: 13,
    max_read_segments: 13,
    max_reads: [128, 16],
    resizes_completion_queues: false,
    flushes_late_requests: false,
    ..INFINIBAND
};

const SMALL: Profile = Profile {
    vendor: 0x8086,
    transports: &[transport::RC, transport::UD],
    max_inline: 48,
    max_segments: 3,
    max_read_segments: 1,
    max_depth: 4_095,
    max_completions: 16_383,
    max_reads: [8, 2],
    atomics: false,
    shared_queues: false,
    flushes_unsignalled: false,
    ..ROCE
};

const DATAGRAM: Profile = Profile {
    link: Link::Unspecified,
    vendor: 0x1d0f,
    mtus: &[5],
    transports: &[transport::UD],
    max_inline: 32,
    max_segments: 2,
    max_read_segments: 0,
    max_reads: [0, 0],
    multicast: false,
    completion_channels: false,
    unsignalled_sends: false,
    ..SMALL
};

pub static PROFILE: LazyLock<Profile> =
    LazyLock::new(|| match std::env::var("VERBLINE_STANDIN").as_deref() {
        Ok("infiniband") => INFINIBAND,
        Ok("roce") => ROCE,
        Ok("small") => SMALL,
        Ok("datagram") => DATAGRAM,
        Ok("loopback") => Profile { prompt: true, ..INFINIBAND },
        Ok("null") => Profile { null: true, ..INFINIBAND },
        _ => panic!("set VERBLINE_STANDIN to infiniband, roce, small, datagram, loopback or null"),
    });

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
        (1..=PROFILE.mtus.len()).contains(&number.into()).then_some(Self { card, number })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..CARDS).flat_map(|card| (1..).map_while(move |number| Self::new(card, number)))
    }

    pub fn mtu(self) -> u32 {
        PROFILE.mtus[usize::from(self.number - 1)]
    }

    pub fn lid(self) -> u16 {
        match PROFILE.link {
            Link::InfiniBand => 0x100 * (self.card as u16 + 1) + 0x10 * u16::from(self.number),
            _ => 0,
        }
    }

    /// The cards list their partitions in different places.
    pub fn pkeys(self) -> &'static [u16] {
        match (PROFILE.link, self.card) {
            (Link::InfiniBand, 0) => &[0xffff, 0, 0x8001, 0x8002],
            (Link::InfiniBand, _) => &[0xffff, 0x8001, 0, 0],
            _ => &[0xffff],
        }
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
        let entry = |gid_index, gid, gid_type| GidEntry {
            gid,
            gid_index,
            port_num: self.number.into(),
            gid_type,
            ndev_ifindex: (PROFILE.link == Link::Ethernet).into(),
        };
        if PROFILE.link != Link::Ethernet {
            return vec![entry(0, link_local, 0)];
        }
        let [four, six] = self.addresses().map(Gid::from);
        let gap = 3 * self.card as u32;
        vec![
            entry(0, link_local, ROCE_V1),
            entry(1, link_local, ROCE_V2),
            entry(4 + gap, four, ROCE_V1),
            entry(5 + gap, four, ROCE_V2),
            entry(10 + gap, six, ROCE_V1),
            entry(11 + gap, six, ROCE_V2),
        ]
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
