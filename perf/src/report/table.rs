//! Results for people, in perftest's columns so that scripts which read those read these.

use super::{
    columns::{self, Column},
    figures::Times,
    output::{print, warn},
    setup::Setup,
};
use crate::{
    cli::{Figure, spelling},
    measure::{Bandwidth, Extras, Latency, Outcome},
    settings::Settings,
};
use anyhow::Result;

pub const RULE: &str =
    "---------------------------------------------------------------------------------------";
/// Room for the largest size.
const NARROWEST_COLUMN: usize = 9;

/// Puts each cell under its title, or where a stock tool has it.
fn line(settings: &Settings, cells: &[String]) -> String {
    let cells = cells.iter().zip(Column::all(settings));
    if settings.invocation.is_linked {
        let spaced = |(cell, Column { spacing: (gap, width), .. })| format!("{gap}{cell:width$}");
        return cells.map(spaced).collect();
    }
    let width = |column: Column| column.title(settings).len().max(NARROWEST_COLUMN) + 1;
    let padded = cells.map(|(cell, column)| format!(" {cell:0$}", width(column)));
    padded.collect::<String>().trim_end().to_owned()
}

pub fn titles(settings: &Settings) -> String {
    let columns = Column::all(settings).into_iter();
    match settings.invocation.is_linked {
        true => columns.map(|column| " ".repeat(column.indent) + &column.title(settings)).collect(),
        false => line(settings, &Vec::from_iter(columns.map(|column| column.title(settings)))),
    }
}

/// All that comes before the titles of the columns.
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
    format!("{RULE}\n{}\n{RULE}", rows.collect::<Vec<_>>().join("\n"))
}

pub fn print_row(setup: &Setup<'_>, outcome: &Outcome, extras: &Extras) -> Result<()> {
    let settings = setup.settings;
    let mut row = line(settings, &columns::cells(setup, outcome, extras));
    match outcome {
        Outcome::Latency(latency) => print_samples(setup, latency)?,
        Outcome::Bandwidth(Bandwidth { lost: 0, .. }) => {}
        Outcome::Bandwidth(Bandwidth { lost, size, .. }) if settings.invocation.is_linked => {
            warn(&format!("{lost} messages of {size} bytes were lost"));
        }
        Outcome::Bandwidth(Bandwidth { lost, .. }) => row += &format!("   ({lost} lost)"),
    }
    print(row)?;
    print_counters(extras)
}

/// `-H` and `-U`.
fn print_samples(setup: &Setup<'_>, latency: &Latency) -> Result<()> {
    let (flags, times) = (&setup.settings.flags, Times::as_shown(setup, latency));
    let samples: Box<dyn Iterator<Item = f64>> = if flags.output.report_unsorted {
        Box::new(times.in_order())
    } else if flags.report_histogram {
        Box::new(times.histogram().flat_map(|(time, count)| (0..count).map(move |_| time)))
    } else {
        return Ok(());
    };
    print(if flags.output.report_cycles { "#, cycles" } else { "#, usec" })?;
    (1u64..).zip(samples).try_for_each(|(rank, time)| print(format!("{rank}, {time:.3}")))?;
    print(format_args!("{RULE}\n{}", titles(setup.settings)))
}

fn print_counters(extras: &Extras) -> Result<()> {
    let lines = extras.counters.iter().map(|(name, rise)| format!("\t{name}={rise}\n"));
    if extras.counters.is_empty() { Ok(()) } else { print(lines.collect::<String>()) }
}

/// `--output`.
pub fn print_figure(
    setup: &Setup<'_>,
    figure: Figure,
    outcome: &Outcome,
    extras: &Extras,
) -> Result<()> {
    let figure = match outcome {
        Outcome::Latency(latency) => Times::as_shown(setup, latency).average(),
        Outcome::Bandwidth(result) if figure == Figure::MessageRate => result.rate / 1e6,
        Outcome::Bandwidth(result) => {
            result.average_bytes() / Bandwidth::unit(setup.settings.flags.report_gbits)
        }
    };
    print(format_args!("{figure:.6}"))?;
    print_counters(extras)
}

/// `--report-both`: a table for what this end sent, and one for what the peer did.
pub fn print_directions(setup: &Setup<'_>, sizes: &[[Bandwidth; 2]]) -> Result<()> {
    let mut settings = setup.settings.clone();
    let (flags, extras) = (&mut settings.flags, Extras::default());
    (flags.bidirectional, flags.output.report_per_port, flags.output.cpu_util) =
        (false, false, false);
    let setup =
        Setup { settings: &settings, details: Vec::new(), ends: Default::default(), ..*setup };
    for (index, name) in ["Local", "Remote"].into_iter().enumerate().filter(|_| !sizes.is_empty()) {
        print(format_args!("\n {name} results: \n{RULE}\n{}", titles(&settings)))?;
        for directions in sizes {
            print_row(&setup, &Outcome::Bandwidth(directions[index]), &extras)?;
        }
        print(RULE)?;
    }
    Ok(())
}
