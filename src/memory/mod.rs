//! Registered memory: the pool, its buffers, lists of them, and windows for remote access.

mod allocator;
mod arena;
mod buffer;
mod class;
mod dmabuf;
mod foreign;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod list;
mod lock;
mod pool;
mod progress;
mod remote;
mod shared;
mod slot;
mod store;
mod window;

pub use crate::fabric::Access;
pub use buffer::Buffer;
pub use dmabuf::DmaBuf;
pub use list::{BufferList, Gather, IntoIter, Scatter};
pub use pool::{Pool, PoolUsage};
pub use remote::RemoteWindow;
pub use shared::SharedBuffer;
pub use window::Window;

pub(crate) use allocator::Allocator;
pub(crate) use list::sealed::{Gathered, Scattered};
pub(crate) use progress::{Notice, Progress, Ticket, Until};
pub(crate) use slot::{Domain, Span};
