//! A stand-in for `libibverbs.so.1` and `librdmacm.so.1`, with cards that live in the process.
//!
//! `VERBLINE_STANDIN` names a [profile](profile). All but `null` are strict: they move data, behave
//! as unkindly as real cards may, and abort the process when a [rule](rules::Rule) is broken. Tests
//! steer them through the functions of [`control`]. The `null` profile completes work at once.
//!
//! Do not link this crate: its symbols would clash with the bindings'. `scripts/standin` loads it.

mod abi;
mod address;
mod cm;
mod completion;
mod control;
mod device;
mod extended;
mod handle;
mod mailbox;
mod memory;
mod null;
mod port;
mod post;
mod profile;
mod queue;
mod rules;
mod stream;
mod subnet;
mod transition;
mod window;
mod wire;
mod world;
