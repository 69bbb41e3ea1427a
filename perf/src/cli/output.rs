//! The flags that choose what is reported.

use super::values::{Figure, parse_positive};
use clap::Args;
use std::path::PathBuf;

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// Print every latency, in the order of the run
    #[arg(short = 'U', long)]
    pub report_unsorted: bool,
    /// Show latency in ticks of the CPU's cycle counter
    #[arg(short = 'C', long)]
    pub report_cycles: bool,
    /// With -b, also show each direction
    #[arg(long)]
    pub report_both: bool,
    /// With -O, also show each port
    #[arg(long, requires = "dualport")]
    pub report_per_port: bool,
    /// Show how much these counters of the port rose, such as counters/port_xmit_data
    #[arg(short = 'W', long, value_name = "NAMES", value_delimiter = ',')]
    pub report_counters: Vec<String>,
    /// With -D, show how busy the host's CPUs were
    #[arg(long = "cpu_util")]
    pub cpu_util: bool,
    /// Show 0 as the peak bandwidth
    #[arg(short = 'N', long = "noPeak")]
    pub no_peak: bool,
    /// Print this average alone
    #[arg(long = "output", value_name = "FIGURE", conflicts_with = "json")]
    pub only: Option<Figure>,
    /// Also write the settings and the latest result to a file, under perftest's keys
    #[arg(long = "out_json")]
    pub out_json: bool,
    /// That file
    #[arg(long = "out_json_file", value_name = "FILE", default_value = "perftest_out.json")]
    pub out_json_file: PathBuf,
    /// Fail unless some size reaches this average bandwidth, in the table's unit
    #[arg(short = 'w', long = "limit_bw", value_name = "BANDWIDTH", value_parser = parse_positive)]
    pub limit_bw: Option<f64>,
    /// Fail unless some size reaches so many million messages a second
    #[arg(short = 'y', long = "limit_msgrate", value_name = "MPPS", value_parser = parse_positive)]
    pub limit_msgrate: Option<f64>,
}
