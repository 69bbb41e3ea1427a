//! Registered memory below the poller: the allocator, its buffers, and lists of them. Nothing here
//! waits. The public [`memory`](crate::memory) adds what does.

mod allocator;
mod arena;
mod buffer;
mod class;
mod foreign;
mod list;
mod lock;
mod shared;
mod slot;
mod store;
mod wakeup;

pub use allocator::PoolUsage;
pub use buffer::Buffer;
pub use list::{BufferList, Gather, IntoIter, Scatter};
pub use shared::SharedBuffer;

pub(crate) use allocator::{Allocator, Taken};
pub(crate) use list::sealed::{Gathered, Scattered};
pub(crate) use slot::{Domain, Span};
pub(crate) use wakeup::Wakeup;
