//! The ways to wait: what wakes a poller when no future spins on it.
//!
//! Pick one with [`DeviceBuilder::reactor`](crate::DeviceBuilder::reactor), or let a loop of your own
//! drive the poller with [`DeviceBuilder::hosted`](crate::DeviceBuilder::hosted).

mod async_io;
mod interface;
mod io_uring;
mod offload;
mod progress_thread;
#[cfg_attr(not(feature = "tokio"), path = "no_runtime.rs")]
pub(crate) mod runtime;
mod spin;
#[cfg(feature = "tokio")]
mod tokio;
mod worker;

pub use self::async_io::AsyncIo;
pub use self::io_uring::IoUring;
#[cfg(feature = "tokio")]
pub use self::tokio::Tokio;
pub use interface::Reactor;
pub use progress_thread::ProgressThread;
pub use spin::Spin;

pub(crate) use offload::MustRun;
