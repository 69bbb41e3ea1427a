//! RDMA benchmarks on verbline's public async API. On a card, either end can be a stock perftest.

#![deny(unsafe_code)]

mod benchmarks;
#[cfg(all(test, feature = "verbs"))]
mod card_tests;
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
use cli::{Cli, Command};
use settings::Settings;
use std::process::ExitCode;

const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    let (Cli { command }, invocation) = match cli::parse(std::env::args_os().collect()) {
        Ok(parsed) => parsed,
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
        Command::Benchmark(benchmark) => match Settings::new(benchmark, invocation) {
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
    if settings.flags.pair { pair::run(settings) } else { run::run(&settings) }
}

fn fail(message: &str, code: ExitCode) -> ExitCode {
    report::warn(message);
    code
}
