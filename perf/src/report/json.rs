//! A result as one JSON object.

use super::{
    figures::{Times, iterations},
    setup::Setup,
};
use crate::{
    cli::spelling,
    measure::{Bandwidth, Extras, Outcome},
};
use serde_json::{Value, json};

/// The version of every object that this program prints. A new field does not change it.
pub const FORMAT: u32 = 1;
const PERCENTILES: [f64; 10] = [1.0, 10.0, 25.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.9, 99.99];

pub fn object(setup: &Setup<'_>, outcome: &Outcome, extras: &Extras) -> Value {
    let (settings, flags) = (setup.settings, &setup.settings.flags);
    let mut object = json!({
        "format": FORMAT,
        "test": settings.test.name,
        "device": setup.device.name(),
        "fabric": setup.device.fabric().to_string(),
        "peer": setup.peer,
        "transport": spelling(flags.connection),
        "queue_pairs": settings.lanes(),
        "bidirectional": flags.bidirectional,
        "runtime": spelling(flags.runtime),
        "wait": spelling(settings.wait_name()),
        "verified": flags.verify,
    });
    let mut set = |name: &str, value: Value| object[name] = value;
    match outcome {
        Outcome::Latency(latency) => {
            let times = Times::in_microseconds(settings, latency);
            set("size", json!(latency.size));
            set("iterations", json!(latency.iterations));
            times.summary().into_iter().for_each(|(name, time)| set(name, json!(round(time))));
            let percentiles = PERCENTILES.map(|share| (share, round(times.percentile(share))));
            set("percentiles_us", json!(percentiles));
            if flags.report_histogram {
                let steps = times.histogram().map(|(time, count)| json!([round(time), count]));
                set("histogram_us", steps.collect());
            }
            if flags.output.report_unsorted {
                set("samples_us", times.in_order().map(round).collect());
            }
        }
        Outcome::Bandwidth(bandwidth) => {
            let (mebibyte, gigabit) = (Bandwidth::unit(false), Bandwidth::unit(true));
            set("size", json!(bandwidth.size));
            set("iterations", json!(iterations(settings, bandwidth)));
            set("lost", json!(bandwidth.lost));
            set("msg_rate_mpps", json!(round(bandwidth.rate / 1e6)));
            set("bw_mib_s", json!(round(bandwidth.average_bytes() / mebibyte)));
            set("bw_peak_mib_s", json!(round(bandwidth.peak_bytes() / mebibyte)));
            set("bw_gbit_s", json!(round(bandwidth.average_bytes() / gigabit)));
        }
    }
    for (name, parts) in [("directions_mpps", extras.directions), ("ports_mpps", extras.ports)] {
        parts.inspect(|parts| set(name, json!(parts.map(|part| round(part.rate / 1e6)))));
    }
    extras.cpu_percent.inspect(|&percent| set("cpu_percent", json!(round(percent))));
    if !extras.counters.is_empty() {
        set("counters", extras.counters.iter().cloned().collect());
    }
    object
}

/// Keeps six significant digits.
fn round(figure: f64) -> f64 {
    format!("{figure:.5e}").parse().unwrap_or(figure)
}
