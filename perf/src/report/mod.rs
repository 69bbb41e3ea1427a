//! Results on standard output, and progress on a terminal.

mod figures;
mod json;
mod table;

pub use json::FORMAT;

use crate::{control::Control, measure::Outcome, settings::Settings};
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::{io::Write, net::SocketAddr, time::Duration};
use verbline::{Device, address::Mtu};

/// What a server prints before its address.
pub const WAITING: &str = "Waiting for a client on ";
/// Shorter runs show no progress.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").context("cannot write to standard output")
}

/// Tells where a server listens, unless that would be the only line that is not JSON.
pub fn announce(settings: &Settings, address: SocketAddr) -> Result<()> {
    match settings.flags.json && settings.flags.port != 0 {
        true => Ok(()),
        false => print(format_args!("{WAITING}{address}")),
    }
}

pub struct Report<'a> {
    settings: &'a Settings,
    device: &'a Device,
    peer: &'static str,
    mtu: Mtu,
    /// What the benchmark chose, for the table's heading.
    details: Vec<(&'static str, String)>,
    has_heading: bool,
    progress: ProgressBar,
}

impl<'a> Report<'a> {
    pub fn new(settings: &'a Settings, device: &'a Device, control: &Control<'_>) -> Self {
        let peer = if control.is_stock { "perftest" } else { "verbline" };
        let (details, progress) = (Vec::new(), ProgressBar::hidden());
        Self { settings, device, peer, mtu: control.mtu, details, has_heading: false, progress }
    }

    pub fn note(&mut self, name: &'static str, value: impl ToString) {
        if !self.has_heading {
            self.details.push((name, value.to_string()));
        }
    }

    fn has_table(&self) -> bool {
        !self.settings.flags.json && !self.settings.flags.pair_server
    }

    pub fn begin(&mut self, size: usize) -> Result<()> {
        let flags = &self.settings.flags;
        let (bar, shape) = match flags.duration {
            Some(_) => (ProgressBar::no_length(), "{spinner} {human_pos}, {elapsed}"),
            None => (
                ProgressBar::new(flags.iters * self.settings.lanes() as u64),
                "{wide_bar} {human_pos}/{human_len}, {eta} left",
            ),
        };
        let style = ProgressStyle::with_template(&format!(" {size} B {shape}"))?;
        self.progress = bar.with_style(style).with_finish(ProgressFinish::AndClear);
        if !std::mem::replace(&mut self.has_heading, true) && self.has_table() {
            print(table::heading(self))?;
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
            table::print_row(self.settings, outcome)
        } else if self.settings.flags.pair_server {
            Ok(())
        } else {
            print(json::object(self, outcome))
        }
    }

    pub fn finish(&self) -> Result<()> {
        if self.has_table() { print(table::RULE) } else { Ok(()) }
    }
}
