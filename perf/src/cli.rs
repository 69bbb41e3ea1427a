//! The command line. A flag that perftest has means the same here.

use crate::runtime::Runtime;
use clap::{Args, Parser, Subcommand, ValueEnum, error::ErrorKind, value_parser};
use std::{net::IpAddr, time::Duration};
use verbline::address::Mtu;

pub const ERROR_PREFIX: &str = "verbline-perf: ";
const LARGEST_SIZE: usize = 2 << 30;
const LONGEST_TIME: f64 = 1e7;

/// Measures RDMA latency and message rate, on a card or a software fabric.
#[derive(Debug, Parser)]
#[command(version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    #[command(flatten)]
    Benchmark(Benchmark),
    /// List devices, ports, GIDs and limits
    Devices {
        /// Print one JSON object for each device
        #[arg(long)]
        json: bool,
    },
    /// Check this machine, pass a message on each device, and say how to mend each fault
    Doctor {
        /// Instead, connect to the verbline listener at HOST:PORT, and say which path that takes and why
        host: Option<String>,
    },
    /// Run random, checked traffic with cancellations and reconnects, and watch for leaks
    Soak(SoakFlags),
    /// Try each feature of a card for a minute in all, and print a report to paste into a bug
    Selftest(SelftestFlags),
}

#[derive(Debug, Args)]
pub struct SelftestFlags {
    /// A host that runs `selftest --serve` [default: both ends run here]
    pub host: Option<String>,
    /// Be the other end for one run from another host
    #[arg(long, conflicts_with = "host")]
    pub serve: bool,
    /// The TCP port on which the ends meet
    #[arg(short, long, default_value_t = 18515)]
    pub port: u16,
    /// A card, shm or net [default: VERBLINE_DEVICE, else the best card, else net]
    #[arg(short, long = "ib-dev", visible_alias = "device")]
    pub device: Option<String>,
    /// The card's IP address, which only RoCE tells by itself
    #[arg(long, value_name = "IP")]
    pub address: Option<IpAddr>,
    /// The other end's device, if both run here [default: the same]
    #[arg(long, value_name = "DEVICE", conflicts_with_all = ["host", "serve"])]
    pub peer_device: Option<String>,
    /// Its IP address
    #[arg(long, value_name = "IP", requires = "peer_device")]
    pub peer_address: Option<IpAddr>,
    /// Run for about so long
    #[arg(short = 'D', long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    pub duration: Duration,
}

#[derive(Debug, Args)]
pub struct SoakFlags {
    /// A card, shm or net [default: VERBLINE_DEVICE, else an active card, else net]
    #[arg(short, long = "ib-dev", visible_alias = "device")]
    pub device: Option<String>,
    /// The other end's device, also on this machine [default: the same]
    #[arg(long, value_name = "DEVICE")]
    pub peer_device: Option<String>,
    /// Run for so long
    #[arg(short = 'D', long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    pub duration: Duration,
    /// Repeat the choices of an earlier run [default: a random one]
    #[arg(long)]
    pub seed: Option<u64>,
}

/// What a benchmark does with the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Write,
    Read,
    Atomic,
    Connection,
    Tagged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    Latency,
    Bandwidth,
}

#[derive(Clone, Copy, Debug)]
pub struct Test {
    pub name: &'static str,
    pub operation: Operation,
    pub metric: Metric,
}

