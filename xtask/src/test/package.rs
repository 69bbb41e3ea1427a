//! Installs and uses both crates as a user would, outside the checkout and with only Rust and a
//! linker: from their packages, and from a git URL.

use super::context::Context;
use crate::{
    newcomer,
    packages::{self, succeeds},
    tools, workspace,
};
use anyhow::{Context as _, Result, ensure};
use std::{
    ffi::OsStr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};
use xshell::{Cmd, Shell, cmd};

const VERSION: &str = env!("CARGO_PKG_VERSION");

struct User {
    sh: Shell,
    /// A folder with the only programs that cargo may find.
    tools: PathBuf,
    repository: PathBuf,
}

pub fn run(context: &Context) -> Result<()> {
    let Context { sh, report, .. } = context;
    packages::need(sh, &[packages::RDMA_CORE, &["git"]].concat())?;
    ensure!(tools::minor_version(sh)? >= 90, "packaging both crates at once needs Rust 1.90");
    let work = sh.create_temp_dir()?;
    let user = User::new(sh, work.path())?;
    report.check("cargo package", || user.package());
    report.check("from the packages", || user.use_packages());
    report.check("from a git URL", || user.use_git());
    report.check("with no features, and the API docs", || user.build_others());
    if let Some(unshare) = context.unshare("where rdma-core is absent", &["--mount"])? {
        report.check("where rdma-core is absent", || user.hide_rdma_core(&unshare));
    }
    Ok(())
}

impl User {
    fn new(sh: &Shell, work: &Path) -> Result<Self> {
        let (sh, repository) = (sh.clone(), work.join("repository"));
        workspace::copy_to(&repository)?;
        let author = "-c user.name=test -c user.email=test@example.org -c commit.gpgsign=false";
        for line in ["init --quiet", "add --all", &format!("{author} commit --quiet -m snapshot")] {
            cmd!(sh, "git -C {repository}").args(line.split(' ')).quiet().run()?;
        }
        let rust = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?).join("bin");
        sh.change_dir(work);
        // A new folder: in an old one, cargo would verify against an earlier package of this version.
        sh.set_var("CARGO_TARGET_DIR", work.join("target"));
        sh.set_var("CARGO_PROFILE_DEV_DEBUG", "0");
        sh.set_var("CARGO_INCREMENTAL", "0");

