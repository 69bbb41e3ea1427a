//! The graph of a crate's files, and the faults in it.

use super::{
    modules::{self, Reader},
    resolve::Resolver,
};
use petgraph::{algo::tarjan_scc, graphmap::DiGraphMap};
use std::collections::{BTreeMap, BTreeSet};

pub struct Graph {
    root: String,
    files: BTreeSet<String>,
    /// For a file and another that it uses, the paths by which it does.
    uses: BTreeMap<(String, String), BTreeSet<String>>,
}

/// Files of which each uses all the others, directly or not.
pub struct Circle {
    pub files: Vec<String>,
    /// One line for each use among them.
    pub uses: Vec<String>,
}

impl Graph {
    /// Of the crate whose root is the file `root`, without the code that needs an option of `unset`.
    pub fn new(root: &str, read: Reader<'_>, unset: &[&str]) -> Self {
        let modules = modules::parse(root, read, unset);
        let (mut resolver, mut uses) = (Resolver::new(&modules), BTreeMap::<_, BTreeSet<_>>::new());
        for (index, user) in modules.iter().enumerate() {
            for (owner, path) in resolver.uses_of(index) {
                if modules[owner].file != user.file {
                    let files = (user.file.clone(), modules[owner].file.clone());
                    uses.entry(files).or_default().insert(path);
                }
            }
        }
        let files = modules.into_iter().map(|module| module.file).collect();
        Self { root: root.into(), files, uses }
    }

    fn describe(&self, is_wanted: impl Fn(&str, &str) -> bool) -> Vec<String> {
        let wanted = self.uses.iter().filter(|((user, owner), _)| is_wanted(user, owner));
        wanted
            .map(|((user, owner), paths)| {
                format!("{user} uses {owner}: {}", Vec::from_iter(paths.iter().cloned()).join(", "))
            })
            .collect()
    }

    pub fn circles(&self) -> Vec<Circle> {
        let edges = self.uses.keys().map(|(user, owner)| (user.as_str(), owner.as_str()));
        let groups = tarjan_scc(&DiGraphMap::<_, ()>::from_edges(edges));
        let circle = |mut files: Vec<&str>| {
            files.sort_unstable();
            let uses = self.describe(|user, owner| files.contains(&user) && files.contains(&owner));
            Circle { files: files.into_iter().map(String::from).collect(), uses }
        };
        groups.into_iter().filter(|files| files.len() > 1).map(circle).collect()
    }

    /// Each use of a higher layer, and each file that is in none. `layers` names the root's
    /// modules, from the bottom up. The root itself is above them all.
    pub fn layer_violations(&self, layers: &[&[&str]]) -> Vec<String> {
        let folder = &self.root[..=self.root.rfind('/').expect("a root inside a folder")];
        let height = |file: &str| {
            let module = file[folder.len()..].split(['/', '.']).next()?;
            let layer = layers.iter().position(|layer| layer.contains(&module));
            layer.or((file == self.root).then_some(layers.len()))
        };
        let strays = self.files.iter().filter(|file| height(file).is_none());
        let upward =
            self.describe(|user, owner| height(user).is_some() && height(user) < height(owner));
        strays.map(|file| format!("{file} is in no layer")).chain(upward).collect()
    }
}
