//! Reliable tagged messages to many peers, from one datagram queue pair.
//!
//! An [`Endpoint`] needs no connection to send: it has an address, and so has each peer. Messages
//! arrive once and in order for each peer, and a receive picks them by tag and by source.
//!
//! ```
//! # futures::executor::block_on(async {
//! const REQUEST: u64 = 1;
//! const REPLY: u64 = 2;
//! let device = verbline::Device::open_default()?;
//! let (client, server) = (device.endpoint().build()?, device.endpoint().build()?);
//!
//! // The address is text, for any launcher to pass on.
//! let address = server.address().to_string();
//! let to_server = client.peer(&address.parse()?)?;
//! client.send_copy(to_server, REQUEST, b"hello").await?;
//!
//! let request = server.recv(REQUEST).await?;
//! server.send(request.source(), REPLY, request.into_buffers()).await?;
//! assert_eq!(*client.recv(REPLY).await?, b"hello");
//! client.close().await?;
//! # Ok::<(), verbline::Error>(()) }).unwrap();
//! ```

mod address;
mod builder;
mod counters;
mod events;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handle;
mod message;
mod receive;
mod send;
mod shell;

pub use address::EndpointAddress;
pub use builder::EndpointBuilder;
pub use counters::EndpointCounters;
pub use events::PeerEvents;
pub use handle::Endpoint;
pub use message::{Filter, Peer, PeerEvent, Received};
pub use receive::{Messages, Recv, RecvInto};
