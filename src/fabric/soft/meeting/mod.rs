//! How two queue pairs find each other over a stream socket: the connection manager, and
//! connecting by address. Each end sends one frame; then the socket belongs to the fabric.
//!
//! A driver implements [`Meets`], [enrols](Meeting::enrol) its queue pairs, calls
//! [`Meeting::service`], and takes [`Meeting::next_met`] and then [`Meeting::take_events`].

mod answering;
mod calling;
mod connector;
mod direct;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod line;
mod manager;
mod state;
#[cfg(test)]
mod tests;
mod transport;

pub(crate) use connector::Meeting;
pub(crate) use manager::Meets;
pub(crate) use state::Met;
pub(crate) use transport::Medium;
