//! Test programs that are built once, and then run in many ways without asking cargo again.

use super::tally::Results;
use crate::{tools, vm};
use anyhow::{Context, Result};
use serde_json::Value;
use std::{
    env,
    io::{self, BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
};
use xshell::{Cmd, Shell, TempDir, cmd};

/// Where `.config/nextest.toml` has the report written.
const REPORT: &str = "target/nextest/xtask/junit.xml";

pub struct Suite {
    sh: Shell,
    nextest: PathBuf,
    /// What nextest knows of the build.
    metadata: TempDir,
    /// The user's choice of tests, by parts of their names.
    names: Vec<String>,
}

/// Some of a suite's tests, and how to run them.
#[derive(Default)]
pub struct Run {
    filterset: String,
    is_of_ignored: bool,
    variables: Vec<(&'static str, String)>,
    wrapper: Vec<&'static str>,
}

impl Run {
    /// The tests that a filterset of nextest's chooses.
    pub fn of(filterset: &str) -> Self {
        Self { filterset: filterset.into(), ..Self::default() }
    }

    /// Those of them that are `#[ignore]`d.
    pub fn of_ignored(filterset: &str) -> Self {
        Self { is_of_ignored: true, ..Self::of(filterset) }
    }

    pub fn with(
        mut self,
        variables: impl IntoIterator<Item = (&'static str, impl Into<String>)>,
    ) -> Self {
        self.variables.extend(variables.into_iter().map(|(name, value)| (name, value.into())));
        self
    }

    /// Under a command such as `unshare`.
    pub fn under(self, wrapper: &[&'static str]) -> Self {
        Self { wrapper: wrapper.into(), ..self }
    }
}

impl Suite {
    /// `choose` adds cargo's options and variables.
    pub fn build(sh: &Shell, names: &[String], choose: impl FnOnce(Cmd) -> Cmd) -> Result<Self> {
        let (nextest, metadata) = (tools::plugin(sh, "cargo-nextest")?, sh.create_temp_dir()?);
        let list =
            cmd!(sh, "{nextest} nextest list --list-type binaries-only --message-format json");
        let binaries = choose(list).read().context("the tests do not build")?;
        sh.write_file(metadata.path().join("binaries"), binaries)?;
        let packages = cmd!(sh, "cargo metadata --format-version 1 --no-deps").read()?;
        sh.write_file(metadata.path().join("cargo"), packages)?;
        Ok(Self { sh: sh.clone(), nextest, metadata, names: names.into() })
    }

    fn nextest(&self, action: &[&str], run: &Run) -> Cmd<'_> {
        let Self { sh, nextest, metadata, names } = self;
        let (Run { filterset, wrapper, .. }, metadata) = (run, metadata.path());
        let ignored = if run.is_of_ignored { "only" } else { "default" };
        cmd!(
            sh,
            "env {wrapper...} {nextest} nextest {action...} -E {filterset} --run-ignored {ignored}
             --binaries-metadata {metadata}/binaries --cargo-metadata {metadata}/cargo -- {names...}"
        )
        .envs(run.variables.iter().cloned())
    }

    pub fn run(&self, run: &Run) -> Result<(Results, bool)> {
        self.sh.remove_path(REPORT)?;
        let nextest = self.nextest(&["run", "--profile", "xtask", "--no-tests", "pass"], run);
        // Its own counts would take each skip for a pass, and each test of another leg for a skip.
        let is_noise = |line: &str| {
            ["Summary [", "Starting ", "Nextest run ID", "──"]
                .iter()
                .any(|it| line.trim_start().starts_with(it))
        };
        let (_, succeeded) = relay(nextest, is_noise)?;
        Ok((Results::from_junit(&self.sh.read_file(REPORT)?)?, succeeded))
    }

    /// Makes these runs in one boot of the virtual machine, in their order.
    ///
    /// nextest only chooses the tests. Under emulation a process for each would double their time.
    pub fn run_in_vm(
        &self,
        options: &[&str],
        variables: &[(&str, &str)],
        runs: &[Run],
    ) -> Result<(Results, bool)> {
        let (mut script, mut all_names) = (String::from("failed=0\n"), Vec::new());
        for run in runs {
            for (program, names) in self.list(run)? {
                let flags = ["--quiet", "--include-ignored", "--exact"];
                let words =
                    [&*program].into_iter().chain(flags).chain(names.iter().map(|it| &**it));
                script += &format!("{} || failed=1\n", vm::quote(words));
                all_names.extend(names);
            }
        }
        if all_names.is_empty() {
            return Ok((Results::default(), true));
        }
        let (xtask, file) = (env::current_exe()?, self.metadata.path().join("guest"));
        self.sh.write_file(&file, script + "exit $failed\n")?;
        let boot =
            cmd!(self.sh, "{xtask} vm {options...} bash {file}").envs(variables.iter().copied());
        run_libtest(boot, &Vec::from_iter(all_names.iter().map(String::as_str)))
    }

    /// Each program that has chosen tests, with their names.
    fn list(&self, run: &Run) -> Result<Vec<(String, Vec<String>)>> {
        let listing = self.nextest(&["list", "--message-format", "json"], run).read()?;
        let listing: Value = serde_json::from_str(&listing)?;
        let suites = listing["rust-suites"].as_object().context("nextest lists no programs")?;
        let programs = suites.values().filter_map(|suite| {
            let cases = suite["testcases"].as_object()?.iter();
            let chosen = cases.filter(|(_, case)| case["filter-match"]["status"] == "matches");
            let names: Vec<_> = chosen.map(|(name, _)| name.clone()).collect();
            Some((suite["binary-path"].as_str()?.into(), names)).filter(|it| !it.1.is_empty())
        });
        Ok(programs.collect())
    }
}

/// Runs a command whose output is that of libtest, for the tests called `names`.
pub fn run_libtest(command: Cmd, names: &[&str]) -> Result<(Results, bool)> {
    let is_noise = |line: &str| {
        ["", "running 0 tests"].contains(&line) || line.starts_with("test result: ok.")
    };
    let (output, succeeded) = relay(command, is_noise)?;
    Ok((Results::from_libtest(&output, names), succeeded))
}

/// Prints a command's output as it comes, less the noise. Gives all of it, and whether it succeeded.
fn relay(command: Cmd, is_noise: impl Fn(&str) -> bool) -> Result<(String, bool)> {
    let (reader, writer) = io::pipe()?;
    let mut child = Command::from(command)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    let mut output = String::new();
    for line in BufReader::new(reader).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        if !is_noise(&line) {
            println!("{line}");
        }
        output += &(line + "\n");
    }
    Ok((output, child.wait()?.success()))
}
