//! Results on standard output, and progress on a terminal.

mod figures;
mod json;
mod output;
mod setup;
mod table;

pub use json::FORMAT;
pub use output::{WAITING, announce, print};

use crate::{control::Control, measure::Outcome, settings::Settings};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use setup::Setup;
use std::time::Duration;
use verbline::Device;

/// Shorter runs show no progress.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);

pub struct Report<'a> {
    setup: Setup<'a>,
    has_heading: bool,
    progress: ProgressBar,
}

impl<'a> Report<'a> {
    pub fn new(settings: &'a Settings, device: &'a Device, control: &Control<'_>) -> Self {
        let peer = if control.is_stock { "perftest" } else { "verbline" };
        let setup = Setup { settings, device, peer, mtu: control.mtu, details: Vec::new() };
        Self { setup, has_heading: false, progress: ProgressBar::hidden() }
    }

    pub fn note(&mut self, name: &'static str, value: impl ToString) {
        if !self.has_heading {
            self.setup.details.push((name, value.to_string()));
        }
    }

    fn has_table(&self) -> bool {
        !self.setup.settings.flags.json && !self.setup.settings.flags.pair_server
    }

    pub fn begin(&mut self, size: usize) -> Result<()> {
        let flags = &self.setup.settings.flags;
        let (bar, shape) = match flags.duration {
            Some(_) => (ProgressBar::no_length(), "{spinner} {human_pos}, {elapsed}"),
            None => (
                ProgressBar::new(flags.iters * self.setup.settings.lanes() as u64),
                "{wide_bar} {human_pos}/{human_len}, {eta} left",
            ),
        };
        let style = ProgressStyle::with_template(&format!(" {size} B {shape}"))?;
        self.progress = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        if !std::mem::replace(&mut self.has_heading, true) && self.has_table() {
            print(table::heading(&self.setup))?;
        }
        Ok(())
    }

    pub fn show_progress(&self, messages: u64) {
        if self.progress.elapsed() > PROGRESS_DELAY {
            self.progress.set_position(messages);
        }
    }

    pub fn add(&mut self, outcome: &Outcome) -> Result<()> {
        self.progress = ProgressBar::hidden();
        if self.has_table() {
            table::print_row(self.setup.settings, outcome)
        } else if self.setup.settings.flags.pair_server {
            Ok(())
        } else {
            print(json::object(&self.setup, outcome))
        }
    }

    pub fn finish(&self) -> Result<()> {
        if self.has_table() { print(table::RULE) } else { Ok(()) }
    }
}
