//! Keys, numbers and addresses, each a type of its own.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod gid;
mod numbers;
mod queue_pair;
mod text;

pub use gid::Gid;
pub use numbers::{Lid, LocalKey, Mtu, PKey, Psn, QKey, QueuePairNumber, RemoteAddress, RemoteKey};
pub use queue_pair::QueuePairAddress;

pub(crate) use numbers::{number, parse_number};
pub(crate) use queue_pair::expect_same_fabric;
pub(crate) use text::serde_as_text;
