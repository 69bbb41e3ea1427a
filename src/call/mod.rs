//! Requests and replies on a [`Connection`](crate::Connection), with deadlines and cancellation.
//!
//! ```
//! use verbline::call::{Client, Server};
//!
//! # smol::block_on(async {
//! let device = verbline::Device::open_default()?;
//! let listener = device.listen("127.0.0.1:0").await?;
//! let client = Client::new(device.connect(listener.local_addr()).await?);
//!
//! let server = Server::new(async |request| match request.method() {
//!     1 => Ok(request.into_body()),
//!     _ => Err("there is no such method".into()),
//! });
//! let _serving = smol::spawn(server.serve(listener));
//!
//! assert_eq!(client.call_copy(1, b"hello").await?, b"hello");
//! assert!(client.call_copy(2, b"hello").await.is_err());
//! # Ok::<(), verbline::Error>(()) }).unwrap();
//! ```
//!
//! Buffers go in and buffers come out: there is no serialisation format and no code generator. Both
//! ends run under any executor, and a client has no task to spawn.

mod body;
mod client;
mod control;
mod future;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod lending;
mod outgoing;
mod ready;
mod request;
mod responder;
mod server;
mod shared;
mod table;

pub use client::Client;
pub use future::Call;
pub use request::{BoxError, Request};
pub use server::Server;
