//! The source's layers use only those below them, and no files use each other in a circle.

use crate::imports::Graph;
use std::path::Path;

/// The library's modules, from the bottom up.
const LAYERS: &[&[&str]] = &[
    &["error", "sync", "defer", "log", "copy", "random", "address", "info", "fuzz_input"],
    &["fabric"],
    &["buffers"],
    &["proto"],
    &["reactor"],
    &["poller"],
    &["qp"],
    &["memory"],
    &["device"],
    &["queue"],
    &["connection", "endpoint", "mad"],
    &["fuzz"],
];

/// Folders that still have circles within them. The poller's also still uses `memory`.
const EXEMPT: &[&str] =
    &["src/poller/", "src/queue/", "src/connection/", "src/mad/", "src/memory/", "src/device/"];

fn graph(root: &str, unset: &[&str]) -> Graph {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    Graph::new(root, &|file| std::fs::read_to_string(package.join(file)).ok(), unset)
}

/// Unit tests may reach up, to get a device. The fuzz checks may not.
#[test]
fn no_layer_uses_one_above_it() {
    let mut faults = graph("src/lib.rs", &["test", "doctest"]).layer_violations(LAYERS);
    faults.retain(|fault| !(fault.starts_with(EXEMPT[0]) && fault.contains(" uses src/memory/")));
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn no_files_use_each_other_in_a_circle() {
    let roots = ["src/lib.rs", "perf/src/main.rs"];
    let circles =
        roots.iter().flat_map(|root| graph(root, &["test", "doctest", "fuzzing"]).circles());
    let faults: Vec<_> = circles
        .filter(|circle| {
            !circle.files.iter().all(|file| EXEMPT.iter().any(|it| file.starts_with(it)))
        })
        .map(|circle| circle.uses.join("\n"))
        .collect();
    assert!(faults.is_empty(), "\n{}", faults.join("\n\n"));
}

/// A subscriber is the user's code, and only `log`'s macros keep it out from under our locks.
#[test]
fn only_one_file_calls_tracing() {
    assert_eq!(crate::source::files().iter().filter(|text| text.contains("tracing::")).count(), 1);
}
