//! Parses a crate into its modules: what each defines, imports and mentions.

use super::cfg;
use proc_macro2::{Spacing, TokenStream, TokenTree};
use std::collections::{BTreeMap, BTreeSet};
use syn::{
    Expr, ImplItem, Item, Stmt, TraitItem, UseTree,
    visit::{self, Visit},
};

/// The segments of a path, as written.
pub type Path = Vec<String>;
/// Gives the text of a file, if there is such a file.
pub type Reader<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Modules name each other by their index. The crate's root is the first.
#[derive(Default)]
pub struct Module {
    pub file: String,
    pub parent: Option<usize>,
    pub children: BTreeMap<String, usize>,
    pub items: BTreeSet<String>,
    /// Its `macro_rules!`, which the modules inside it see without an import.
    pub macros: BTreeSet<String>,
    /// Each name that a `use` brings in, with its path.
    pub imports: Vec<(String, Path)>,
    pub globs: Vec<Path>,
    pub mentions: BTreeSet<Path>,
    pub macro_calls: BTreeSet<String>,
}

/// Leaves out the code that needs one of the `cfg` options `unset`.
pub fn parse(root: &str, read: Reader<'_>, unset: &[&str]) -> Vec<Module> {
    let folder = root.rsplit_once('/').expect("a root inside a folder").0.to_owned();
    let modules = vec![Module { file: root.into(), ..Module::default() }];
    let mut parser = Parser { read, unset, modules, current: 0, folder };
    parser.parse_file();
    parser.modules
}

struct Parser<'a> {
    read: Reader<'a>,
    unset: &'a [&'a str],
    modules: Vec<Module>,
    current: usize,
    /// Where the files of the current module's children are.
    folder: String,
}

impl Parser<'_> {
    fn module(&mut self) -> &mut Module {
        &mut self.modules[self.current]
    }

    fn parse_file(&mut self) {
        let name = self.module().file.clone();
        let text = (self.read)(&name).unwrap_or_else(|| panic!("{name} is missing"));
        let file = syn::parse_file(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
        if !cfg::excludes(&file.attrs, self.unset) {
            self.visit_file(&file);
        }
    }

    fn import(&mut self, mut path: Path, tree: &UseTree) {
        let (last, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.import(path, &step.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(path.clone(), tree));
            }
            UseTree::Glob(_) => {
                self.module().mentions.insert(path.clone());
                return self.module().globs.push(path);
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        let name = alias.unwrap_or_else(|| path[path.len() - 1].clone());
        self.module().mentions.insert(path.clone());
        self.module().imports.push((name, path));
    }

    /// A lone lower-case name is most likely a variable, unless it is called.
    fn mention(&mut self, path: Path, is_called: bool) {
        if path.len() > 1 || is_called || path[0].starts_with(char::is_uppercase) {
            self.module().mentions.insert(path);
        }
    }

    /// A macro's tokens need not be Rust, so any names that are joined by `::` count as a path.
    fn scan(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let is = |at: usize, symbol| matches!(tokens.get(at), Some(TokenTree::Punct(it)) if it.as_char() == symbol);
        let is_separator = |at: usize| {
            matches!(tokens.get(at), Some(TokenTree::Punct(it)) if it.spacing() == Spacing::Joint)
                && is(at, ':')
                && is(at + 1, ':')
        };
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let is_member = at > 0 && is(at - 1, '.') && !(at > 1 && is(at - 2, '.'));
            let follows_dollar = at > 0 && is(at - 1, '$');
            at += 1;
            let first = match token {
                TokenTree::Ident(name) if !is_member && (!follows_dollar || name == "crate") => {
                    name
                }
                TokenTree::Group(group) => {
                    self.scan(group.stream());
                    continue;
                }
                _ => continue,
            };
            if first == "use" {
                let tree = tokens[at..].iter().zip(at..).take_while(|&(_, at)| !is(at, ';'));
                if let Ok(tree) = syn::parse2(tree.map(|(token, _)| token.clone()).collect()) {
                    self.import(Path::new(), &tree);
                }
            }
            let mut path = vec![first.to_string()];
            while let (true, Some(TokenTree::Ident(next))) = (is_separator(at), tokens.get(at + 2))
            {
                path.push(next.to_string());
                at += 3;
            }
            let has_group = |at| matches!(tokens.get(at), Some(TokenTree::Group(_)));
            if path.len() == 1 && is(at, '!') && has_group(at + 1) {
                self.module().macro_calls.insert(first.to_string());
            }
            let is_called = matches!(tokens.get(at), Some(TokenTree::Group(it)) if it.delimiter() == proc_macro2::Delimiter::Parenthesis);
            self.mention(path, is_called);
        }
    }
}

