//! What holds on every fabric. `tests/support` tells how the devices are chosen.

#[path = "../support/mod.rs"]
mod support;

mod embedding;
mod layers;
mod messages;
