//! What the legs share.

use super::{
    report::Report,
    suite::{Run, Suite},
};
use crate::packages::{self, succeeds};
use anyhow::Result;
use std::{
    cell::OnceCell,
    env,
    fs::File,
    process::{Child, Command, Stdio},
};
use xshell::{Shell, TempDir, cmd};

/// One choice of packages and features for all legs, so that cargo builds each dependency once.
pub const EVERYTHING: [&str; 2] = ["--workspace", "--all-features"];

pub struct Context {
    pub sh: Shell,
    pub report: Report,
    /// Parts of the names of the tests to run. With none, all run.
    pub names: Vec<String>,
    suite: OnceCell<Suite>,
}

impl Context {
    pub fn new(sh: Shell, names: Vec<String>) -> Self {
        Self { sh, report: Report::new(!names.is_empty()), names, suite: OnceCell::new() }
    }

    /// All tests of the workspace, built on first use.
    pub fn suite(&self) -> Result<&Suite> {
        if let Some(suite) = self.suite.get() {
            return Ok(suite);
        }
        packages::need(&self.sh, &[packages::C_TOOLS, packages::RDMA_CORE].concat())?;
        let suite = Suite::build(&self.sh, &self.names, |cargo| cargo.args(EVERYTHING))?;
        Ok(self.suite.get_or_init(|| suite))
    }

    pub fn test(&self, title: &str, run: Run) -> Result<()> {
        let suite = self.suite()?;
        self.report.tests(title, || suite.run(&run));
        Ok(())
    }

    /// The start of a command that runs as root in new `namespaces`. If this user cannot have them,
    /// the check called `title` is skipped.
    pub fn unshare(
        &self,
        title: &str,
        namespaces: &[&'static str],
    ) -> Result<Option<Vec<&'static str>>> {
        let as_root = if packages::is_root(&self.sh)? { None } else { Some("--map-root-user") };
        let words = Vec::from_iter(
            ["unshare"].into_iter().chain(as_root).chain(namespaces.iter().copied()),
        );
        let works = succeeds(cmd!(self.sh, "env").args(&words).arg("true"));
        if !works {
            self.report.skip(title, "it needs root or user namespaces");
        }
        Ok(works.then_some(words))
    }
}

/// Another chore, which runs in the time that the tests leave idle.
pub struct Background {
    child: Child,
    output: TempDir,
}

impl Background {
    pub fn start(sh: &Shell, arguments: &[&str]) -> Result<Self> {
        let (xtask, output) = (env::current_exe()?, sh.create_temp_dir()?);
        let log = File::create(output.path().join("log"))?;
        let mut command = Command::from(cmd!(sh, "nice -n 19 {xtask} {arguments...}"));
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
        Ok(Self { child, output })
    }

    /// Waits for it, and prints its output.
    pub fn finish(mut self) -> Result<()> {
        let status = self.child.wait()?;
        print!("{}", String::from_utf8_lossy(&std::fs::read(self.output.path().join("log"))?));
        anyhow::ensure!(status.success(), "it ended with {status}");
        Ok(())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        _ = self.child.kill();
    }
}
