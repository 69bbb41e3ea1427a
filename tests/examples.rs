//! Runs every example with no arguments, on the device that `VERBLINE_DEVICE` names.

use std::{
    io::Write,
    path::Path,
    process::{Command, Stdio},
};
use verbline::Device;

/// The status with which an example says that this machine or device cannot run it.
const CANNOT_RUN: i32 = 77;

#[test]
fn every_example_runs_to_its_end() {
    let built = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples");
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples");
    let lacks_connections = !Device::open_default().unwrap().capabilities().reliable_connected;
    let (mut ran, mut failures) = (0, Vec::new());
    for source in sources.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if source.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        let name = source.file_stem().unwrap().to_str().unwrap();
        if !cfg!(feature = "tokio") && needs_tokio_feature(name) {
            say_skipped(name, "it needs `--features tokio`");
            continue;
        }
        let program = built.join(name);
        assert!(program.exists(), "{name} is not built: run `cargo build --examples` first");
        let output = Command::new("timeout").arg("120").arg(program).stdin(Stdio::null()).output();
        let output = output.unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        match output.status.code() {
            Some(0) => ran += 1,
            Some(CANNOT_RUN) => say_skipped(name, errors.trim()),
            _ if lacks_connections && errors.contains("unsupported on") => {
                say_skipped(name, errors.trim());
            }
            _ => failures.push(format!("{name}: {}\n{errors}", output.status)),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(ran > 0, "no example ran");
}

fn needs_tokio_feature(name: &str) -> bool {
    include_str!("../Cargo.toml").contains(&format!("name = \"{name}\"\nrequired-features"))
}

/// Written past the harness's capture, so that it shows when the test passes.
fn say_skipped(name: &str, reason: &str) {
    std::io::stderr().write_all(format!("SKIPPED example {name}: {reason}\n").as_bytes()).unwrap();
}
