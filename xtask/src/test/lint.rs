//! The checks that run no test.

use super::context::{Context, EVERYTHING};
use crate::{bindings, mutants, packages, tools, workspace};
use anyhow::{Context as _, Result};
use serde_json::Value;
use std::path::PathBuf;
use xshell::{Cmd, Shell, cmd};

const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];

/// Gives the path of cargo-deny.
pub fn install(sh: &Shell) -> Result<PathBuf> {
    packages::need(sh, packages::C_TOOLS)?;
    tools::need_clippy_and_rustfmt(sh)?;
    tools::plugin(sh, "cargo-deny")
}

pub fn run(Context { sh, report, .. }: &Context) -> Result<()> {
    let deny = install(sh)?;
    let check = |title: &str, command: Cmd| report.check(title, || Ok(command.quiet().run()?));
    check("formatting", cmd!(sh, "cargo fmt --all --check"));
    check("licences", cmd!(sh, "{deny} --locked {EVERYTHING...} check licenses"));
    check(
        "no C tools by default",
        cmd!(
            sh,
            "{deny} --locked --manifest-path perf/Cargo.toml --exclude-dev check --config deny.toml bans"
        ),
    );
    check(
        "clippy",
        cmd!(sh, "cargo clippy --quiet {EVERYTHING...} --all-targets {DENY_WARNINGS...}"),
    );
    let published = published_features(sh)?;
    for (package, features) in &published {
        // A crate's only feature was checked with all features.
        let singly = features.iter().map(String::as_str).filter(|_| features.len() > 1);
        for feature in [""].into_iter().chain(singly) {
            let alone = cmd!(sh, "cargo clippy --quiet --package {package} --no-default-features");
            let title = format!("{package} with the features [{feature}]");
            check(&title, alone.args(["--features", feature]).args(DENY_WARNINGS));
        }
    }
    let packages = published.iter().flat_map(|(package, _)| ["--package", package]);
    let rustdoc = cmd!(sh, "cargo doc --quiet {packages...} --all-features --no-deps");
    check("rustdoc", rustdoc.env("RUSTDOCFLAGS", "-D warnings"));
    report.check("the kept bindings are current", || bindings::check(sh));
    report.check("the mutants still apply", || mutants::check(sh, &[]));
    report.check("the fuzz targets", || fuzz_targets(sh));
    Ok(())
}

/// Each crate that users can get, with its features.
fn published_features(sh: &Shell) -> Result<Vec<(String, Vec<String>)>> {
    let metadata = cmd!(sh, "cargo metadata --format-version 1 --no-deps").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("cargo lists no packages")?;
    let features = |package: &Value| {
        let names = package["features"].as_object()?.keys().filter(|name| *name != "default");
        Some((package["name"].as_str()?.into(), names.cloned().collect()))
    };
    let published = packages.iter().filter(|package| package["publish"].is_null());
    published.map(features).collect::<Option<_>>().context("cargo lists no features")
}

/// Builds them on stable Rust, without the instrumentation that only fuzzing needs.
fn fuzz_targets(sh: &Shell) -> Result<()> {
    let _inside = sh.push_dir("fuzz");
    let _flags = sh.push_env("RUSTFLAGS", "--cfg fuzzing -D warnings");
    let _target = sh.push_env("CARGO_TARGET_DIR", workspace::target().join("fuzz"));
    cmd!(sh, "cargo fmt --check").quiet().run()?;
    // One pass lints and builds.
    let build =
        cmd!(sh, "cargo build --quiet --locked").env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
    Ok(build.quiet().run()?)
}
