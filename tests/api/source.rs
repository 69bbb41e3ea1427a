//! The public items, read from the library's source as rustfmt lays it out.

use std::path::Path;

/// The return types that are awaited or polled, beside an `async fn`'s.
const POLLED: [&str; 10] = [
    "impl Future",
    "Transfer",
    "Post<",
    "PostBatch<",
    "Recv<",
    "RecvInto<",
    "Messages",
    "Events",
    "Sink<",
    "Call<",
];

/// A method of an exported type.
pub struct Method {
    pub owner: String,
    pub name: String,
    pub signature: String,
    pub docs: String,
}

impl Method {
    pub fn output(&self) -> &str {
        let before_bounds = self.signature.split("where").next().unwrap_or_default();
        before_bounds.rsplit_once(") -> ").map_or("", |(_, output)| output)
    }

    pub fn is_async(&self) -> bool {
        self.signature.starts_with("pub async ")
            || POLLED.iter().any(|polled| self.output().contains(polled))
    }
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// The text of each Rust file of the library.
pub fn files() -> Vec<String> {
    let mut paths = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("src")];
    let mut texts = Vec::new();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            texts.push(read(path));
        }
    }
    texts
}

pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The types and traits that the root and its public modules export.
pub fn exported() -> Vec<String> {
    let root = read("src/lib.rs");
    let modules = root.lines().filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';'));
    let modules: String = modules.map(|name| read(format!("src/{name}/mod.rs"))).collect();
    let mut names = Vec::new();
    for item in (root.clone() + &modules).split("\npub ").skip(1) {
        let head = match item.strip_prefix("use ") {
            Some(paths) => paths.split(';').next(),
            None => item.lines().next(),
        };
        let types = words(head.unwrap()).filter(|word| word.starts_with(char::is_uppercase));
        names.extend(types.map(String::from));
    }
    names
}

pub fn methods() -> Vec<Method> {
    let (exported, mut methods) = (exported(), Vec::new());
    for text in files() {
        let (mut owner, mut docs, mut lines) = (None, String::new(), text.lines());
        while let Some(line) = lines.next() {
            if line.starts_with("impl") {
                // A private type may share its name with an exported one.
                owner = implemented_type(line).filter(|name| {
                    exported.iter().any(|it| it == name) && !declares_privately(&text, name)
                });
            }
            if line.starts_with("    ///") || line.starts_with("    #[") {
                docs += &format!("{}\n", line.trim_start_matches([' ', '/']));
                continue;
            }
            let docs = std::mem::take(&mut docs);
            let (Some(owner), true) = (owner, line.starts_with("    pub ")) else { continue };
            let Some(name) = words(line).skip_while(|&word| word != "fn").nth(1) else { continue };
            let mut signature = line.trim().to_owned();
            while !signature.ends_with('{') {
                signature += lines.next().unwrap().trim();
            }
            methods.push(Method { owner: owner.into(), name: name.into(), signature, docs });
        }
    }
    methods
}

fn declares_privately(text: &str, name: &str) -> bool {
    text.lines().filter(|line| !line.starts_with(['/', ' ']) && !line.starts_with("pub ")).any(
        |line| {
            words(line).skip_while(|word| !["struct", "enum"].contains(word)).nth(1) == Some(name)
        },
    )
}

fn implemented_type(line: &str) -> Option<&str> {
    let rest = line.strip_prefix("impl ").or_else(|| Some(line.split_once("> ")?.1));
    words(rest?).next()
}

#[test]
fn the_reader_finds_each_shape_of_method() {
    let methods = methods();
    let is_async = |owner: &str, name: &str| {
        methods.iter().find(|it| it.owner == owner && it.name == name).map(Method::is_async)
    };
    for (owner, name) in [("Device", "connect"), ("Connection", "send"), ("QueuePair", "write")] {
        assert_eq!(is_async(owner, name), Some(true), "{owner}::{name}");
    }
    assert_eq!(is_async("Pool", "try_alloc"), Some(false));
    assert_eq!(is_async("Poller", "lock"), None);
}
