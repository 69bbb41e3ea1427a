//! The project's chores.

mod bindings;
mod build_time;
mod demo;
mod fuzz;
mod mutants;
mod newcomer;
mod packages;
mod standin;
mod test;
mod tools;
mod vm;
mod workspace;

use anyhow::{Result, bail};
use std::{env, os::unix::process::CommandExt, process::Command, process::ExitCode};
use xshell::cmd;

const USAGE: &str = "usage: cargo xtask CHORE

  test [LEG...] [-- NAME...]     runs the checks; docs/testing.md lists the legs
  demo                           measures latency and message rate on the best device here
  compare [ARGUMENT...]          measures verbline beside its peers; takes --help
  standin PROFILE COMMAND...     runs a command on the stand-in card
  vm [OPTION...] COMMAND...      runs a command on Soft-RoCE, in QEMU; takes --help
  fuzz [SECONDS] [TARGET]        fuzzes each target, or one, for 600 seconds or as told
  mutants [--check] [NAME...]    breaks rules of real cards, and expects the tests to notice
  bindings [--check]             writes the kept declarations of rdma-core again
  build-time [PAIRS]             times clean builds of the README's program and of one on tokio
  install PACKAGE...             installs those of Debian's packages that are missing

On Debian and Ubuntu each installs what it lacks, unless VERBLINE_NO_INSTALL=1. Elsewhere it names it.";

fn main() -> ExitCode {
    // SAFETY: there is no other thread yet.
    unsafe { reset_environment() };
    let arguments: Vec<_> = env::args().skip(1).collect();
    run(&Vec::from_iter(arguments.iter().map(String::as_str))).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(arguments: &[&str]) -> Result<ExitCode> {
    let sh = &workspace::shell()?;
    match arguments {
        ["test", rest @ ..] => test::run(rest)?,
        ["demo"] => demo::run(sh)?,
        ["compare", rest @ ..] => {
            packages::need(sh, &["python3"])?;
            bail!(Command::from(cmd!(sh, "python3 -B scripts/comparison {rest...}")).exec())
        }
        ["standin", rest @ ..] => standin::run(sh, rest)?,
        ["vm", rest @ ..] => return Ok(vm::run(rest)),
        ["fuzz", rest @ ..] => fuzz::run(sh, rest)?,
        ["mutants", "--check", names @ ..] => mutants::check(sh, names)?,
        ["mutants", names @ ..] => mutants::run(sh, names)?,
        ["bindings"] => bindings::write(sh)?,
        ["bindings", "--check"] => bindings::check(sh)?,
        ["build-time", rest @ ..] => build_time::run(sh, rest)?,
        ["install", names @ ..] => packages::need(sh, names)?,
        [test::BETWEEN_NAMESPACES, perf] => test::between_namespaces(sh, perf)?,
        [] | ["help" | "--help" | "-h"] => println!("{USAGE}"),
        _ => bail!("`{}` is not a chore, or not its arguments\n\n{USAGE}", arguments.join(" ")),
    }
    Ok(ExitCode::SUCCESS)
}

/// # Safety
/// No other thread uses the environment.
unsafe fn reset_environment() {
    // `cargo run` sets these. A build script that watches them would run again, and the number of
    // threads would reach the virtual machine, where tests are short of processor time.
    let is_from_cargo = |name: &str| {
        ["CARGO", "RUST_TEST_THREADS"].contains(&name)
            || name.starts_with("CARGO_PKG_")
            || name.starts_with("CARGO_MANIFEST_")
    };
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_from_cargo)) {
        // SAFETY: the caller's promise.
        unsafe { env::remove_var(name) };
    }
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    // SAFETY: as above.
    unsafe { env::set_var("PATH", path) };
}
