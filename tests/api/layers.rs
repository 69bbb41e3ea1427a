//! The source's layers use only those below them.

use std::path::Path;

/// From the bottom up. Each has the names by which the crate's root re-exports its items.
const LAYERS: &[&[&str]] = &[
    &[
        "fuzz_input",
        "error",
        "Error",
        "ErrorKind",
        "Failed",
        "Result",
        "sync",
        "copy",
        "defer",
        "log",
        "random",
        "address",
        "info",
    ],
    &["fabric"],
    &["memory"],
    &["reactor"],
    &["poller", "Poller", "Wait", "PollerCounters"],
    &["device", "Device", "DeviceBuilder", "DeviceEvents", "HostPort", "RawDevice"],
    &["queue"],
    &["connection", "Connection", "Listener", "endpoint", "Endpoint", "mad"],
    &["fuzz"],
];

fn height(name: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&name))
}

/// The first name of each path that starts at `crate::`, outside comments.
fn roots_used(source: &str) -> Vec<String> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = code.collect::<Vec<_>>().join(" ");
    let name = |text: &str| {
        text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let mut roots = Vec::new();
    for path in code.split("crate::").skip(1) {
        roots.push(name(path));
        let mut depth = 0;
        for (at, symbol) in path.char_indices().take_while(|_| path.starts_with('{')) {
            depth += i32::from(symbol == '{') - i32::from(symbol == '}');
            match (depth, symbol) {
                (0, _) => break,
                (1, '{' | ',') => roots.push(name(&path[at + 1..])),
                _ => {}
            }
        }
    }
    roots
}

fn check(path: &Path, own: usize, faults: &mut Vec<String>) {
    if path.is_dir() {
        return path
            .read_dir()
            .unwrap()
            .for_each(|entry| check(&entry.unwrap().path(), own, faults));
    }
    let source = std::fs::read_to_string(path).unwrap();
    // Unit tests may reach up, to get a device.
    let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let upward = roots_used(product).into_iter().filter(|root| height(root) > Some(own));
    faults.extend(upward.map(|root| format!("{} uses {root}", path.display())));
}

#[test]
fn no_layer_uses_one_above_it() {
    assert_eq!(roots_used("use crate::{a::{b, c}, D};"), ["", "a", "D"]);
    let mut faults = Vec::new();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if name != "lib" {
            check(
                &path,
                height(name).unwrap_or_else(|| panic!("{name} is in no layer")),
                &mut faults,
            );
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// A subscriber is the user's code, and only `log`'s macros keep it out from under our locks.
#[test]
fn only_one_file_calls_tracing() {
    assert_eq!(crate::source::files().iter().filter(|text| text.contains("tracing::")).count(), 1);
}
