//! Which file of a crate uses which, found by parsing it.
//!
//! A file uses another if one of its `use` items or paths names something that is defined there.
//! Declaring or importing a module is no use of it. Method calls are not followed, since that
//! would take type inference.

mod cfg;
mod graph;
mod modules;
mod resolve;
mod tests;

pub use graph::Graph;