macro_rules! benchmarks {
    ($($(#[$help:meta])* $variant:ident $name:literal $operation:ident $metric:ident;)*) => {
        #[derive(Debug, Subcommand)]
        pub enum Benchmark {
            $($(#[$help])* #[command(name = $name)] $variant(Box<Flags>),)*
        }

        impl Benchmark {
            pub fn into_parts(self) -> (Test, Flags) {
                match self {$(Self::$variant(flags) => {
                    let (operation, metric) = (Operation::$operation, Metric::$metric);
                    (Test { name: $name, operation, metric }, *flags)
                })*}
            }
        }
    };
}

benchmarks! {
    /// Latency of sends, like ib_send_lat
    SendLat "send-lat" Send Latency;
    /// Rate of sends, like ib_send_bw
    SendBw "send-bw" Send Bandwidth;
    /// Latency of RDMA WRITE, like ib_write_lat
    WriteLat "write-lat" Write Latency;
    /// Rate of RDMA WRITE, like ib_write_bw
    WriteBw "write-bw" Write Bandwidth;
    /// Latency of RDMA READ, like ib_read_lat
    ReadLat "read-lat" Read Latency;
    /// Rate of RDMA READ, like ib_read_bw
    ReadBw "read-bw" Read Bandwidth;
    /// Latency of atomics, like ib_atomic_lat
    AtomicLat "atomic-lat" Atomic Latency;
    /// Rate of atomics, like ib_atomic_bw
    AtomicBw "atomic-bw" Atomic Bandwidth;
    /// Latency of messages on a Connection
    ConnLat "conn-lat" Connection Latency;
    /// Rate of messages on Connections
    ConnBw "conn-bw" Connection Bandwidth;
    /// Latency of tagged messages on an Endpoint
    TagLat "tag-lat" Tagged Latency;
    /// Rate of tagged messages on an Endpoint
    TagBw "tag-bw" Tagged Bandwidth;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "UPPER")]
pub enum TransportName {
    Rc,
    Uc,
    Ud,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum AtomicType {
    FetchAndAdd,
    CmpAndSwap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum WaitName {
    /// Poll all the time
    Spin,
    /// Sleep until the device raises an event
    Sleep,
    /// Spin briefly and then sleep, as the library does by default
    SpinThenSleep,
}

/// Message sizes in bytes; never empty.
#[derive(Clone, Debug)]
pub struct Sizes(pub Vec<usize>);

#[derive(Debug, Args)]
pub struct Flags {
    /// The server's name or IP address. Without it, this end is the server
    pub server: Option<String>,

    /// Bytes in a message: 64, 4K, a list such as 8,1M, or doubling as in 0..64M [default: 2 for latency, 64K for bandwidth]
    #[arg(short, long, value_parser = parse_sizes, help_heading = "What to run")]
    pub size: Option<Sizes>,
    /// Run the sizes from 2 B to 8 MiB
    #[arg(short, long, conflicts_with = "size", help_heading = "What to run")]
    pub all: bool,
    /// Messages for each size and queue pair
    #[arg(short = 'n', long, default_value_t = 1000, value_parser = value_parser!(u64).range(1..=1 << 40), help_heading = "What to run")]
    pub iters: u64,
    /// Run each size for so long instead
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = parse_seconds, conflicts_with = "iters", help_heading = "What to run")]
    pub duration: Option<Duration>,
    /// Unmeasured messages before those, between two verbline ends [default: a tenth, 10000 at most]
    #[arg(long, value_name = "MESSAGES", value_parser = value_parser!(u64).range(..=1 << 40), help_heading = "What to run")]
    pub warm_up: Option<u64>,
    /// The transport
    #[arg(short, long, ignore_case = true, default_value = "RC", help_heading = "What to run")]
    pub connection: TransportName,
    /// Queue pairs or connections
    #[arg(short, long = "qp", value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u16).range(1..=16384), help_heading = "What to run")]
    pub queue_pairs: u16,
    /// Both ends send, and the result is the sum
    #[arg(short, long, help_heading = "What to run")]
    pub bidirectional: bool,
    /// The atomic operation
    #[arg(
        short = 'A',
        long = "atomic_type",
        value_name = "TYPE",
        ignore_case = true,
        default_value = "FETCH_AND_ADD",
        help_heading = "What to run"
    )]
    pub atomic_type: AtomicType,
    /// Check every payload and their order
    #[arg(long, help_heading = "What to run")]
    pub verify: bool,

    /// Run both ends here, as two processes pinned to different cores
    #[arg(long, conflicts_with_all = ["server", "port", "source_ip"], help_heading = "Where")]
    pub pair: bool,
    /// The server's device with --pair [default: as -d]
    #[arg(long, value_name = "DEVICE", requires = "pair", help_heading = "Where")]
    pub server_device: Option<String>,
    /// Marks the process that --pair started.
    #[arg(long, hide = true, requires = "pair")]
    pub pair_server: bool,
    /// A card, shm or net [default: VERBLINE_DEVICE, else an active card, else net]
    #[arg(short, long = "ib-dev", visible_alias = "device", help_heading = "Where")]
    pub device: Option<String>,
    /// The device's port [default: the first active one]
    #[arg(short, long, value_name = "PORT", help_heading = "Where")]
    pub ib_port: Option<u8>,
    /// The entry of the port's GID table [default: the best one]
    #[arg(short = 'x', long, value_name = "INDEX", help_heading = "Where")]
    pub gid_index: Option<u8>,
    /// The port of the handshake; a server takes 0 for a free one
    #[arg(short, long, default_value_t = 18515, help_heading = "Where")]
    pub port: u16,
    /// The address on which a server listens [default: all]
    #[arg(
        long = "source_ip",
        value_name = "IP",
        conflicts_with = "server",
        help_heading = "Where"
    )]
    pub source_ip: Option<IpAddr>,
    /// Connect through rdma_cm, the handshake too
    #[arg(short = 'R', long = "rdma_cm", help_heading = "Where")]
    pub rdma_cm: bool,

    /// The largest MTU to use [default: the port's]
    #[arg(short, long, value_parser = parse_mtu, help_heading = "Tuning")]
    pub mtu: Option<Mtu>,
    /// Requests under way for each queue pair [default: 128]
    #[arg(short, long, value_name = "DEPTH", value_parser = parse_count, help_heading = "Tuning")]
    pub tx_depth: Option<usize>,
    /// Receives posted for each queue pair [default: 512, fewer if large]
    #[arg(short, long, value_name = "DEPTH", value_parser = parse_count, help_heading = "Tuning")]
    pub rx_depth: Option<usize>,
    /// The largest payload to send inline [default: 128, or what the card has]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES", value_parser = parse_size, help_heading = "Tuning")]
    pub inline_size: Option<usize>,
    /// Requests in one batch; 1 turns batching off [default: half of -t, 64 at most]
    #[arg(short = 'l', long = "post_list", value_name = "COUNT", value_parser = parse_count, help_heading = "Tuning")]
    pub post_list: Option<usize>,
    /// Signal one request in so many, and the last of each batch [default: 64]
    #[arg(short = 'Q', long, value_name = "COUNT", value_parser = parse_count, help_heading = "Tuning")]
    pub cq_mod: Option<usize>,
    /// READs and atomics under way [default: the device's limit]
    #[arg(short, long, value_name = "COUNT", value_parser = value_parser!(u8).range(1..), help_heading = "Tuning")]
    pub outs: Option<u8>,
    /// The service level
    #[arg(short = 'S', long = "sl", value_name = "LEVEL", help_heading = "Tuning")]
    pub service_level: Option<u8>,
    /// The traffic class
    #[arg(long = "tclass", value_name = "CLASS", help_heading = "Tuning")]
    pub traffic_class: Option<u8>,
    /// Receive through one shared receive queue
    #[arg(long, help_heading = "Tuning")]
    pub use_srq: bool,
    /// Sleep on completion events, as --wait sleep does
    #[arg(short, long, conflicts_with = "wait", help_heading = "Tuning")]
    pub events: bool,
    /// How to wait
    #[arg(long, default_value = "spin", help_heading = "Tuning")]
    pub wait: WaitName,
    /// The executor, and what wakes it
    #[arg(long, default_value = "block-on", help_heading = "Tuning")]
    pub runtime: Runtime,
    /// Give up when nothing has moved for so long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds, help_heading = "Tuning")]
    pub timeout: Duration,
    /// Accepted for perftest's sake: the clock here does not depend on the CPU's frequency
    #[arg(short = 'F', long = "CPU-freq", help_heading = "Tuning")]
    pub cpu_freq: bool,

    /// Print one JSON object for each result
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Show bandwidth in Gbit/s
    #[arg(long = "report_gbits", help_heading = "Output")]
    pub report_gbits: bool,
    /// Print every latency, sorted
    #[arg(short = 'H', long, help_heading = "Output")]
    pub report_histogram: bool,
}

