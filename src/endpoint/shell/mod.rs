//! The endpoint's I/O. A [`Shell`] lives under the poller's lock, owns the queue pairs, and runs
//! the [state machines](crate::proto::endpoint).

mod channels;
mod closing;
mod delivery;
mod inbox;
mod incoming;
mod outgoing;
mod output;
mod owner;
mod packets;
mod peers;
mod pressure;
mod rails;
mod receiving;
mod reference;
mod sending;
mod sessions;
mod state;
#[cfg(test)]
mod tests;
mod transfer;

pub(super) use channels::CHANNEL_DEPTH;
pub(super) use inbox::{Body, Run};
#[cfg(any(test, fuzzing))]
pub(super) use reference::{Fetched, fetch};
pub(super) use sending::check_len;
pub(super) use state::{Phase, Settings, Shell};
