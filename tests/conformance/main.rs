//! What holds on every fabric. `tests/support` tells how the devices are chosen.

#[path = "../support/mod.rs"]
mod support;

mod addresses;
mod allocations;
mod back_pressure;
mod bad_input;
mod buffers;
mod call;
mod cancellation;
mod connection;
mod connection_manager;
mod counters;
mod datagrams;
mod embedding;
mod endpoint;
mod executors;
mod finishing;
mod lifecycle;
mod listeners;
mod management;
mod messages;
mod multicast;
mod one_sided;
mod placement;
mod pool;
mod settings;
mod shared_receives;
mod transfer;
mod windows;
