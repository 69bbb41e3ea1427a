//! Results on standard output, and progress on a terminal.

mod columns;
mod cycles;
mod figures;
mod json;
mod limits;
mod output;
mod setup;
mod stock;
mod table;

pub use json::FORMAT;
pub use output::{WAITING, announce, print, warn};
pub use setup::End;

use crate::{
    control::Control,
    measure::{Bandwidth, Extras, Outcome},
    settings::{Settings, length::Length},
};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use limits::Best;
use setup::Setup;
use std::time::Duration;
use verbline::Device;

/// Shorter runs show no progress.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);

pub struct Report<'a> {
    setup: Setup<'a>,
    has_heading: bool,
    progress: ProgressBar,
    /// Each size's two directions, which get tables of their own at the end.
    directions: Vec<[Bandwidth; 2]>,
    best: Best,
}

impl<'a> Report<'a> {
    pub fn new(settings: &'a Settings, device: &'a Device, control: &Control<'_>) -> Result<Self> {
        let peer = if control.is_stock { "perftest" } else { "verbline" };
        let cycles =
            settings.flags.output.report_cycles.then(cycles::per_nanosecond).transpose()?;
        let (details, ends, directions, best) = Default::default();
        let setup = Setup { settings, device, peer, mtu: control.mtu, details, ends, cycles };
        Ok(Self { setup, has_heading: false, progress: ProgressBar::hidden(), directions, best })
    }

    pub fn note_ends(&mut self, local: Vec<End>, remote: Vec<End>) {
        self.setup.ends = [local, remote];
    }

    pub fn note(&mut self, name: &'static str, value: impl ToString) {
        if !self.has_heading {
            self.setup.details.push((name, value.to_string()));
        }
    }

    fn has_table(&self) -> bool {
        let flags = &self.setup.settings.flags;
        !flags.json && !flags.pair_server && flags.output.only.is_none()
    }

    /// The target of a latency test has a heading and no more.
    fn has_rows(&self) -> bool {
        self.has_table() && !(self.setup.settings.is_latency() && self.setup.settings.is_passive())
    }

    pub fn begin(&mut self, size: usize) -> Result<()> {
        let settings = self.setup.settings;
        let (bar, shape) = match settings.length() {
            Length::Count(count) => (
                ProgressBar::new(count * settings.lanes() as u64),
                "{wide_bar} {human_pos}/{human_len}, {eta} left",
            ),
            _ => (ProgressBar::no_length(), "{spinner} {human_pos}, {elapsed}"),
        };
        let style = ProgressStyle::with_template(&format!(" {size} B {shape}"))?;
        self.progress = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        if !std::mem::replace(&mut self.has_heading, true) && self.has_table() {
            let heading =
                if settings.invocation.is_linked { stock::heading } else { table::heading };
            print(heading(&self.setup))?;
            if self.has_rows() {
                print(table::titles(settings))?;
            }
        }
        Ok(())
    }

    pub fn show_progress(&self, messages: u64) {
        if self.progress.elapsed() > PROGRESS_DELAY {
            self.progress.set_position(messages);
        }
    }

    pub fn add(&mut self, outcome: &Outcome, extras: &Extras) -> Result<()> {
        let (setup, flags) = (&self.setup, &self.setup.settings.flags);
        self.progress = ProgressBar::hidden();
        self.directions.extend(extras.directions.filter(|_| !flags.run_infinitely));
        if let Outcome::Bandwidth(bandwidth) = outcome {
            self.best.add(setup.settings, bandwidth);
        }
        if flags.output.out_json {
            stock::write_file(setup, outcome, extras)?;
        }
        match flags.output.only {
            _ if flags.pair_server => Ok(()),
            Some(figure) => table::print_figure(setup, figure, outcome, extras),
            None if flags.json => print(json::object(setup, outcome, extras)),
            None => table::print_row(setup, outcome, extras),
        }
    }

    /// Ends the table. Fails if the results are below a limit.
    pub fn finish(&self) -> Result<()> {
        if self.has_rows() {
            print(table::RULE)?;
            table::print_directions(&self.setup, &self.directions)?;
        }
        self.best.check(self.setup.settings)
    }
}
