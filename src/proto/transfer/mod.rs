//! The transfer protocol. `docs/wire/transfer.md` is its specification.

mod channel;
mod frame;
mod pages;
mod pairing;
mod record;
mod ticket;
mod window;

pub use pages::Pages;
pub use ticket::Ticket;

pub(crate) use channel::Channel;
pub(crate) use frame::{Frame, Source, Stretches};
pub(crate) use pages::{Slice, Stretch};
pub(crate) use pairing::{CardPair, Pairing};
pub(crate) use record::{Card, Keys, LeaseId, RailId, Record, SliceId};
pub(crate) use window::Window;
