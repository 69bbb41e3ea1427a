//! Writes the declarations that `kept.txt` names into the folder that is the first argument. The
//! other arguments are rdma-sys's source files.
//!
//! It is a crate apart from `xtask`, so that the other chores need not build a Rust parser.

mod declaration;
mod spelling;

use anyhow::{Context, Result};
use declaration::{Declaration, Kind};
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs,
    path::PathBuf,
};

const HEADER: &str = "// Generated from rdma-sys by `cargo xtask bindings`. Do not edit.\n";

/// Each library's type in `exported.rs`, its file, and the prefix of its functions.
const LIBRARIES: [(&str, &str, &str); 2] =
    [("Verbs", "libibverbs.so.1", "ibv_"), ("ConnectionManager", "librdmacm.so.1", "rdma_")];

type Kept<'a> = BTreeMap<&'a str, &'a Declaration>;

fn main() -> Result<()> {
    let mut paths = std::env::args_os().skip(1).map(PathBuf::from);
    let folder = paths.next().context("run this with `cargo xtask bindings`")?;
    let mut items = Vec::new();
    for path in paths {
        let text = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
        items.extend(syn::parse_file(&text)?.items);
    }
    let all = declaration::collect(&items);
    let kept = select(&all)?;
    fs::write(folder.join("types.rs"), types(&kept)?)?;
    fs::write(folder.join("functions.rs"), functions(&kept)?)?;
    Ok(())
}

/// What `kept.txt` names, with all that it holds by value.
fn select(all: &BTreeMap<String, Result<Declaration>>) -> Result<Kept<'_>> {
    let lines = include_str!("../kept.txt").lines();
    let mut due: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    let mut kept = Kept::new();
    while let Some(name) = due.pop() {
        let found = all.get(name).with_context(|| format!("rdma-sys does not declare {name}"))?;
        let found = found.as_ref().map_err(|cause| anyhow::anyhow!("{name}: {cause}"))?;
        if kept.insert(name, found).is_none() {
            due.extend(found.uses.by_value.iter().map(String::as_str));
        }
    }
    Ok(kept)
}

fn types(kept: &Kept) -> Result<String> {
    let mut out = String::from(HEADER);
    for declaration in kept.values().filter(|it| it.kind == Kind::Type) {
        write!(out, "\n{}\n", declaration.text)?;
    }
    let pointees: BTreeSet<_> = kept.values().flat_map(|it| &it.uses.by_pointer).collect();
    writeln!(out, "\nopaque! {{")?;
    for name in pointees.into_iter().filter(|name| !kept.contains_key(name.as_str())) {
        writeln!(out, "    {name},")?;
    }
    Ok(out + "}\n")
}

fn functions(kept: &Kept) -> Result<String> {
    let mut out = String::from(HEADER);
    for (library, file, prefix) in LIBRARIES {
        writeln!(out, "\nlibrary! {{ {library} in {file:?} {{")?;
        for (name, declaration) in kept {
            if declaration.kind == Kind::Function && name.trim_matches('_').starts_with(prefix) {
                writeln!(out, "    {}", declaration.text)?;
            }
        }
        writeln!(out, "}}}}")?;
    }
    Ok(out)
}
