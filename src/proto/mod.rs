//! The protocols' state machines. They do no I/O, read no clock and take no lock: a shell feeds
//! them what has arrived, and posts what they give it.
//!
//! The files here serve connections and endpoints alike.

mod backlog;
pub(crate) mod call;
pub(crate) mod connection;
pub(crate) mod endpoint;
mod pack;
mod parts;
mod rendezvous;
mod suffix;
pub(crate) mod transfer;

pub(crate) use backlog::{Backlog, Mark, Outgoing, Room, SOCKET_BUFFER};
pub(crate) use pack::{Label, Packer};
pub(crate) use parts::{Parts, Remainder};
pub(crate) use rendezvous::Reassembly;
pub(crate) use suffix::Suffix;
