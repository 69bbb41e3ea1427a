//! The columns of a result, and their cells.

use super::{
    figures::{Times, iterations},
    setup::Setup,
};
use crate::{
    measure::{Bandwidth, Extras, Outcome},
    settings::Settings,
};

/// What stands before a text in a stock tool's line, and the least width of that text.
type Spacing = (&'static str, usize);

#[derive(Clone, Copy, Debug)]
pub struct Column {
    /// With "MB" and "usec" for whichever units are in use.
    title: &'static str,
    /// Its name in the file of `--out_json`.
    pub key: &'static str,
    /// The blanks before the title in a stock tool.
    pub indent: usize,
    pub spacing: Spacing,
}

const fn column(title: &'static str, key: &'static str, indent: usize, spacing: Spacing) -> Column {
    Column { title, key, indent, spacing }
}

const SIZE: Column = column("#bytes", "MsgSize", 1, (" ", 7));
const LATENCY: [Column; 9] = [
    SIZE,
    column("#iterations", "n_iterations", 1, (" ", 0)),
    column("t_min[usec]", "t_min", 4, ("          ", 7)),
    column("t_max[usec]", "t_max", 4, ("        ", 7)),
    column("t_typical[usec]", "t_typical", 2, ("      ", 7)),
    column("t_avg[usec]", "t_avg", 4, ("  \t       ", 7)),
    column("t_stdev[usec]", "t_stdev", 4, ("     \t", 7)),
    column("99% percentile[usec]", "percentile_99", 3, ("\t\t", 7)),
    column("99.9% percentile[usec] ", "percentile_99.9", 3, (" \t\t", 7)),
];
/// A stock tool keeps no samples in a timed run, and has only these.
const TIMED_LATENCY: [Column; 4] = [
    SIZE,
    column("#iterations", "n_iterations", 8, ("       ", 0)),
    column("t_avg[usec]", "t_avg", 7, ("            ", 7)),
    column("tps average", "tps_average", 4, ("        ", 7)),
];
const BANDWIDTH: [Column; 5] = [
    SIZE,
    column("#iterations", "n_iterations", 5, ("    ", 10)),
    column("BW peak[MB/sec]", "BW_peak", 4, ("       ", 7)),
    column("BW average[MB/sec]", "BW_average", 4, ("            ", 7)),
    column("MsgRate[Mpps]", "MsgRate", 3, ("\t\t   ", 7)),
];
const PORTS: [Column; 4] = [
    column("BW Port1[MB/sec]", "BW_port1", 3, ("\t   ", 7)),
    column("MsgRate Port1[Mpps]", "MsgRate_port1", 3, ("\t      ", 7)),
    column("BW Port2[MB/sec]", "BW_port2", 3, ("\t    ", 7)),
    column("MsgRate Port2[Mpps]", "MsgRate_port2", 3, ("\t       ", 7)),
];
const CPU: Column = column("CPU_Util[%]", "CPU_util", 4, ("\t    ", 0));

fn has_timed_columns(settings: &Settings) -> bool {
    settings.invocation.is_linked && settings.is_timed()
}

impl Column {
    pub fn all(settings: &Settings) -> Vec<Self> {
        let mut columns = match settings.is_latency() {
            true if has_timed_columns(settings) => TIMED_LATENCY.to_vec(),
            true => LATENCY.to_vec(),
            false => BANDWIDTH.to_vec(),
        };
        columns.extend(PORTS.iter().filter(|_| settings.flags.output.report_per_port));
        columns.extend(settings.shows_cpu().then_some(CPU));
        columns
    }

    pub fn title(self, settings: &Settings) -> String {
        // A stock tool says "usec" also above cycles.
        let says_cycles = settings.flags.output.report_cycles && !settings.invocation.is_linked;
        let title = self.title.replace("usec", if says_cycles { "cycles" } else { "usec" });
        title.replace("MB", if settings.flags.report_gbits { "Gb" } else { "MB" })
    }
}

/// One for each of [`Column::all`].
pub fn cells(setup: &Setup<'_>, outcome: &Outcome, extras: &Extras) -> Vec<String> {
    let (settings, flags) = (setup.settings, &setup.settings.flags);
    let is_linked = settings.invocation.is_linked;
    let mut cells = Vec::new();
    match outcome {
        Outcome::Latency(latency) => {
            let (times, digits) = (Times::as_shown(setup, latency), if is_linked { 2 } else { 3 });
            let figures = match has_timed_columns(settings) {
                true => vec![times.average(), 1e9 / latency.round_trips.mean().max(1.0)],
                false => times.summary().map(|(_, time)| time).to_vec(),
            };
            cells.extend([latency.size.to_string(), latency.iterations.to_string()]);
            cells.extend(figures.iter().map(|figure| format!("{figure:.digits$}")));
        }
        Outcome::Bandwidth(bandwidth) => {
            let unit = Bandwidth::unit(flags.report_gbits);
            let is_faint = bandwidth.average_bytes() / unit < 0.1;
            let digits = if flags.report_gbits && (is_faint || !is_linked) { 6 } else { 2 };
            let peak = if flags.output.no_peak { 0.0 } else { bandwidth.peak_bytes() };
            cells.extend([bandwidth.size.to_string(), iterations(settings, bandwidth).to_string()]);
            cells.push(format!("{:.digits$}", peak / unit));
            for part in [bandwidth].into_iter().chain(extras.ports.iter().flatten()) {
                cells.push(format!("{:.digits$}", part.average_bytes() / unit));
                cells.push(format!("{:.6}", part.rate / 1e6));
            }
        }
    }
    cells.extend(extras.cpu_percent.map(|percent| format!("{percent:.2}")));
    cells
}
