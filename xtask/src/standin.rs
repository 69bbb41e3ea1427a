//! Puts the stand-in card in the place of rdma-core.

use crate::workspace;
use anyhow::{Result, bail};
use std::{
    env,
    io::ErrorKind,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};
use xshell::{Shell, cmd};

/// The profiles that hold a program to the rules of verbs, each in its own way.
pub const STRICT: &[&str] = &["infiniband", "roce", "small", "datagram"];
/// The profiles of real cards and sites.
pub const FAMILIES: &[&str] = &[
    "efa",
    "mana",
    "irdma-roce",
    "irdma",
    "erdma",
    "chelsio",
    "siw",
    "partitioned",
    "container",
    "several",
];
const FOR_COUNTING: &[&str] = &["loopback", "null"];

/// A folder in which the stand-in has the names of rdma-core's libraries.
pub struct Standin(PathBuf);

impl Standin {
    pub fn build(sh: &Shell) -> Result<Self> {
        // A folder of its own, so that this build and the command's do not undo each other.
        let folder = workspace::target().join("standin");
        cmd!(sh, "cargo build --quiet --release --package verbline-standin --target-dir {folder}")
            .quiet()
            .run()?;
        Self::link(&folder.join("release"))
    }

    /// Uses a build that is in `folder` already.
    pub fn link(folder: &Path) -> Result<Self> {
        let links = folder.join("standin");
        std::fs::create_dir_all(&links)?;
        for name in ["libibverbs.so.1", "librdmacm.so.1"] {
            match symlink("../libverbline_standin.so", links.join(name)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => bail!(error),
                _ => {}
            }
        }
        Ok(Self(links))
    }

    pub fn variables(&self, profile: &str) -> [(&'static str, String); 4] {
        // The first two cards of `several` have no like to talk to.
        let near = if profile == "several" { 2 } else { 0 };
        let others = env::var("LD_LIBRARY_PATH").ok().filter(|path| !path.is_empty());
        let others = others.map_or(String::new(), |path| format!(":{path}"));
        [
            ("LD_LIBRARY_PATH", format!("{}{others}", self.0.display())),
            ("VERBLINE_STANDIN", profile.into()),
            ("VERBLINE_DEVICE", format!("standin{near}")),
            ("VERBLINE_TEST_PEER_DEVICE", format!("standin{}", near + 1)),
        ]
    }
}

pub fn run(sh: &Shell, arguments: &[&str]) -> Result<()> {
    let profiles = [STRICT, FAMILIES, FOR_COUNTING].concat();
    match arguments {
        [profile, program, rest @ ..] if profiles.contains(profile) => {
            let variables = Standin::build(sh)?.variables(profile);
            let error = Command::new(program).args(rest).envs(variables).exec();
            bail!("cannot run {program}: {error}")
        }
        _ => bail!(
            "usage: cargo xtask standin PROFILE COMMAND... The profiles: {}",
            profiles.join(" ")
        ),
    }
}
