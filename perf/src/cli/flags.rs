//! The flags of a benchmark.

use super::{
    output::OutputFlags,
    refused::Refused,
    transfer::TransferFlags,
    tuning::{MemoryFlags, PaceFlags, PathFlags},
    values::{
        AtomicType, LARGEST_COUNT, Sizes, TransportName, WaitName, parse_count, parse_mtu,
        parse_number, parse_seconds, parse_size, parse_sizes, parse_span, parse_transport,
    },
};
use crate::runtime::Runtime;
use clap::{Args, value_parser};
use std::{net::IpAddr, time::Duration};
use verbline::address::Mtu;

#[derive(Clone, Debug, Args)]
pub struct Flags {
    /// The server's name or IP address. Without it, this end is the server
    pub server: Option<String>,

    /// Bytes in a message: 64, 4K, a list such as 8,1M, or doubling as in 0..64M [default: 2 for latency, 64K for bandwidth]
    #[arg(short, long, value_parser = parse_sizes, help_heading = "What to run")]
    pub size: Option<Sizes>,
    /// Run the sizes from 2 B to 8 MiB
    #[arg(short, long, help_heading = "What to run")]
    pub all: bool,
    /// Messages for each size and queue pair
    #[arg(short = 'n', long, default_value_t = 1000, value_parser = value_parser!(u64).range(1..=LARGEST_COUNT), help_heading = "What to run")]
    pub iters: u64,
    /// Run each size for so long instead
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = "What to run")]
    pub duration: Option<Duration>,
    /// With -D, leave so long unmeasured at each end [default: 0, or under a stock name a quarter]
    #[arg(short = 'f', long, value_name = "SECONDS", value_parser = parse_span, help_heading = "What to run")]
    pub margin: Option<Duration>,
    /// Never stop, and print a result after each -D [default: 5 s]
    #[arg(long = "run_infinitely", help_heading = "What to run")]
    pub run_infinitely: bool,
    /// Fill the send queue once before measuring, also against a stock peer
    #[arg(long = "perform_warm_up", conflicts_with = "warm_up", help_heading = "What to run")]
    pub perform_warm_up: bool,
    /// Unmeasured messages before the measured ones, between two verbline ends [default: a tenth, 10000 at most]
    #[arg(long, value_name = "MESSAGES", value_parser = value_parser!(u64).range(..=LARGEST_COUNT), help_heading = "What to run")]
    pub warm_up: Option<u64>,
    /// RC, UC or UD
    #[arg(short, long, value_name = "TRANSPORT", value_parser = parse_transport, default_value = "RC", help_heading = "What to run")]
    pub connection: TransportName,
    /// Queue pairs or connections
    #[arg(short, long = "qp", value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u16).range(1..=16384), help_heading = "What to run")]
    pub queue_pairs: u16,
    /// Both ends send, and the result is the sum
    #[arg(short, long, help_heading = "What to run")]
    pub bidirectional: bool,
    /// The server sends, and the client receives
    #[arg(long, help_heading = "What to run")]
    pub reversed: bool,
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
    /// This end's address for the handshake [default: any]
    #[arg(long = "source_ip", value_name = "IP", help_heading = "Where")]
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
    /// Receives that are posted again together [default: a quarter of -r, 32 at most]
    #[arg(long = "recv_post_list", value_name = "COUNT", value_parser = parse_count, help_heading = "Tuning")]
    pub recv_post_list: Option<usize>,
    /// Signal one request in so many, and the last of each batch [default: 64]
    #[arg(short = 'Q', long, value_name = "COUNT", value_parser = parse_count, help_heading = "Tuning")]
    pub cq_mod: Option<usize>,
    /// READs and atomics under way [default: the device's limit]
    #[arg(short, long, value_name = "COUNT", value_parser = value_parser!(u8).range(1..), help_heading = "Tuning")]
    pub outs: Option<u8>,
    /// The service level
    #[arg(short = 'S', long = "sl", value_name = "LEVEL", value_parser = parse_number::<u8>, help_heading = "Tuning")]
    pub service_level: Option<u8>,
    /// The traffic class
    #[arg(long = "tclass", value_name = "CLASS", value_parser = parse_number::<u8>, help_heading = "Tuning")]
    pub traffic_class: Option<u8>,
    /// Receive through one shared receive queue
    #[arg(long, help_heading = "Tuning")]
    pub use_srq: bool,
    /// Sleep on completion events, as --wait sleep does
    #[arg(short, long, conflicts_with = "wait", help_heading = "Tuning")]
    pub events: bool,
    /// The completion vector that raises those events
    #[arg(short = 'X', long, help_heading = "Tuning")]
    pub vector: Option<u16>,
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
    /// Post with ibv_post_send, as is done in any case
    #[arg(long = "use_old_post_send", help_heading = "Tuning")]
    pub use_old_post_send: bool,

    #[command(flatten)]
    pub path: PathFlags,
    #[command(flatten)]
    pub memory: MemoryFlags,
    #[command(flatten)]
    pub pace: PaceFlags,

    /// Print one JSON object for each result
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Show bandwidth in Gbit/s
    #[arg(long = "report_gbits", help_heading = "Output")]
    pub report_gbits: bool,
    /// Print every latency, sorted
    #[arg(short = 'H', long, help_heading = "Output")]
    pub report_histogram: bool,
    #[command(flatten)]
    pub transfer: TransferFlags,
    #[command(flatten)]
    pub output: OutputFlags,

    #[command(flatten)]
    _refused: Refused,
}
