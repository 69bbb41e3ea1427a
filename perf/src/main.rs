//! RDMA benchmarks on verbline's public async API. On a card, either end can be a stock perftest.

#![forbid(unsafe_code)]

mod benchmarks;
mod cli;
mod control;
mod devices;
mod doctor;
mod measure;
mod pair;
mod payload;
mod report;
mod run;
mod runtime;
mod selftest;
mod session;
mod settings;
mod soak;

use anyhow::Result;
use clap::Parser;
use cli::{Cli, Command};
use settings::Settings;
use std::{io::Write, process::ExitCode};

const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => match cli::complaint(&error) {
            Some(complaint) => return fail(&complaint, ExitCode::from(BAD_USAGE)),
            None => error.exit(),
        },
    };
    let outcome = match command {
        Command::Devices { json } => devices::list(json),
        Command::Doctor { host: None } => doctor::run(),
        Command::Doctor { host: Some(host) } => doctor::trace(&host),
        Command::Soak(flags) => soak::run(&flags),
        Command::Selftest(flags) => selftest::run(&flags),
        Command::Benchmark(benchmark) => match Settings::new(benchmark) {
            Ok(settings) => benchmark_here(settings),
            Err(error) => return fail(&error.to_string(), ExitCode::from(BAD_USAGE)),
        },
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => fail(&format!("{error:#}"), ExitCode::FAILURE),
    }
}

fn benchmark_here(settings: Settings) -> Result<()> {
    for flag in settings.ignored_flags().into_iter().filter(|_| !settings.flags.pair_server) {
        warn(&format!("{} chooses by itself, and ignores {flag}", settings.test.name));
    }
    if settings.flags.pair { pair::run(settings) } else { run::run(&settings) }
}

fn fail(message: &str, code: ExitCode) -> ExitCode {
    warn(message);
    code
}

fn warn(message: &str) {
    let line = message.split_whitespace().collect::<Vec<_>>().join(" ");
    // With no standard error, the status alone has to tell.
    let _ = writeln!(std::io::stderr(), "{}{line}", cli::ERROR_PREFIX);
}
