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
mod rails;
mod receiving;
mod sending;
mod stalls;
mod state;
mod stored;
#[cfg(test)]
mod tests;

pub(super) use channels::CHANNEL_DEPTH;
pub(super) use inbox::Run;
pub(super) use receiving::Collected;
pub(super) use sending::Flush;
pub(super) use state::{Settings, Shell};
#[cfg(any(test, fuzzing))]
pub(super) use stored::Stored;