fn segments(path: &syn::Path) -> Path {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

/// The attributes of `$node`, if it is one of these variants of `$kind`.
macro_rules! attributes {
    ($node:expr, $kind:ident: $($variant:ident)*) => {
        match $node {
            $($kind::$variant(node) => &node.attrs[..],)*
            _ => &[],
        }
    };
}

impl Visit<'_> for Parser<'_> {
    fn visit_item(&mut self, item: &Item) {
        let attributes = attributes!(item, Item: Const Enum Fn ForeignMod Impl Macro Mod Static Struct Trait Type Union Use);
        if cfg::excludes(attributes, self.unset) {
            return;
        }
        let name = match item {
            Item::Const(item) => Some(&item.ident),
            Item::Enum(item) => Some(&item.ident),
            Item::Fn(item) => Some(&item.sig.ident),
            Item::Static(item) => Some(&item.ident),
            Item::Struct(item) => Some(&item.ident),
            Item::Trait(item) => Some(&item.ident),
            Item::Type(item) => Some(&item.ident),
            Item::Union(item) => Some(&item.ident),
            Item::Macro(item) => {
                self.module().macros.extend(item.ident.as_ref().map(ToString::to_string));
                item.ident.as_ref()
            }
            _ => None,
        };
        self.module().items.extend(name.map(ToString::to_string));
        visit::visit_item(self, item);
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !cfg::excludes(attributes!(item, ImplItem: Const Fn Type Macro), self.unset) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_trait_item(&mut self, item: &TraitItem) {
        if !cfg::excludes(attributes!(item, TraitItem: Const Fn Type Macro), self.unset) {
            visit::visit_trait_item(self, item);
        }
    }

    fn visit_field(&mut self, field: &syn::Field) {
        if !cfg::excludes(&field.attrs, self.unset) {
            visit::visit_field(self, field);
        }
    }

    fn visit_stmt(&mut self, statement: &Stmt) {
        let attributes = match statement {
            Stmt::Expr(expression, _) => attributes!(expression, Expr: Block Call If MethodCall),
            _ => attributes!(statement, Stmt: Local Macro),
        };
        if !cfg::excludes(attributes, self.unset) {
            visit::visit_stmt(self, statement);
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let is_moved = item.attrs.iter().any(|attribute| attribute.path().is_ident("path"));
        assert!(!is_moved, "`mod {}` has a #[path], which this check does not follow", item.ident);
        let (parent, child) = (self.current, self.modules.len());
        let folder = format!("{}/{}", self.folder, item.ident);
        let file = match format!("{folder}.rs") {
            _ if item.content.is_some() => self.module().file.clone(),
            flat if (self.read)(&flat).is_some() => flat,
            _ => format!("{folder}/mod.rs"),
        };
        self.module().children.insert(item.ident.to_string(), child);
        self.modules.push(Module { file, parent: Some(parent), ..Module::default() });
        let outer_folder = std::mem::replace(&mut self.folder, folder);
        self.current = child;
        match &item.content {
            Some((_, items)) => items.iter().for_each(|item| self.visit_item(item)),
            None => self.parse_file(),
        }
        (self.current, self.folder) = (parent, outer_folder);
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.import(Path::new(), &item.tree);
        }
    }

    fn visit_expr_call(&mut self, call: &syn::ExprCall) {
        if let Expr::Path(callee) = &*call.func {
            self.mention(segments(&callee.path), true);
        }
        visit::visit_expr_call(self, call);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.mention(segments(path), false);
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.module().macro_calls.extend(call.path.get_ident().map(ToString::to_string));
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }

    /// `pub(in path)` uses nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}