/// What is wrong with the command line, without the usage. `None` if it asks for help.
pub fn complaint(error: &clap::Error) -> Option<String> {
    use ErrorKind::{DisplayHelp, DisplayHelpOnMissingArgumentOrSubcommand, DisplayVersion};
    if let DisplayHelp | DisplayHelpOnMissingArgumentOrSubcommand | DisplayVersion = error.kind() {
        return None;
    }
    let text = error.to_string();
    let first_paragraph = text.split("\n\n").next().unwrap_or_default();
    Some(format!("{} (see --help)", first_paragraph.trim_start_matches("error: ")))
}

/// The spelling of `value` on the command line.
pub fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// `from`, and each double of it up to `to`. 1 follows 0.
pub fn doubling(from: usize, to: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(from), |size| Some(size.checked_mul(2)?.max(1)))
        .take_while(move |&size| size <= to)
}

fn parse_size(text: &str) -> Result<usize, String> {
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => Some(0),
        "K" | "KIB" => Some(10),
        "M" | "MIB" => Some(20),
        "G" | "GIB" => Some(30),
        _ => None,
    };
    let size = shift.and_then(|shift| digits.parse::<usize>().ok()?.checked_mul(1 << shift));
    size.filter(|&size| size <= LARGEST_SIZE)
        .ok_or_else(|| "a size is a number of bytes up to 2G, such as 64, 4K or 1M".into())
}

fn parse_sizes(text: &str) -> Result<Sizes, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (from, to) = item.split_once("..").unwrap_or((item, item));
        let (from, to) = (parse_size(from)?, parse_size(to)?);
        if from > to {
            return Err("a range starts with its smaller size".into());
        }
        sizes.extend(doubling(from, to));
    }
    Ok(Sizes(sizes))
}

fn parse_count(text: &str) -> Result<usize, &'static str> {
    let count = text.parse().ok().filter(|count| (1..=1 << 20).contains(count));
    count.ok_or("it takes a number from 1 to 1048576")
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=LONGEST_TIME).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it takes seconds, from 0.001 to 10000000")
}

fn parse_mtu(text: &str) -> Result<Mtu, String> {
    Mtu::new(parse_size(text)?).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_units_lists_and_ranges() {
        assert_eq!(parse_sizes("0..4,3K,1MiB").unwrap().0, [0, 1, 2, 4, 3072, 1 << 20]);
        for bad in ["", "K", "-1", "3G", "8..4", "1,,2", "1T", "99999999999999999999"] {
            assert!(parse_sizes(bad).is_err(), "{bad}");
        }
    }
}
