//! The software fabrics' handshake over a stream socket. It serves the connection manager, and
//! connecting by queue pair address.
//!
//! Each end sends one frame; then the socket belongs to the fabric.
//!
//! A driver implements [`HasConnector`], [registers](Connector::register) its queue pairs, calls
//! [`Connector::service`], and takes [`Connector::next_connected`] and then [`Connector::take_events`].

mod client;
mod connector;
mod direct;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod manager;
mod server;
mod state;
mod stream;
#[cfg(test)]
mod tests;
mod transport;

pub(crate) use connector::Connector;
pub(crate) use manager::HasConnector;
pub(crate) use state::ConnectedSocket;
pub(crate) use transport::SocketTransport;
