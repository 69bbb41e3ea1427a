//! The manual's code is compiled, and its links lead somewhere.

use crate::source;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use std::{
    path::{Path, PathBuf},
    process::Command,
};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Each path is relative to the root.
fn pages() -> Vec<PathBuf> {
    let folders = ["", "docs", "docs/wire", "http", "perf"].map(Path::new);
    let in_folder = |folder: &'static Path| {
        root().join(folder).read_dir().unwrap().map(move |it| folder.join(it.unwrap().file_name()))
    };
    let files = folders.into_iter().flat_map(in_folder);
    files.filter(|file| file.extension().is_some_and(|it| it == "md")).collect()
}

#[derive(Default)]
struct Page {
    /// Each with its language.
    blocks: Vec<(String, String)>,
    anchors: Vec<String>,
    links: Vec<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let (markdown, mut page, mut text) = (source::read(path), Self::default(), String::new());
        let mut language = String::new();
        for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string())
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    language = match kind {
                        CodeBlockKind::Fenced(info) => info.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                }
                Event::Text(more) | Event::Code(more) => text += &more,
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::End(TagEnd::CodeBlock) => page.blocks.push((language.clone(), text.clone())),
                _ => {}
            }
        }
        page
    }
}

fn anchor(heading: &str) -> String {
    let kept = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
    heading.to_lowercase().replace(' ', "-").chars().filter(kept).collect()
}

#[test]
fn each_code_block_is_compiled() {
    let mut count = 0;
    for path in pages() {
        let is_included = match path.strip_prefix("http") {
            Ok(name) => source::read("http/src/lib.rs").contains(&format!("{}\"", name.display())),
            Err(_) => source::read("src/manual.rs").contains(&format!("{path:?},")),
        };
        for (language, code) in Page::read(&path).blocks {
            count += 1;
            let is_sound = match language.as_str() {
                // Only rustdoc hides lines, and these pages are read without it.
                "rust" | "rust,no_run" => {
                    is_included && !code.lines().any(|it| it.starts_with("# "))
                }
                "sh" => Command::new("bash").args(["-n", "-c", &code]).status().unwrap().success(),
                other => ["text", "toml"].contains(&other),
            };
            assert!(is_sound, "{path:?} has this block of {language:?}:\n{code}");
        }
    }
    assert!(count > 0);
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let (mut count, mut broken) = (0, Vec::new());
    for path in pages() {
        for link in Page::read(&path).links.iter().filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || Page::read(&target).anchors.iter().any(|it| it == heading);
            if !(root().join(&target).exists() && (heading.is_empty() || has_heading())) {
                broken.push(format!("{}: {link}", path.display()));
            }
            count += 1;
        }
    }
    assert!(count > 0 && broken.is_empty(), "{broken:#?}");
}
