//! Safe, async RDMA.

pub mod address;
pub mod connection;
mod device;
mod error;
mod fabric;
pub mod info;
pub mod memory;
mod poller;
pub mod queue;
mod random;
pub mod reactor;
mod sync;

pub use connection::{Connection, Listener};
pub use device::{Device, DeviceBuilder, DeviceEvents, HostPort, RawDevice};
pub use error::{Error, ErrorKind, Failed, Result};
pub use poller::{Counters, Poller, Wait};
