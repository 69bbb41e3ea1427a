//! Reliable, ordered packets between many peers, as a state machine with no I/O and no clock.
//!
//! Its user feeds it the time and the packets that arrive, takes the [changes](Change) that follow,
//! and then has it [flush](Transport::flush) what is due.
//!
//! It knows nothing of the crate around it, so that benchmarks and fuzz targets can include it.
//!
//! Nothing is sent again on a time-out. Each transmission has a stamp, which acks echo, and a packet
//! is lost once a later one is known to have arrived without it. Silence only brings a probe, an
//! empty packet whose echo gives that proof. So a peer that is merely slow gets nothing twice.
//!
//! Where a peer can read this end's memory, one *reference* is sent in place of several data packets.
//! Those keep their sequence numbers and are what is resent, so delivery never depends on a reference.

mod credits;
mod flight;
mod input;
mod link;
#[cfg(any(test, fuzzing))]
pub mod model;
mod output;
mod path;
mod peer;
mod reorder;
mod session;
#[cfg(test)]
pub mod simulation;
mod state;
#[cfg(test)]
mod tests;
mod timers;
pub mod wire;

pub use link::{
    Change, Ending, Link, Name, PeerIndex, Referenced, Sender, Tail, Time, Verdict, Want,
};
pub use state::{Settings, Transport};
pub use wire::{MAX_REFERENCED, MAX_WINDOW};
