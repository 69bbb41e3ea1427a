//! Registered memory: the pool, its buffers, lists of them, windows for remote access, and regions
//! for transfers.

mod claims;
mod dmabuf;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod line;
mod pool;
mod region;
mod region_bytes;
mod register;
mod registered;
mod remote;
mod window;

pub use crate::buffers::{Buffer, BufferList, Gather, IntoIter, PoolUsage, Scatter, SharedBuffer};
pub use crate::fabric::Access;
pub use dmabuf::DmaBuf;
pub use pool::Pool;
pub use region::Region;
pub use region_bytes::{RegionBytes, RegionBytesMut};
pub use remote::RemoteWindow;
pub use window::Window;

pub(crate) use claims::Extent;
pub(crate) use registered::{Claim, Memory};
