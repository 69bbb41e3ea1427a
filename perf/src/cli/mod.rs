//! The command line. A flag that perftest has means the same here.

mod flags;
mod invocation;
mod output;
mod refused;
mod transfer;
mod tuning;
mod values;

pub use flags::Flags;
pub use invocation::{Invocation, parse};
pub use values::{
    AtomicType, Figure, ForcedLink, LARGEST_COUNT, LARGEST_SIZE, LONGEST_TIME, LimiterKind,
    RateUnit, Sizes, TransportName, WaitName, doubling, spelling,
};

use clap::{Args, Parser, Subcommand, error::ErrorKind};
use std::{net::IpAddr, time::Duration};
use values::parse_seconds;

pub const ERROR_PREFIX: &str = "verbline-perf: ";

/// Measures RDMA latency and message rate, on a card or a software fabric.
#[derive(Debug, Parser)]
#[command(version, propagate_version = true, args_override_self = true, infer_long_args = true)]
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
    Call,
    Tagged,
    Transfer,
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
    /// Time of a whole call, one at a time
    CallLat "call-lat" Call Latency;
    /// Rate of calls, with -t under way on each connection
    CallRate "call-rate" Call Bandwidth;
    /// Latency of tagged messages on an Endpoint
    TagLat "tag-lat" Tagged Latency;
    /// Rate of tagged messages on an Endpoint
    TagBw "tag-bw" Tagged Bandwidth;
    /// Rate of scattered pages of -s bytes, in -n transfers
    TransferBw "transfer-bw" Transfer Bandwidth;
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
