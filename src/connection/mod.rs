//! Reliable, ordered messages between two ends, as easy as a `TcpStream`.
//!
//! ```
//! # futures::executor::block_on(async {
//! let device = verbline::Device::open_default()?;
//! let listener = device.listen("127.0.0.1:0").await?;
//! let client = device.connect(listener.local_addr()).await?;
//! let server = listener.accept().await?;
//!
//! let header = device.pool().copy_from_slice(b"GET ").await?;
//! let body = device.pool().copy_from_slice(b"key").await?;
//! client.send((header, body)).await?;
//! client.close().await?;
//!
//! while let Some(message) = server.recv().await? {
//!     assert_eq!(message, b"GET key");
//! }
//! # Ok::<(), verbline::Error>(()) }).unwrap();
//! ```
//!
//! Handshakes, credits and heartbeats run inside the device's poller, so there is no task to spawn.

mod acceptor;
mod builder;
mod byte_stream;
mod counters;
mod dial;
mod duplex;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod greeter;
mod handle;
pub(crate) mod lease;
mod listener;
mod locked;
mod messages;
mod offers;
mod owner;
mod path;
mod queue_path;
mod recv_half;
mod resources;
mod send_half;
mod session;
mod settings;
mod stream;
#[cfg(test)]
mod tests;
mod token;
mod transfer;
pub(crate) mod transferring;

pub use builder::ConnectionBuilder;
pub use byte_stream::ByteStream;
pub use counters::{ConnectionCounters, PathCounters};
pub use duplex::Connection;
pub use listener::Listener;
pub use messages::Messages;
pub use path::{PassedOver, Path, Rail};
pub use recv_half::RecvHalf;
pub use send_half::SendHalf;

pub(crate) use locked::Locked;
pub(crate) use owner::path_counters;
pub(crate) use session::{Departure, Flush};
