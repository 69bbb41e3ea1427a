//! Registered memory below the poller: the allocator, its buffers, and lists of them. Nothing here
//! waits. The public [`memory`](crate::memory) adds what does.

mod allocator;
mod arena;
mod buffer;
mod charge;
mod class;
mod foreign;
mod free_list;
mod list;
mod lock;
mod overflow;
mod register;
mod shared;
mod slot;
mod span;
mod store;
mod wakeup;

pub use allocator::PoolUsage;
pub use buffer::Buffer;
pub use list::{BufferList, Gather, IntoIter, Scatter};
pub use shared::SharedBuffer;

pub(crate) use allocator::Allocator;
pub(crate) use list::sealed::{Gathered, Scattered};
pub(crate) use slot::Domain;
pub(crate) use span::Span;
pub(crate) use wakeup::Wakeup;
