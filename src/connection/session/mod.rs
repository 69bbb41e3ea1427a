//! One connection: the protocol's [`Sender`](crate::proto::connection::Sender) and
//! [`Receiver`](crate::proto::connection::Receiver), joined to a path.
//!
//! Each file calls only those before it: `state`, `stall`, `transmit`, `rendezvous`, `progress`, and then
//! what handles and timers call: `send`, `recv` and `close`.

mod burst;
mod close;
mod progress;
mod recv;
mod rendezvous;
mod send;
mod stall;
mod state;
mod transmit;

pub(super) use close::Flush;
pub(super) use send::Copied;
pub(super) use state::{Phase, Session};