        let tools = sh.create_dir("tools")?;
        for name in ["cargo", "rustc", "rustdoc"] {
            symlink(rust.join(name), tools.join(name))?;
        }
        // rustc links through `cc`, which cannot compile without `as`.
        for name in ["cc", "ld"] {
            symlink(packages::which(name).context("there is no linker")?, tools.join(name))?;
        }
        let compile = cmd!(sh, "{tools}/cc -x c -c - -o c.o").env("PATH", &tools).stdin("int c;");
        ensure!(
            !succeeds(compile),
            "this cc compiles C by itself, so it cannot stand for a linker"
        );
        Ok(Self { sh, tools, repository })
    }

    fn cargo(&self, action: &str) -> Cmd<'_> {
        let Self { sh, tools, .. } = self;
        cmd!(sh, "{tools}/cargo {action} --quiet").env("PATH", tools).quiet()
    }

    fn unpacked(&self, name: &str) -> PathBuf {
        self.sh.current_dir().join(format!("{name}-{VERSION}"))
    }

    fn package(&self) -> Result<()> {
        let Self { sh, repository, .. } = self;
        let crates = ["verbline", "verbline-http", "verbline-perf"];
        self.cargo("package")
            .arg("--manifest-path")
            .arg(repository.join("Cargo.toml"))
            .arg("--locked")
            .args(crates.map(|name| format!("--package={name}")))
            .run()?;
        for name in crates {
            cmd!(sh, "tar --extract --touch --file target/package/{name}-{VERSION}.crate")
                .quiet()
                .run()?;
            let read = |file: &str| sh.read_file(self.unpacked(name).join(file));
            ensure!(!read("README.md")?.is_empty(), "{name} has no README");
            for licence in ["LICENSE-MIT", "LICENSE-APACHE"] {
                ensure!(
                    read(licence)? == sh.read_file(repository.join(licence))?,
                    "{name}'s {licence} differs"
                );
            }
            let manifests = read("Cargo.toml")? + &read("Cargo.lock")?;
            ensure!(!manifests.contains("verbline-standin"), "{name} names an unpublished crate");
        }
        Ok(())
    }

    fn use_packages(&self) -> Result<()> {
        let (library, perf) = (self.unpacked("verbline"), self.unpacked("verbline-perf"));
        let patch = format!("patch.crates-io.verbline.path={library:?}");
        self.install("packaged", &["--path", &perf.to_string_lossy(), "--config", &patch])?;
        self.run_readme("on-package", &library, &format!("path = {library:?}"))
    }

    fn use_git(&self) -> Result<()> {
        let url = format!("file://{}", self.repository.display());
        self.install("cloned", &["--git", &url, "verbline-perf"])?;
        self.run_readme("on-git", &self.repository, &format!("git = {url:?}"))
    }

    fn build_others(&self) -> Result<()> {
        let manifest = self.repository.join("Cargo.toml");
        let of = |action, package| {
            self.cargo(action).arg("--manifest-path").arg(&manifest).args([
                "--locked",
                "--package",
                package,
            ])
        };
        of("doc", "verbline").args(["--no-deps", "--features", "serde"]).run()?;
        of("build", "verbline-perf").arg("--no-default-features").run()?;
        self.measure(&["target/debug/verbline-perf"])
    }

    fn hide_rdma_core(&self, unshare: &[&str]) -> Result<()> {
        const PERF: &str = "packaged/bin/verbline-perf";
        const ABSENT: &str = "libibverbs.so.1 is not installed";
        let is_its = |name: &str| {
            ["libibverbs.", "librdmacm.", "libmlx5."].iter().any(|it| name.starts_with(it))
        };
        let libraries = packages::libraries(&self.sh, is_its).join(" ");
        let hide =
            format!("for it in {libraries}; do mount --bind /dev/null $it; done; exec \"$@\"");
        let hidden = [unshare, &["sh", "-ec", &hide, "sh", PERF]].concat();
        self.measure(&hidden)?;
        let is_note = |line: &str| line.starts_with("note rdma-core ") && line.contains(ABSENT);
        self.expect(&hidden, "doctor", is_note)?;
        let overlooks = cmd!(self.sh, "env {PERF} doctor").read()?.contains("is not installed");
        ensure!(!overlooks, "doctor overlooks rdma-core");
        Ok(())
    }

    fn install(&self, root: &str, source: &[&str]) -> Result<()> {
        self.cargo("install").args(["--debug", "--root", root]).args(source).run()?;
        self.measure(&[format!("{root}/bin/verbline-perf")])
    }

    fn run_readme(&self, name: &str, library: &Path, source: &str) -> Result<()> {
        newcomer::write_from_readme(&self.sh, name.as_ref(), library, source)?;
        let _inside = self.sh.push_dir(name);
        self.cargo("run").run()?;
        Ok(self.cargo("run").env("VERBLINE_DEVICE", "net").run()?)
    }

    /// The words of `perf` start `verbline-perf`.
    fn measure(&self, perf: &[impl AsRef<OsStr>]) -> Result<()> {
        for device in ["shm", "net"] {
            let benchmark = format!("send-lat --pair -d {device} -s 64 -n 200");
            self.expect(perf, &benchmark, |line| line.starts_with("64 200 "))?;
            self.expect(perf, "doctor", |line| line.starts_with(&format!("ok {device} loopback")))?;
        }
        Ok(())
    }

    /// Fails unless a line of the output fits, with single spaces between its words.
    fn expect(
        &self,
        perf: &[impl AsRef<OsStr>],
        arguments: &str,
        fits: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let output = cmd!(self.sh, "env {perf...}").args(arguments.split(' ')).read()?;
        let mut lines =
            output.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        ensure!(
            lines.any(|line| fits(&line)),
            "`verbline-perf {arguments}` lacks a line:\n{output}"
        );
        Ok(())
    }
}
