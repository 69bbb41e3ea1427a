//! Registered memory: the pool, its buffers, lists of them, and windows for remote access.

mod dmabuf;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod line;
mod pool;
mod register;
mod remote;
mod window;

pub use crate::buffers::{Buffer, BufferList, Gather, IntoIter, PoolUsage, Scatter, SharedBuffer};
pub use crate::fabric::Access;
pub use dmabuf::DmaBuf;
pub use pool::Pool;
pub use remote::RemoteWindow;
pub use window::Window;
