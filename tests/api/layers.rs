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
    &["transfer"],
    &["call", "counters"],
    &["fuzz"],
];

fn graph(root: &str, unset: &[&str]) -> Graph {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    Graph::new(root, &|file| std::fs::read_to_string(package.join(file)).ok(), unset)
}

/// Unit tests may reach up, to get a device. The fuzz checks may not.
#[test]
fn no_layer_uses_one_above_it() {
    let faults = graph("src/lib.rs", &["test", "doctest"]).layer_violations(LAYERS);
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn no_files_use_each_other_in_a_circle() {
    let roots = ["src/lib.rs", "perf/src/main.rs"];
    let circles =
        roots.iter().flat_map(|root| graph(root, &["test", "doctest", "fuzzing"]).circles());
    let faults: Vec<_> = circles.map(|circle| circle.uses.join("\n")).collect();
    assert!(faults.is_empty(), "\n{}", faults.join("\n\n"));
}

/// A subscriber is the user's code, and only `log`'s macros keep it out from under our locks.
#[test]
fn only_one_file_calls_tracing() {
    assert_eq!(crate::source::files().iter().filter(|text| text.contains("tracing::")).count(), 1);
}
