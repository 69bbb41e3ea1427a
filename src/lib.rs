//! Safe, async RDMA.

pub mod address;
mod error;
mod fabric;
pub mod info;
pub mod memory;
mod random;
mod sync;

pub use error::{Error, ErrorKind, Failed, Result};
