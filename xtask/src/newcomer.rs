//! New crates outside the workspace, as a user would make them.

use anyhow::{Context, Result};
use std::path::Path;
use xshell::Shell;

pub fn write(sh: &Shell, folder: &Path, dependencies: &str, program: &str) -> Result<()> {
    let package = "[package]\nname = \"newcomer\"\nedition = \"2024\"\n\n[workspace]\n";
    sh.write_file(
        folder.join("Cargo.toml"),
        format!("{package}\n[dependencies]\n{dependencies}\n"),
    )?;
    Ok(sh.write_file(folder.join("src/main.rs"), program)?)
}

/// Writes the first program in the README of `library`. `source` tells cargo where verbline is.
pub fn write_from_readme(sh: &Shell, folder: &Path, library: &Path, source: &str) -> Result<()> {
    let readme = sh.read_file(library.join("README.md"))?;
    let block = readme.split_once("```rust\n").and_then(|(_, rest)| rest.split_once("```"));
    let (program, _) =
        block.filter(|it| it.0.contains("verbline")).context("the README has no program")?;
    let mut dependencies = format!("verbline = {{ {source} }}\n");
    for (name, line) in [
        ("futures::", "futures = \"0.3\"\n"),
        ("tokio::", "tokio = { version = \"1\", features = [\"full\"] }\n"),
    ] {
        if program.contains(name) {
            dependencies += line;
        }
    }
    write(sh, folder, &dependencies, program)
}
