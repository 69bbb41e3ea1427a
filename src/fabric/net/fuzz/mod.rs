//! The net fabric's fuzz checks.

mod driver;
mod headers;

pub(crate) use driver::{channel, datagram_socket};
pub(crate) use headers::{datagram, stream};
