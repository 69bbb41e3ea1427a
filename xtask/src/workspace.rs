//! Where things are.

use anyhow::{Context, Result};
use std::{
    env,
    path::{Path, PathBuf},
};
use xshell::{Shell, cmd};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    Ok(sh)
}

pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// For downloads that outlast `cargo clean`.
pub fn cache() -> Result<PathBuf> {
    let in_home = || Some(env::home_dir()?.join(".cache"));
    env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(in_home).context("HOME is not set")
}

/// Whether a switch such as `VERBLINE_NO_INSTALL=1` is on.
pub fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// Copies the sources, with those that are not yet committed.
pub fn copy_to(folder: &Path) -> Result<()> {
    let sh = shell()?;
    let files = cmd!(sh, "git ls-files -z --cached --others --exclude-standard").read()?;
    for file in files.split_terminator('\0').filter(|file| sh.path_exists(file)) {
        let copy = folder.join(file);
        sh.create_dir(copy.parent().unwrap_or(folder))?;
        sh.copy_file(file, copy)?;
    }
    Ok(())
}

/// The `verbline-perf` that is built with the tests.
pub fn perf() -> PathBuf {
    target().join("debug/verbline-perf")
}
