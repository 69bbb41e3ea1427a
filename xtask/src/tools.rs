//! Rust's toolchains, and cargo's plug-ins.

use crate::{
    packages::{has, may_install, succeeds, which},
    workspace,
};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use xshell::{Shell, cmd};

/// The path of a plug-in such as `cargo-nextest`. One that is missing goes into the cache.
pub fn plugin(sh: &Shell, name: &str) -> Result<PathBuf> {
    let folder = workspace::cache()?.join("verbline").join(name);
    let program = which(name).unwrap_or_else(|| folder.join("bin").join(name));
    if !program.exists() {
        ensure!(may_install(), "run this first: cargo install --locked {name}");
        sh.remove_path(&folder)?;
        // Compiling one takes minutes.
        let download =
            cmd!(sh, "micromamba create -qy -p {folder} --override-channels -c conda-forge {name}");
        if !has("micromamba") || download.run().is_err() {
            cmd!(sh, "cargo install --locked --root {folder} {name}").run()?;
        }
    }
    Ok(program)
}

/// The minor version of the Rust in use: 88 for 1.88.0.
pub fn minor_version(sh: &Shell) -> Result<u32> {
    let version = cmd!(sh, "rustc --version").read()?;
    Ok(version.split('.').nth(1).context("rustc gives no version")?.parse()?)
}

fn rustup(sh: &Shell, arguments: &[&str]) -> bool {
    has("rustup") && may_install() && cmd!(sh, "rustup {arguments...}").run().is_ok()
}

/// Whether rustup has this toolchain, or can get it.
pub fn get_toolchain(sh: &Shell, name: &str) -> bool {
    succeeds(cmd!(sh, "rustup run {name} rustc --version").env("RUSTUP_AUTO_INSTALL", "0"))
        || rustup(sh, &["toolchain", "install", "--no-self-update", "--profile", "minimal", name])
}

/// Whether the standard library for this target is here, or rustup can get it.
pub fn get_target(sh: &Shell, target: &str) -> Result<bool> {
    let library = cmd!(sh, "rustc --print target-libdir --target {target}").read()?;
    Ok(sh.path_exists(library) || rustup(sh, &["target", "add", target]))
}

pub fn need_clippy_and_rustfmt(sh: &Shell) -> Result<()> {
    for (component, command) in [("clippy", "clippy"), ("rustfmt", "fmt")] {
        let is_here = succeeds(cmd!(sh, "cargo {command} --version"));
        ensure!(is_here || rustup(sh, &["component", "add", component]), "install {component}");
    }
    Ok(())
}
