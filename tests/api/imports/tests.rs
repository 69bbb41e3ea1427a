//! The check itself, on small crates.

use super::Graph;

/// `a.rs` is as given. `b.rs` uses it, and is re-exported by `c/mod.rs` and the root.
fn with(a: &str) -> Graph {
    let a = format!("pub struct A; {a}");
    let files = [
        ("src/lib.rs", "mod a; mod b; mod c; pub use c::Renamed as Top;"),
        ("src/a.rs", &a),
        (
            "src/b.rs",
            "pub struct B(crate::a::A); pub fn make() {} macro_rules! shout { () => {} } pub(crate) use shout;",
        ),
        (
            "src/c/mod.rs",
            "mod d; pub use crate::b::B as Renamed; pub use self::d::*; pub use std::io::Error;",
        ),
        ("src/c/d.rs", "pub use super::super::b::*; pub use super::*; pub struct Harmless;"),
    ];
    let read = |name: &str| files.iter().find(|file| file.0 == name).map(|file| file.1.into());
    Graph::new("src/lib.rs", &read, &["test"])
}

fn circles(a: &str) -> Vec<Vec<String>> {
    with(a).circles().into_iter().map(|circle| circle.files).collect()
}

#[test]
fn a_circle_is_found_however_the_use_is_written() {
    for a in [
        "use crate::b::B;",
        "use super::{b::{self as other}}; fn f(_: other::B) {}",
        "use crate::Top;",
        "use crate::c::B;",
        "use crate::c::*; fn f() { make() }",
        "use crate::b::*; fn f() { shout!() }",
        "fn f() { use crate::b; b::B::new(); }",
        "fn f() -> Vec<self::super::b::B> {}",
        "mod inner { impl super::super::b::B {} }",
        "use crate::b::MadeByMacro;",
        "fn f() { assert!(matches!(x, crate::b::B(_))); }",
        "macro_rules! m { () => { $crate::b::make() } }",
        "m! { use crate::{b::B}; }",
        "#[cfg(any(test, feature = \"x\"))] use crate::b::B;",
        "#[cfg(not(test))] use crate::b::B;",
    ] {
        assert_eq!(circles(a), [["src/a.rs", "src/b.rs"]], "{a}");
    }
}

#[test]
fn what_only_looks_like_a_use_makes_no_circle() {
    for a in [
        "/// [`crate::b::B`]\nconst TEXT: &str = \"crate::b::B\";",
        "use crate::c::{Error, Harmless};",
        "use crate::b::*; struct B; fn f(make: B) -> B { make }",
        "#[cfg(test)] mod tests { use crate::b::B; }",
        "impl A { #[cfg(all(test, unix))] fn f(_: crate::b::B) {} }",
    ] {
        assert!(circles(a).is_empty(), "{a}");
    }
}

#[test]
fn a_circle_may_pass_through_several_files_and_a_parents_macro() {
    let read = |name: &str| match name {
        "src/lib.rs" => Some("macro_rules! m { () => {} } mod a; mod b; use a::A;".into()),
        "src/a.rs" => Some("pub struct A(crate::b::B);".into()),
        _ => Some("pub struct B; m!();".into()),
    };
    let circles = Graph::new("src/lib.rs", &read, &[]).circles();
    assert_eq!(circles[0].files, ["src/a.rs", "src/b.rs", "src/lib.rs"]);
}

#[test]
fn an_upward_use_and_a_module_in_no_layer_are_violations() {
    assert!(with("").layer_violations(&[&["a"], &["b"], &["c"]]).is_empty());
    assert_eq!(
        with("use crate::Top;").layer_violations(&[&["a"], &["b", "c"]]),
        ["src/a.rs uses src/b.rs: crate::Top"]
    );
    assert_eq!(with("").layer_violations(&[&["b", "c"]]), ["src/a.rs is in no layer"]);
}
