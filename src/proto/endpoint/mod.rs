//! The endpoint's state machines. `docs/wire/endpoint.md` describes the protocol.
//!
//! The [`transport`] carries packets reliably and in order. A data packet holds [records](Record),
//! which an [`Outbox`] makes of the messages for one peer.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod matching;
mod outbox;
mod overflow;
mod record;
pub(crate) mod transport;

pub(crate) use outbox::{Alike, Outbox, PACK_LIMIT, Payload};
pub(crate) use overflow::{ALLOWANCE, MAX_PAUSED_TAGS, Overflow};
pub(crate) use record::{MAX_EAGER_LEN, MAX_MESSAGE_LEN, RUN_LEN, Record, Request, Tag};
