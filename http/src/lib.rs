#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

#[cfg(feature = "axum")]
mod axum;
mod connector;
mod listener;
mod peer;
mod socket;
#[cfg(feature = "tonic")]
mod tonic;

pub use connector::Connector;
pub use listener::Listener;
pub use peer::Peer;
pub use socket::Socket;
