//! The shell around the protocol: messages in and out of packets, and the I/O. All of it lives under
//! the poller's lock, as one [`Agent`](crate::poller::Agent).

mod agent;
mod channels;
mod contacts;
mod delivery;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod inbox;
mod incoming;
mod lanes;
mod office;
mod outbox;
mod outgoing;
mod parts;
mod receiving;
mod sending;
#[cfg(test)]
mod tests;

pub use agent::{Plan, Shell};
pub use outbox::PACK_LIMIT;
pub use receiving::{Collected, Run};
pub use sending::Flush;

/// The largest message.
pub const MAX_MESSAGE_LEN: usize = 1 << 30;
/// The largest that may travel without being asked for.
pub const MAX_EAGER_LEN: usize = 1 << 20;
