//! Non-blocking TCP sockets, and what the kernel knows of them and of this host's addresses.

mod host;
mod info;
mod options;
mod socket;

pub(crate) use host::{host_addresses, routed_source};
pub(crate) use info::TcpInfo;
pub(crate) use socket::Socket;

pub(super) use host::interface_of;
pub(super) use options::{
    length_or_errno, local_address, set_option, set_traffic_class, socket_for,
};
