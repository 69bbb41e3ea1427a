//! Keys, numbers and addresses, each a type of its own.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod gid;
mod numbers;
mod queue_pair;

pub use gid::Gid;
pub use numbers::{Lid, LocalKey, Mtu, PKey, Psn, QKey, QueuePairNumber, RemoteAddress, RemoteKey};
pub use queue_pair::QueuePairAddress;

pub(crate) use numbers::{number, parse_number};
pub(crate) use queue_pair::expect_same_fabric;

/// Makes serde use a type's `Display` and `FromStr` form, which carries its version.
macro_rules! serde_as_text {
    ($type:ty) => {
        #[cfg(feature = "serde")]
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;
