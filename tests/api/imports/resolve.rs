//! Follows a path through imports and globs to where its item is defined.

use super::modules::Module;

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Module(usize),
    /// An item that is defined in this module.
    Item(usize),
    /// Something of another crate.
    External,
}

pub struct Resolver<'a> {
    modules: &'a [Module],
    /// The look-ups under way. Globs may import each other, and would be followed for ever.
    pending: Vec<(usize, &'a str)>,
}

impl<'a> Resolver<'a> {
    pub fn new(modules: &'a [Module]) -> Self {
        Self { modules, pending: Vec::new() }
    }

    /// The modules that define what `user` mentions, each with the mention.
    pub fn uses_of(&mut self, user: usize) -> Vec<(usize, String)> {
        let (modules, mut uses) = (self.modules, Vec::new());
        for path in &modules[user].mentions {
            uses.extend(definers(self.resolve(user, path)).map(|owner| (owner, path.join("::"))));
        }
        for name in &modules[user].macro_calls {
            let mut outward = std::iter::successors(Some(user), |&inner| modules[inner].parent);
            let in_scope = outward.find(|&module| modules[module].macros.contains(name));
            let imported = definers(self.look_up(user, name));
            let owners = imported.filter(|&owner| modules[owner].macros.contains(name));
            uses.extend(owners.chain(in_scope).map(|owner| (owner, format!("{name}!"))));
        }
        uses
    }

    /// There can be several targets, as a module and a function may share a name.
    fn resolve(&mut self, from: usize, path: &'a [String]) -> Vec<Target> {
        let mut targets = self.look_up(from, &path[0]);
        for name in &path[1..] {
            let module = targets.iter().find_map(|target| match *target {
                Target::Module(module) => Some(module),
                _ => None,
            });
            // The rest of the path names a variant or an associated item.
            let Some(module) = module else { break };
            targets = self.look_up(module, name);
            if targets.is_empty() {
                // A macro made it there.
                targets.push(Target::Item(module));
            }
        }
        targets
    }

    fn look_up(&mut self, index: usize, name: &'a str) -> Vec<Target> {
        let module = &self.modules[index];
        match name {
            "crate" => return vec![Target::Module(0)],
            "self" => return vec![Target::Module(index)],
            "super" => return Vec::from_iter(module.parent.map(Target::Module)),
            _ => {}
        }
        let mut targets = Vec::from_iter(module.children.get(name).copied().map(Target::Module));
        targets.extend(module.items.contains(name).then_some(Target::Item(index)));
        if self.pending.contains(&(index, name)) {
            return targets;
        }
        self.pending.push((index, name));
        for (_, path) in module.imports.iter().filter(|(alias, _)| alias == name) {
            let found = self.resolve(index, path);
            targets.extend(if found.is_empty() { vec![Target::External] } else { found });
        }
        // A name that is defined or imported hides those of globs.
        if targets.is_empty() {
            for glob in &module.globs {
                for source in self.resolve(index, glob) {
                    if let Target::Module(source) = source {
                        targets.extend(self.look_up(source, name));
                    }
                }
            }
        }
        self.pending.pop();
        targets
    }
}

fn definers(targets: Vec<Target>) -> impl Iterator<Item = usize> {
    targets.into_iter().filter_map(|target| match target {
        Target::Item(module) => Some(module),
        _ => None,
    })
}
