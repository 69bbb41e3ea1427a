//! Results for people, in perftest's columns so that scripts which read those read these.

use super::{
    figures::{Microseconds, iterations},
    print,
    setup::Setup,
};
use crate::{
    cli::spelling,
    measure::{Bandwidth, Outcome},
    settings::Settings,
};
use anyhow::Result;

pub const RULE: &str =
    "---------------------------------------------------------------------------------------";

fn titles(settings: &Settings) -> Vec<&'static str> {
    let figures: &[_] = match (settings.is_latency(), settings.flags.report_gbits) {
        (true, _) => &[
            "t_min[usec]",
            "t_max[usec]",
            "t_typical[usec]",
            "t_avg[usec]",
            "t_stdev[usec]",
            "99% percentile[usec]",
            "99.9% percentile[usec]",
        ],
        (false, false) => &["BW peak[MB/sec]", "BW average[MB/sec]", "MsgRate[Mpps]"],
        (false, true) => &["BW peak[Gb/sec]", "BW average[Gb/sec]", "MsgRate[Mpps]"],
    };
    [&["#bytes   ", "#iterations"], figures].concat()
}

/// Puts each cell under its title.
fn line(settings: &Settings, cells: &[impl AsRef<str>]) -> String {
    let padded = cells.iter().zip(titles(settings));
    let padded = padded.map(|(cell, title)| format!(" {:1$}", cell.as_ref(), title.len() + 1));
    padded.collect::<String>().trim_end().to_owned()
}

pub fn heading(setup: &Setup<'_>) -> String {
    let Setup { settings, device, .. } = setup;
    let mut details = vec![
        ("Test", settings.test.name.to_owned()),
        ("Device", format!("{} ({})", device.name(), device.fabric())),
        ("Peer", setup.peer.to_owned()),
        ("Verified", if settings.flags.verify { "yes" } else { "no" }.to_owned()),
        ("Runtime", spelling(settings.flags.runtime)),
        ("Wait", spelling(settings.wait_name())),
        ("Mtu", setup.mtu.to_string()),
    ];
    details.extend(setup.details.iter().cloned());
    let rows = details.chunks(2).map(|row| {
        let cells = row.iter().map(|(name, value)| format!(" {name:16}: {value:24}"));
        cells.collect::<String>().trim_end().to_owned()
    });
    let rows = rows.collect::<Vec<_>>().join("\n");
    format!("{RULE}\n{rows}\n{RULE}\n{}", line(settings, &titles(settings)))
}

pub fn print_row(settings: &Settings, outcome: &Outcome) -> Result<()> {
    match outcome {
        Outcome::Latency(latency) => {
            let times = Microseconds::new(settings, latency);
            if settings.flags.report_histogram {
                print("#, usec")?;
                let each =
                    times.histogram().flat_map(|(time, count)| (0..count).map(move |_| time));
                (1u64..)
                    .zip(each)
                    .try_for_each(|(rank, time)| print(format!("{rank}, {time:.3}")))?;
                print(format_args!("{RULE}\n{}", line(settings, &titles(settings))))?;
            }
            let mut cells = vec![latency.size.to_string(), latency.iterations.to_string()];
            cells.extend(times.summary().map(|(_, time)| format!("{time:.3}")));
            print(line(settings, &cells))
        }
        Outcome::Bandwidth(bandwidth) => {
            let unit = Bandwidth::unit(settings.flags.report_gbits);
            let digits = if settings.flags.report_gbits { 6 } else { 2 };
            let cells = [
                bandwidth.size.to_string(),
                iterations(settings, bandwidth).to_string(),
                format!("{:.digits$}", bandwidth.peak_bytes() / unit),
                format!("{:.digits$}", bandwidth.average_bytes() / unit),
                format!("{:.6}", bandwidth.rate / 1e6),
            ];
            match bandwidth.lost {
                0 => print(line(settings, &cells)),
                lost => print(format_args!("{}   ({lost} lost)", line(settings, &cells))),
            }
        }
    }
}
