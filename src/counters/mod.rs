//! What a device has done: its paths, pollers, pools and cards.
//!
//! ```
//! # futures::executor::block_on(async {
//! # let device = verbline::Device::open_default()?;
//! # let listener = device.listen("127.0.0.1:0").await?;
//! let connection = device.connect(listener.local_addr()).await?;
//! connection.send_copy(b"hello").await?;
//!
//! let counters = device.counters();
//! assert_eq!(counters.paths.iter().map(|path| path.bytes_sent).sum::<u64>(), 5);
//! # Ok::<(), verbline::Error>(()) }).unwrap();
//! ```
//!
//! [Connections](crate::Connection::counters), [queue pairs](crate::queue::QueuePair::counters) and
//! [endpoints](crate::Endpoint::counters) have counters of their own. With the feature `metrics`, all
//! of them can be recorded through that crate.

mod card;
mod device;
#[cfg(feature = "metrics")]
mod metrics;

pub use card::CardCounters;
pub use device::DeviceCounters;
