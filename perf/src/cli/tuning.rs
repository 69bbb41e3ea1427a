//! The flags that shape the way to the peer, the memory and the pace.

use super::values::{
    ForcedLink, LimiterKind, RateUnit, parse_count, parse_gap, parse_group, parse_number,
    parse_positive, parse_span,
};
use clap::{Args, value_parser};
use std::{net::IpAddr, path::PathBuf, time::Duration};

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Path")]
pub struct PathFlags {
    /// Carry only the handshake over rdma_cm
    #[arg(short = 'z', long = "com_rdma_cm", alias = "comm_rdma_cm")]
    pub handshake_by_cm: bool,
    /// With -R, the type of service
    #[arg(short = 'T', long, value_name = "BYTE", value_parser = parse_number::<u8>, requires = "rdma_cm")]
    pub tos: Option<u8>,
    /// The hop limit of routed packets [default: 64]
    #[arg(short = 'L', long = "hop_limit", value_name = "HOPS", value_parser = parse_number::<u8>)]
    pub hop_limit: Option<u8>,
    /// The wait before a retry is 4.096 µs, doubled so many times; 0 is the longest [default: 14]
    #[arg(short = 'u', long, value_name = "EXPONENT", value_parser = value_parser!(u8).range(..=31))]
    pub qp_timeout: Option<u8>,
    /// How often a packet is sent again [default: 7]
    #[arg(long = "retry_count", value_name = "COUNT", value_parser = value_parser!(u8).range(..=7))]
    pub retry_count: Option<u8>,
    /// The partition, by its place in the port's table
    #[arg(long = "pkey_index", value_name = "INDEX", value_parser = parse_number::<u16>)]
    pub pkey_index: Option<u16>,
    /// Send to this LID, whichever the peer tells
    #[arg(long, value_name = "LID", value_parser = parse_number::<u16>)]
    pub dlid: Option<u16>,
    /// Address the peer as on this kind of link: by LID, or by GID
    #[arg(long, value_name = "LINK", ignore_case = true)]
    pub force_link: Option<ForcedLink>,
    /// Take the port's first IPv6 GID; with -R, listen on IPv6
    #[arg(long)]
    pub ipv6: bool,
    /// Open as many queue pairs again on the card's other port
    #[arg(short = 'O', long, conflicts_with = "rdma_cm")]
    pub dualport: bool,
    /// Send datagrams to a multicast group
    #[arg(short = 'g', long = "mcg", conflicts_with_all = ["rdma_cm", "dualport"])]
    pub multicast: bool,
    /// That group: an IP address, or 16 decimal bytes between colons [default: one for each -p]
    #[arg(short = 'M', long = "MGID", value_name = "GID", value_parser = parse_group)]
    pub group: Option<IpAddr>,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Memory")]
pub struct MemoryFlags {
    /// Fail unless the buffers lie on reserved huge pages
    #[arg(long = "use_hugepages", conflicts_with = "mmap")]
    pub use_hugepages: bool,
    /// Register each queue pair's buffers apart from the others'
    #[arg(long = "mr_per_qp")]
    pub mr_per_qp: bool,
    /// Keep the buffers in this file or device, and overwrite it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["verify", "use_srq"])]
    pub mmap: Option<PathBuf>,
    /// Where in it they start
    #[arg(long, value_name = "BYTES", default_value_t = 0, value_parser = parse_number::<u64>)]
    pub mmap_offset: u64,
    /// Register memory without relaxed ordering
    #[arg(long = "disable_pcie_relaxed")]
    pub disable_pcie_relaxed: bool,
    /// Keep the queue pairs and their memory for so long after the run
    #[arg(long = "wait_destroy", value_name = "SECONDS", value_parser = parse_span)]
    pub wait_destroy: Option<Duration>,
}

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Pace")]
pub struct PaceFlags {
    /// Send no faster than this
    #[arg(long = "rate_limit", value_name = "RATE", value_parser = parse_positive)]
    pub rate_limit: Option<f64>,
    /// What that is counted in
    #[arg(long = "rate_units", value_name = "UNIT", default_value = "g")]
    pub rate_units: RateUnit,
    /// What enforces it
    #[arg(long = "rate_limit_type", value_name = "LIMITER", default_value = "HW")]
    pub rate_limit_type: LimiterKind,
    /// Messages between two pauses of the SW limiter [default: -t]
    #[arg(long = "burst_size", value_name = "COUNT", value_parser = parse_count)]
    pub burst_size: Option<usize>,
    /// Pause before each message of a latency test. The figures include the pause
    #[arg(long = "latency_gap", value_name = "MICROSECONDS", value_parser = parse_gap)]
    pub latency_gap: Option<Duration>,
}
