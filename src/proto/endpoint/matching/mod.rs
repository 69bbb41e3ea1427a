//! Tag matching: receives that wait for a message, and messages that wait for a receive.
//!
//! An exact tag is found in constant time, however much else waits. While things are taken in the
//! order in which they came, nothing is hashed. This knows nothing of the crate around it, so that
//! benchmarks can include it.

mod chain;
mod pattern;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub use pattern::{Label, Pattern};
pub use posted::Posted;
pub use unexpected::{Message, Unexpected};
