//! The endpoint's I/O. A [`Shell`] lives under the poller's lock, owns the queue pairs, and runs
//! the [state machines](crate::proto::endpoint).

mod channels;
mod closing;
mod delivery;
mod host;
mod inbox;
mod incoming;
mod outgoing;
mod owner;
mod peers;
mod pressure;
mod rails;
mod receiving;
mod sending;
mod stalls;
mod state;
#[cfg(test)]
mod tests;

pub(super) use channels::CHANNEL_DEPTH;
pub(super) use inbox::Run;
pub(super) use sending::{Flush, check_len};
pub(super) use state::{Settings, Shell};
