//! An open device with its pool and its poller: where every program starts.

#[cfg(test)]
mod abort_tests;
mod builder;
mod events;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handle;
mod host;
#[cfg(all(test, verbline_loom))]
mod loom_tests;
mod regions;

pub use builder::DeviceBuilder;
pub use events::DeviceEvents;
pub use handle::{Device, RawDevice};
pub use host::HostPort;

pub(crate) use host::resolve_host;
