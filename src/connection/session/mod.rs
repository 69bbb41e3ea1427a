//! One connection: the protocol's [`Sender`](crate::proto::connection::Sender) and
//! [`Receiver`](crate::proto::connection::Receiver), joined to whichever path carries them.
//!
//! Each file calls only those before it: `state`, `stall`, `transmit`, `transfer_frames`,
//! `rendezvous`, then the change of path in `resume`, `joining` and `steer`, then `frames`, `socket`,
//! `transfer_progress` and `progress`, and last what handles and timers call.

mod accounts;
mod burst;
mod close;
mod describe;
mod frames;
mod greeting;
mod joining;
mod liveness;
mod multiplex;
mod progress;
mod recv;
mod rendezvous;
mod resume;
mod routes;
mod send;
mod socket;
mod stall;
mod state;
mod steer;
mod steering;
mod transfer_frames;
mod transfer_handles;
mod transfer_progress;
mod transmit;

pub(crate) use close::Flush;
pub(super) use greeting::Dialled;
pub(crate) use multiplex::Departure;
pub(super) use send::LongCopy;
pub(super) use state::{Phase, Session};
