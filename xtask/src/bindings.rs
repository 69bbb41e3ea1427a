//! Gives rdma-sys's sources to the generator in `xtask/bindings`.

use crate::packages;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::path::Path;
use xshell::{Shell, cmd};

const KEPT: &str = "src/fabric/verbs/sys/generated";

pub fn write(sh: &Shell) -> Result<()> {
    write_to(sh, KEPT.as_ref())
}

pub fn check(sh: &Shell) -> Result<()> {
    let fresh = sh.create_temp_dir()?;
    write_to(sh, fresh.path())?;
    for file in sh.read_dir(KEPT)? {
        let twin = fresh.path().join(file.file_name().unwrap_or_default());
        let is_current = sh.read_file(&file)? == sh.read_file(twin)?;
        ensure!(is_current, "{} is out of date: run `cargo xtask bindings`", file.display());
    }
    Ok(())
}

fn write_to(sh: &Shell, folder: &Path) -> Result<()> {
    packages::need(sh, packages::C_TOOLS)?;
    let messages = cmd!(
        sh,
        "cargo check --quiet --package verbline --no-default-features --features rdma-sys"
    )
    .arg("--message-format=json-render-diagnostics")
    .read()?;
    let messages = messages.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let path = |field: &str| {
        let is_its = |message: &&Value| {
            message["package_id"].as_str().is_some_and(|id| id.contains("rdma-mummy-sys"))
        };
        let path = messages.iter().filter(is_its).find_map(|message| message[field].as_str());
        path.map(Path::new).with_context(|| format!("cargo names no {field} of rdma-sys"))
    };
    // bindgen writes the first. The second has what it cannot express, such as unions.
    let sources = [
        path("out_dir")?.join("bindings.rs"),
        path("manifest_path")?.with_file_name("src/types.rs"),
    ];
    Ok(cmd!(sh, "cargo run --quiet --package xtask-bindings -- {folder} {sources...}")
        .quiet()
        .run()?)
}
