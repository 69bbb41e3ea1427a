//! Queue pairs: all of verbs, safe and async.
//!
//! A [`QueuePair`] is typed by its transport ([`Rc`], [`Uc`] or [`Ud`]), so an operation that the
//! transport lacks does not compile.
//!
//! ```
//! # futures::executor::block_on(async {
//! use verbline::{Device, queue::Rc};
//! let device = Device::open_default()?;
//! let client = device.queue_pair::<Rc>().build()?;
//! let server = device.queue_pair::<Rc>().receive_ring(4096).build()?;
//! client.connect(&server.address()).await?;
//! server.connect(&client.address()).await?;
//!
//! client.send(device.pool().copy_from_slice(b"hello").await?).await?;
//! assert_eq!(*server.recv().await?, b"hello");
//! # Ok::<(), verbline::Error>(()) }).unwrap();
//! ```
//!
//! # Operations start at the call
//!
//! Sends, one-sided requests and [`recv_into`](QueuePair::recv_into) are queued when they are
//! called, in that order, not when their future is first polled. So they pipeline: keep several
//! futures, and await them later.

mod builder;
mod cm;
mod counters;
mod datagram;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod grh;
mod listener;
#[cfg(doctest)]
mod misuse;
mod multicast;
mod one_sided;
mod pair;
mod post;
mod receive;
mod receive_into;
mod received;
mod request;
mod sends;
mod settings;
mod shared;
mod sink;
mod state;
mod transport;

pub use crate::fabric::CompletionQueues;
pub use builder::QueuePairBuilder;
pub use cm::ConnectOptions;
pub use counters::QueuePairCounters;
pub use datagram::{AddressHandle, Datagram};
pub use listener::{CmListener, CmRequest};
pub use multicast::Membership;
pub use one_sided::{Atomic, Read, Write};
pub use pair::{QueuePair, RawQueuePair};
pub use post::{Post, PostBatch};
pub use receive::Messages;
pub use receive_into::RecvInto;
pub use received::Received;
pub use request::{Message, Request, RequestOn};
pub use shared::SharedReceiveQueue;
pub use sink::SendSink;
pub use transport::{Connected, Managed, Rc, Transport, Uc, Ud};

pub(crate) use cm::{deadline_after, timed_out};
pub(crate) use pair::Local;
pub(crate) use received::{stands_for_buffers, unwrap_arrival};
pub(crate) use settings::check_range;
