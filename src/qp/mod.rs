//! A queue pair as a plain value. Whoever owns one posts to it directly, and is handed its
//! completions and events by the poller.

mod chain;
mod envelope;
mod fifo;
mod kept;
mod lists;
mod pair;
mod ring;
mod send_queue;
mod shared_ring;

pub(crate) use chain::{Chain, Refusal, Staged};
pub(crate) use envelope::{Arrival, Envelope};
pub(crate) use kept::Keeper;
pub(crate) use lists::{Landed, ReceiveId};
pub(crate) use pair::{QueuePair, QueueSettings, Receiving};
pub(crate) use ring::RingSettings;
pub(crate) use shared_ring::SharedRing;
