//! Safe, async RDMA: futures that resolve on completions, under any executor, with buffers that are
//! registered once and never copied.
//!
//! ```
//! use verbline::Device;
//!
//! # futures::executor::block_on(async {
//! let device = Device::open_default()?; // every card, shared memory and TCP
//! let listener = device.listen("127.0.0.1:0").await?;
//! let client = device.connect(listener.local_addr()).await?;
//! let server = listener.accept().await?;
//!
//! let mut body = device.pool().alloc(4096).await?; // registered already
//! body.extend_from_slice(b"hello");
//! client.send(body).await?;
//! assert_eq!(server.recv().await?.unwrap(), b"hello");
//! # Ok::<(), verbline::Error>(()) }).unwrap();
//! ```
//!
//! | for | start at |
//! |---|---|
//! | a client and a server, as with TCP | [`Connection`] and [`Listener`] |
//! | requests and replies, with deadlines | [`call`] |
//! | thousands of pages, read or written in place | [`transfer`] |
//! | tagged messages among thousands of peers | [`Endpoint`] |
//! | all of verbs: RC, UC, UD, one-sided operations, multicast, rdma_cm | [`queue`] |
//! | management datagrams | [`mad`] |
//! | buffers, scatter-gather lists and windows | [`memory`] |
//! | what a device has done | [`counters`] |
//! | a runtime or event loop of your own | [`reactor`] and [`Poller`] |
//!
//! # Safety model
//!
//! A card uses memory long after the call that posted it. So an operation takes its buffers by
//! value, and the poller keeps them until the device is done, whatever becomes of the future.
//! Memory that peers may reach lies behind a [`Window`](memory::Window), which gives no reference
//! to its bytes until it is revoked.
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `verbs` (default) | InfiniBand, RoCE and iWARP cards, through rdma-core if it is installed |
//! | `tokio` (default) | waiting in the tokio runtime that polls a future, and tokio's I/O traits |
//! | `metrics` | recording the counters through that crate |
//! | `serde` | `Serialize` and `Deserialize` for addresses and remote windows |
//! | `rdma-sys` | `verbline::rdma_sys`, the C types and functions for [`RawDevice`]'s pointers; needs cmake and libclang to build |
//!
//! # What stays stable
//!
//! Handles, futures and streams are `Send`. Types of these crates are part of the interface:
//! `bytes` 1; `futures-core`, `futures-io` and `futures-sink` 0.3; `tower-service` 0.3; and with
//! their features, `tokio` 1, `serde` 1 and `rdma-mummy-sys` 0.2. The words of an error's message
//! and of `Debug` output are not.

// A sealed trait's supertrait is private, so that its methods are too.
#![allow(private_bounds)]
#![warn(unnameable_types)]

#[cfg(not(target_os = "linux"))]
compile_error!("verbline runs on Linux only");

pub mod address;
mod buffers;
pub mod call;
pub mod connection;
mod copy;
pub mod counters;
mod defer;
mod device;
pub mod endpoint;
mod error;
mod fabric;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
#[cfg(any(test, fuzzing))]
mod fuzz_input;
pub mod info;
mod log;
pub mod mad;
#[cfg(doctest)]
mod manual;
pub mod memory;
mod poller;
mod proto;
mod qp;
pub mod queue;
mod random;
pub mod reactor;
mod sync;
pub mod transfer;

pub use connection::{Connection, Listener};
pub use device::{Device, DeviceBuilder, DeviceEvents, HostPort, RawDevice};
pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind, Failed, Result};
pub use poller::{Poller, PollerCounters, Wait};
#[cfg(feature = "rdma-sys")]
pub use rdma_sys;
